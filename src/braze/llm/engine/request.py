"""A prompt and its completions, from the caller's side."""

import operator
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Self

from braze.errors import ArgumentError, ArgumentTypeError
from braze.llm.engine.loop import Engine
from braze.llm.engine.sequence import Prompt, Sequence
from braze.llm.outputs import RequestOutput


def checked_token_ids(values: Any, vocab_size: int, name: str) -> list[int]:
    """`values` (a list, an array or a tensor) as plain integers within the vocabulary."""
    try:
        items: list[Any] = list(values.tolist() if hasattr(values, "tolist") else values)
        if bool in set(map(type, items)):  # To Python it is an integer, but nobody means a token.
            raise TypeError
        token_ids = list(map(operator.index, items))
    except TypeError:
        raise ArgumentTypeError(f"{name} must be a list of integers, not {values!r:.80}") from None
    for token in token_ids:
        if not 0 <= token < vocab_size:
            raise ArgumentError(
                f"token id {token} in {name} is outside the vocabulary (0 to {vocab_size - 1})"
            )
    return token_ids


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    sequences: list[Sequence]

    def output(self) -> RequestOutput:
        outputs = [sequence.output() for sequence in self.sequences]
        cached = self.sequences[0].cached_tokens or 0
        return RequestOutput(self.prompt.text, self.prompt.token_ids, outputs, cached)


class Stream:
    """The text of one completion, piece by piece. Closing or dropping it ends the request."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._request = request
        self._pieces = _pieces(engine, request.sequences[0])

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()

    def result(self) -> RequestOutput:
        """What `generate` would return, as far as the stream has come."""
        return self._request.output()


def _pieces(engine: Engine, sequence: Sequence) -> Generator[str, None, None]:
    sent = 0
    try:
        engine.add([sequence])
        while True:
            # Read in this order, since another thread may finish the sequence in between.
            finished, text = sequence.finish_reason, sequence.text(sent)
            if text:
                yield text
                sent += len(text)
            elif finished and sequence.error:
                raise sequence.error
            elif finished:
                return
            else:
                engine.step(offline=True)
    finally:
        engine.cancel([sequence])
