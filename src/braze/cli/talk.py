"""Printing answers as they are generated, here or on a server."""

import sys
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from braze.cli.display import can_dim, dimmed, escaped, notice
from braze.errors import ArgumentError

Message = dict[str, str]


class Piece(NamedTuple):
    text: str
    is_reasoning: bool


@dataclass
class Answer:
    """Filled in as it comes, so that Ctrl-C leaves what was said until then."""

    pieces: list[Piece] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt
    tokens: int = 0
    tokens_at_first: int = 1  # when the first piece came
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        """Or else the reasoning, since some templates refuse an empty answer."""
        said = "".join(each.text for each in self.pieces if not each.is_reasoning)
        return said or "".join(each.text for each in self.pieces)


class Model(Protocol):
    name: str
    context: int | None  # in tokens, if it is known

    def count(self, messages: list[Message]) -> int:
        """The tokens of their prompt. Past the context, it may raise `ContextLengthError`."""

    def stream(
        self, prompt: Any, max_tokens: int | None, answer: Answer
    ) -> Generator[Piece, None, None]:
        """It writes the counts to `answer`. Closing it ends the request."""


def user_message(text: str) -> Message:
    # Inside a chat template, an empty prompt would not look empty to the engine.
    if not text.strip():
        raise ArgumentError("the prompt is empty")
    return {"role": "user", "content": text}


def shown(pieces: Iterable[Piece], *, dims: bool) -> Iterator[str]:
    """What to print. Reasoning is dimmed or, where it cannot be, stands between tags."""
    before, after = ("", "\n\n") if dims else ("<think>\n", "\n</think>\n\n")
    was_reasoning = False
    for text, is_reasoning in pieces:
        if is_reasoning:
            # Each piece ends its own dimming, so that Ctrl-C leaves the terminal as it was.
            yield ("" if was_reasoning else before) + (dimmed(text) if dims else text)
        else:
            yield after + text if was_reasoning else text
        was_reasoning = is_reasoning
    if was_reasoning:
        yield after.removesuffix("\n\n")


def print_answer(
    pieces: Generator[Piece, None, None], answer: Answer, max_tokens: int | None, *, escapes: bool
) -> None:
    """Print the pieces that fill `answer`, and then its speed."""
    start = first = time.perf_counter()

    def recorded() -> Iterator[Piece]:
        nonlocal first
        for piece in pieces:
            if not answer.pieces:
                first = time.perf_counter()
            answer.pieces.append(piece)
            yield piece._replace(text=escaped(piece.text)) if escapes else piece

    with closing(pieces):
        for text in shown(recorded(), dims=can_dim(sys.stdout)):
            print(text, end="", flush=True)
    end = time.perf_counter()
    print(flush=True)
    if answer.prompt_tokens:  # Not every server counts them.
        notice(figures(answer, first - start, end - first, max_tokens))


def figures(answer: Answer, waited: float, flowed: float, max_tokens: int | None) -> str:
    """`waited` are the seconds until the first piece, and `flowed` those from there on."""
    prompt, reply = f"prompt: {answer.prompt_tokens} tokens", f"answer: {answer.tokens} tokens"
    if answer.cached_tokens:
        prompt += f" ({answer.cached_tokens} cached)"
    if waited:
        prompt += f", {(answer.prompt_tokens - answer.cached_tokens) / waited:.1f} tokens/s"
        if (later := answer.tokens - answer.tokens_at_first) > 0:
            reply += f", {later / flowed:.1f} tokens/s"
    if not answer.is_cut_off:
        return f"{prompt} | {reply}"
    limit = "--max-tokens" if answer.tokens == max_tokens else "the context's end"
    return f"{prompt} | {reply} | cut off by {limit}"
