// Markdown within a paragraph: code, emphasis and links. One pass, in linear time.

import { element } from "./tree.js";

const MAX_OPEN_MARKS = 16; // It bounds both the depth of the tree and the search for an opener.
const MAX_ARRIVING_URL = 500;
// A backslash before a bracket or another backslash stays, since models write LaTeX with those.
const TOKEN =
  /\\[!-'*-/:-@^-`{-~]|`+|\*+|_+|~+|!?\[|\]|\n|<br ?\/?>|https?:\/\/[^\s<>"`[\]\u3000-\u303f\uff00-\uffef]+/g;
const DESTINATION = /\(((?:[^\s()]|\([^\s()]*\))*)(?: +"[^"\n]*")?\)/y;
const SPACE = /\s/;
const WORD = /[\p{L}\p{N}]/u;
const ALPHANUMERIC = /[A-Za-z0-9]/;
const OPERAND_END = /[A-Za-z0-9)\]]/;

/** The nodes of `text`. If it `isGrowing`, what is still open is shown as it will be once closed. */
export function parseInline(text, isGrowing) {
  const nodes = [];
  const openers = []; // Each has its `mark`, and the `index` of the node that holds that as text.
  const findBackticks = backtickFinder(text);
  let position = 0;

  function open(mark) {
    if (openers.length === MAX_OPEN_MARKS) openers.shift();
    openers.push({ mark, index: nodes.push(mark) - 1 });
  }

  /** Takes out the nodes that follow an opener. Marks that are still open among them stay text. */
  function takeContent(depth) {
    openers.length = depth + 1;
    return joinText(nodes.splice(openers[depth].index + 1));
  }

  /** Closes as much of an opener as `count` marks can, and returns how many that took. */
  function closeEmphasis(depth, count) {
    const opener = openers[depth];
    const used = Math.min(count, opener.mark.length, 2);
    const tag = opener.mark[0] === "~" ? "s" : used === 2 ? "strong" : "em";
    const content = takeContent(depth);
    nodes[opener.index] = opener.mark = opener.mark.slice(used);
    if (!opener.mark) openers.pop();
    nodes.push(element(tag, content));
    return used;
  }

  function readEmphasis(run, start) {
    if (isGrowing && position === text.length) return; // More marks may follow.
    const before = text[start - 1] ?? " ";
    const after = text[position] ?? " ";
    const [canOpen, canClose] = flanking(run, before, after);
    const matches = ({ mark }) => (canOpen ? mark === run : mark[0] === run[0]);
    let count = run.length;
    let depth;
    while (canClose && count && (depth = openers.findLastIndex(matches)) >= 0) {
      count -= closeEmphasis(depth, count);
    }
    if (count && canOpen) open(run.slice(0, count));
    else nodes.push(run.slice(0, count));
  }

  function readCode(run) {
    const end = findBackticks(run.length, position);
    if (end < 0 && !isGrowing) return void nodes.push(run);
    let code = text.slice(position, end < 0 ? undefined : end).replaceAll("\n", " ");
    if (code.startsWith(" ") && code.endsWith(" ") && code.trim()) code = code.slice(1, -1);
    if (code) nodes.push(element("code", [code]));
    position = end < 0 ? text.length : end + run.length;
  }

  /** An image becomes a link too: loading it would tell its host what the model put in its URL. */
  function readLinkEnd() {
    const depth = openers.findLastIndex(isBracket);
    if (depth < 0) return void nodes.push("]");
    DESTINATION.lastIndex = position;
    const match = DESTINATION.exec(text);
    const url = match && webAddress(match[1]);
    const isNearEnd = isGrowing && text.length - position < MAX_ARRIVING_URL;
    const isArriving = !match && isNearEnd && /^\(h\S*$/.test(text.slice(position));
    if (!url && !isArriving) {
      openers.splice(depth, 1);
      return void nodes.push("]");
    }
    const label = takeContent(depth);
    nodes.length = openers.pop().index;
    for (const node of url ? [link(url, label.length ? label : [url])] : label) nodes.push(node);
    position = url ? DESTINATION.lastIndex : text.length;
    // A link holds no other.
    for (let outer; (outer = openers.findLastIndex(isBracket)) >= 0; ) openers.splice(outer, 1);
  }

  function readAddress(found, start) {
    const address = withoutPunctuation(found);
    const url = !openers.some(isBracket) && webAddress(address);
    nodes.push(url ? link(url, [address]) : address);
    position = start + address.length;
  }

  while (position < text.length) {
    TOKEN.lastIndex = position;
    const match = TOKEN.exec(text);
    nodes.push(text.slice(position, match?.index));
    if (!match) break;
    const [token] = match;
    position = TOKEN.lastIndex;
    if (token[0] === "\\") nodes.push(token[1]);
    else if (token[0] === "`") readCode(token);
    else if (token[0] === "h") readAddress(token, match.index);
    else if (token[0] === "\n" || token[0] === "<") nodes.push(element("br"));
    else if (token.endsWith("[")) open(token);
    else if (token === "]") readLinkEnd();
    else readEmphasis(token, match.index);
  }
  while (isGrowing && openers.length) {
    if (isBracket(openers.at(-1))) openers.pop();
    else closeEmphasis(openers.length - 1, 2);
  }
  return joinText(nodes);
}

const isBracket = ({ mark }) => mark.endsWith("[");

/**
 * Whether a run of marks can open, and whether it can close. Unlike CommonMark's rule, this keeps
 * the stars of 2*3*4 and x**2, and closes bold that ends in punctuation before Chinese text.
 */
function flanking(run, before, after) {
  if (run[0] === "~" ? run.length !== 2 : run.length > 3) return [false, false];
  const [touchesNext, touchesLast] = [!SPACE.test(after), !SPACE.test(before)];
  if (run[0] === "_") return [touchesNext && !WORD.test(before), touchesLast && !WORD.test(after)];
  return [
    touchesNext && !OPERAND_END.test(before),
    touchesLast && (run.length > 1 || !ALPHANUMERIC.test(after)),
  ];
}

/** Gives the next run of exactly `length` backticks, or -1. `from` must never decrease. */
function backtickFinder(text) {
  const starts = new Map();
  for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
    if (!starts.has(run.length)) starts.set(run.length, []);
    starts.get(run.length).push(index);
  }
  return (length, from) => {
    const remaining = starts.get(length) ?? [];
    while (remaining.at(-1) < from) remaining.pop();
    return remaining.at(-1) ?? -1;
  };
}

/** Null unless it is http or https. */
function webAddress(text) {
  try {
    return /^https?:\/\//i.test(text) ? new URL(text).href : null;
  } catch {
    return null;
  }
}

function link(href, label) {
  return element("a", label, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

/** What ends the sentence is no part of the address in it. */
function withoutPunctuation(address) {
  let unopened = address.split(")").length - address.split("(").length;
  let end = address.length;
  while (".,:;!?'*_~".includes(address[end - 1]) || (address[end - 1] === ")" && unopened-- > 0)) end--;
  return address.slice(0, end);
}

function joinText(nodes) {
  const joined = [];
  for (const node of nodes) {
    if (typeof node === "string" && typeof joined.at(-1) === "string") joined[joined.length - 1] += node;
    else if (node) joined.push(node);
  }
  return joined;
}
