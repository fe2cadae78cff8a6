"""Printing answers as they are generated."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from braze.cli.stdin import read_turns
from braze.errors import ArgumentError

if TYPE_CHECKING:
    from braze import LLM, LoRARequest, SamplingParams
    from braze.llm import Delta

Message = dict[str, str]

_DIM, _NORMAL = "\x1b[2m", "\x1b[22m"


def user_message(text: str) -> Message:
    # Inside a chat template, an empty prompt would not look empty to the engine.
    if not text.strip():
        raise ArgumentError("the prompt is empty")
    return {"role": "user", "content": text}


def shown(deltas: Iterable["Delta"], *, dims: bool) -> Iterator[str]:
    """What to print. Reasoning is dimmed or, where it cannot be, stands between tags."""
    from braze.llm import Content, Reasoning

    before, after = ("", "\n\n") if dims else ("<think>\n", "\n</think>\n\n")
    was_reasoning = False
    for delta in deltas:
        if isinstance(delta, Reasoning):
            # Each piece ends its own dimming, so that Ctrl-C leaves the terminal as it was.
            text = f"{_DIM}{delta.text}{_NORMAL}" if dims else delta.text
            yield text if was_reasoning else before + text
        elif isinstance(delta, Content):
            yield after + delta.text if was_reasoning else delta.text
        was_reasoning = isinstance(delta, Reasoning)
    if was_reasoning:
        yield after.removesuffix("\n\n")


def answer(
    llm: "LLM", prompt: str | list[Message], params: "SamplingParams", lora: "LoRARequest | None"
) -> str:
    """Print the answer and its speed, and return it."""
    start = first = time.perf_counter()
    tokens_at_first = 0
    dims = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    with closing(llm.stream(prompt, params, lora_request=lora)) as stream:
        for piece in shown(stream.deltas(), dims=dims):
            if not tokens_at_first:
                first = time.perf_counter()
                tokens_at_first = len(stream.result().outputs[0].token_ids)
            print(piece, end="", flush=True)
    end = time.perf_counter()
    print(flush=True)

    result = stream.result()
    output, prompt_tokens = result.outputs[0], len(result.prompt_token_ids)
    figures = [f"prompt: {prompt_tokens} tokens", f"answer: {len(output.token_ids)} tokens"]
    if tokens_at_first:
        figures[0] += f", {prompt_tokens / (first - start):.1f} tokens/s"
        if later := len(output.token_ids) - tokens_at_first:
            figures[1] += f", {later / (end - first):.1f} tokens/s"
    if output.finish_reason == "length":
        limit = (
            "--max-tokens" if len(output.token_ids) == params.max_tokens else "the context's end"
        )
        figures.append(f"cut off by {limit}")
    print(" | ".join(figures), file=sys.stderr)
    return output.text or output.reasoning or ""  # Some templates refuse an empty answer.


def converse(llm: "LLM", params: "SamplingParams", lora: "LoRARequest | None") -> None:
    """Answer each turn on stdin. A turn that is interrupted or refused is forgotten."""
    llm.load_adapter(lora)  # One that does not fit is refused before anyone types.
    history: list[Message] = []
    for turn in read_turns():
        if turn.strip() == "/clear":
            history = []
            continue
        asked = [*history, user_message(turn)]
        try:
            history = [*asked, {"role": "assistant", "content": answer(llm, asked, params, lora)}]
        except KeyboardInterrupt:
            print(flush=True)
        except ArgumentError as error:
            print(f"braze: error: {error}; /clear starts a new conversation", file=sys.stderr)
