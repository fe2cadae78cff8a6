// Markdown as models write it, to a tree. HTML in it stays text. A line is read a few times for
// each list or quote around it, and those are limited, so the time is linear.

import { parseInline } from "./inline.js";
import { element } from "./tree.js";

const MAX_DEPTH = 12;
const MAX_COLUMNS = 64; // A browser lays out every cell of the grid, even those that rows leave out.
const FENCE = /^[ \t]*(?:(`{3,})([^`]*)|(~{3,})(?!~)(.*))$/s;
const HEADING = /^ {0,3}(#{1,6})(?:[ \t]|$)/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})([-*+]|\d{1,9}[.)])(?: {1,4}(?! )|[ \t]|$)/;
const UNDERLINE = /^(?:={3,}|-{3,})$/;
const UNDECIDED = /^(?:[-*_=+#]+|`{1,2}|~{1,2}|\d{1,3})$/; // What it starts shows only later.

/** The nodes of `text`. If it `isGrowing`, its end is shown as it will be once it is complete. */
export function parseMarkdown(text, isGrowing = false) {
  const lines = text.trimEnd().split(/\r\n?|\n/);
  if (isGrowing && UNDECIDED.test(lines.at(-1).trim())) lines.pop();
  return parseBlocks(lines, 0, isGrowing);
}

function parseBlocks(lines, depth, isGrowing) {
  const nodes = [];
  const canNest = depth < MAX_DEPTH;
  let at = 0;

  const isAtGrowingEnd = () => isGrowing && at >= lines.length;
  const inline = (text) => parseInline(text, isAtGrowingEnd());
  const nested = (inner) => parseBlocks(inner, depth + 1, isAtGrowingEnd());

  function takeWhile(belongs) {
    const start = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(start, at);
  }

  /** A container's lines: those that `strip` accepts, and those that go on with its paragraph. */
  function takeContained(inner, strip) {
    for (; at < lines.length; at++) {
      const stripped = strip(lines[at]);
      if (stripped === null && (isBlank(inner.at(-1) ?? "") || endsParagraph())) break;
      if (stripped === null && FENCE.test(inner.at(-1))) break;
      inner.push(stripped ?? lines[at]);
    }
    return inner;
  }

  function endsParagraph() {
    const line = lines[at];
    const startsContainer = canNest && (QUOTE.test(line) || ITEM.test(line));
    const startsLeaf = FENCE.test(line) || HEADING.test(line) || isRule(line);
    return isBlank(line) || startsContainer || startsLeaf || tableAlignments() !== null;
  }

  /** Those of the columns, if a table starts here. */
  function tableAlignments() {
    if (!lines[at].includes("|")) return null;
    const count = cells(lines[at]).length;
    const next = lines[at + 1] ?? "";
    const marks = cells(next);
    const isArriving =
      isGrowing && at + 2 >= lines.length && lines[at].startsWith("|") && /^[-:| ]*$/.test(next);
    const isComplete =
      next.includes("|") && marks.length === count && marks.every((mark) => /^:?-+:?$/.test(mark));
    if (count > MAX_COLUMNS || !(isComplete || isArriving)) return null;
    return marks.map((mark) => (!mark.endsWith(":") ? "" : mark[0] === ":" ? "center" : "right"));
  }

  function readFence() {
    const indent = indentOf(lines[at]);
    const [fence, info] = FENCE.exec(lines[at++]).slice(1).filter((part) => part !== undefined);
    const closing = fence[0] === "`" ? /^`+$/ : /^~+$/;
    const isClosing = (line) =>
      closing.test(line.trim()) && line.trim().length >= fence.length && indentOf(line) < indent + 4;
    const code = takeWhile((line) => !isClosing(line)).map((line) => dedent(line, indent));
    at++;
    return codeBlock(code.join("\n"), info.trim().split(/\s/, 1)[0].slice(0, 40));
  }

  function readIndentedCode() {
    const code = takeWhile((line) => isBlank(line) || indentOf(line) >= 4);
    return codeBlock(code.map((line) => dedent(line, 4)).join("\n").trimEnd(), "");
  }

  function readHeading() {
    const [marks, hashes] = HEADING.exec(lines[at]);
    const title = lines[at++].slice(marks.length).trim().replace(/ #+$/, "");
    return textBlock(`h${hashes.length}`, inline(title));
  }

  function readQuote() {
    const inner = takeContained([], (line) => (QUOTE.test(line) ? line.replace(QUOTE, "") : null));
    return textBlock("blockquote", nested(inner));
  }

  function readList() {
    const first = ITEM.exec(lines[at])[2];
    const items = [];
    let match;
    while ((match = ITEM.exec(lines[at] ?? ""))?.[2].at(-1) === first.at(-1) && !isRule(lines[at])) {
      // Models often indent by two under a number, where CommonMark asks for three.
      const [least, width] = [match[1].length + 2, match[0].length];
      const strip = (line) => (isBlank(line) || indentOf(line) >= least ? dedent(line, width) : null);
      items.push(element("li", nested(takeContained([lines[at++].slice(width)], strip))));
    }
    const start = parseInt(first, 10);
    return Number.isNaN(start) ? textBlock("ul", items) : textBlock("ol", items, { start });
  }

  function readTable(alignments) {
    const row = (tag, line) => {
      const texts = cells(line);
      // Cells past the limit join the last one, so that no text is lost.
      if (texts.length > MAX_COLUMNS) texts.push(texts.splice(MAX_COLUMNS - 1).join(" | "));
      const cell = (text, column) => {
        const content = parseInline(text, isAtGrowingEnd() && column === texts.length - 1);
        return element(tag, content, alignments[column] ? { class: alignments[column] } : {});
      };
      return element("tr", texts.map(cell));
    };
    at += 2;
    const head = row("th", lines[at - 2]);
    const rows = [];
    while (lines[at]?.includes("|")) rows.push(row("td", lines[at++]));
    const table = element("table", [element("thead", [head]), element("tbody", rows)]);
    return element("div", [table], { class: "table" });
  }

  function readParagraph() {
    const text = [lines[at++], ...takeWhile((line) => !(UNDERLINE.test(line.trim()) || endsParagraph()))];
    const underline = UNDERLINE.exec(lines[at]?.trim() ?? "")?.[0][0];
    if (underline) at++;
    const tag = { "=": "h1", "-": "h2" }[underline] ?? "p";
    return textBlock(tag, inline(text.map((line) => line.trim()).join("\n")));
  }

  function readBlock() {
    const line = lines[at];
    if (FENCE.test(line)) return readFence();
    if (indentOf(line) >= 4) return readIndentedCode();
    if (HEADING.test(line)) return readHeading();
    if (isRule(line)) {
      at++;
      return element("hr");
    }
    if (canNest && QUOTE.test(line)) return readQuote();
    if (canNest && ITEM.test(line)) return readList();
    const alignments = tableAlignments();
    return alignments ? readTable(alignments) : readParagraph();
  }

  while (at < lines.length) {
    if (isBlank(lines[at])) at++;
    else nodes.push(readBlock());
  }
  return nodes;
}

const isBlank = (line) => !line.trim();
const isRule = (line) => /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));

/** Each block finds its own direction, since an answer may mix scripts. */
const textBlock = (tag, children, attributes) => element(tag, children, { dir: "auto", ...attributes });

function codeBlock(code, language) {
  const copy = element("button", ["Copy"], { type: "button", "data-action": "copy-code" });
  const bar = element("div", [element("span", [language]), copy], { class: "code-bar" });
  return element("div", [bar, element("pre", [element("code", [code])])], { class: "code", dir: "ltr" });
}

function cells(line) {
  const parts = line.trim().split(/(?<!\\)\|/);
  if (!parts[0]) parts.shift();
  if (!parts.at(-1)) parts.pop();
  return parts.map((part) => part.trim().replaceAll("\\|", "|"));
}

/** How far the leading white space reaches, up to `most` columns: in columns and in characters. */
function measureIndent(line, most) {
  let [columns, length] = [0, 0];
  for (; columns < most && (line[length] === " " || line[length] === "\t"); length++) {
    columns += line[length] === " " ? 1 : 4 - (columns % 4);
  }
  return { columns, length };
}

const indentOf = (line) => measureIndent(line, Infinity).columns;
const dedent = (line, columns) => line.slice(measureIndent(line, columns).length);
