// How a turn looks.

import { parseMarkdown } from "./markdown.js";
import { patch } from "./tree.js";

export class TurnView {
  #shown = new Map(); // For each Markdown container: its text, and the nodes that it has.

  constructor(turn) {
    this.turn = turn;
    this.root = document.getElementById("turn").content.firstElementChild.cloneNode(true);
    this.#find(".question").textContent = turn.question;
    this.update();
  }

  /** Whether this is the oldest turn that the model sees, with others above it. */
  set startsContext(value) {
    this.#find(".divider").hidden = !value;
  }

  update() {
    const { content, reasoning, state, error } = this.turn;
    const isStreaming = state === "streaming";
    const isReasoning = isStreaming && !content;
    this.#find(".answer").setAttribute("aria-busy", isStreaming);
    this.#find("details").hidden = !reasoning.trim();
    this.#setText("summary", isReasoning ? "Reasoning…" : "Reasoning");
    this.#setMarkdown(".reasoning", reasoning, isReasoning);
    this.#setMarkdown(".content", content, isStreaming);
    this.#setText(".error", error ?? (this.turn.filledContext ? contextNote(this.turn) : ""));
    this.#setText(".figures", figures(this.turn));
    this.#find("[data-action=copy]").hidden = !content;
  }

  #find(selector) {
    return this.root.querySelector(selector);
  }

  #setText(selector, text) {
    const target = this.#find(selector);
    if (target.textContent !== text) target.textContent = text;
  }

  #setMarkdown(selector, text, isGrowing) {
    const shown = this.#shown.get(selector) ?? { nodes: [] };
    if (shown.text === text && shown.isGrowing === isGrowing) return;
    const nodes = parseMarkdown(text, isGrowing);
    patch(this.#find(selector), shown.nodes, nodes);
    this.#shown.set(selector, { text, isGrowing, nodes });
  }
}

function contextNote({ canMakeRoom }) {
  const advice = canMakeRoom ? " Retry to leave out older messages." : "";
  return `The answer was cut off, because the model's context is full.${advice}`;
}

function figures({ state, tokens, tokensPerSecond, secondsToFirst }) {
  if (state === "stopped") return "Stopped";
  const parts = [
    tokens && `${tokens.toLocaleString("en")} token${tokens === 1 ? "" : "s"}`,
    tokensPerSecond && `${tokensPerSecond.toFixed(1)} tokens/s`,
    secondsToFirst && `first in ${secondsToFirst.toFixed(2)} s`,
  ];
  return parts.filter(Boolean).join(" · ");
}

/** Copies `text`, and says on the button whether that worked. */
export async function copy(button, text) {
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Plain HTTP beyond localhost has no `navigator.clipboard`, but it has the older command.
    const supply = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", supply);
    isCopied = document.execCommand("copy");
    document.removeEventListener("copy", supply);
  }
  button.textContent = isCopied ? "Copied" : "Not copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
