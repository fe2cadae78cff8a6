"""A model in this process, for the commands that talk."""

import signal
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

from braze.cli.talk import Answer, Message, Piece
from braze.llm import LLM, Content, LoRARequest, Reasoning, SamplingParams


class LocalModel:
    def __init__(
        self, llm: LLM, name: str, params: SamplingParams, lora: LoRARequest | None
    ) -> None:
        llm.load_adapter(lora)  # One that does not fit is refused before anyone types.
        self.name = name
        self.context: int | None = llm.max_model_len
        self._llm, self._params, self._lora = llm, params, lora

    def count(self, messages: list[Message]) -> int:
        return len(self._llm.prepare_chat(messages).token_ids)

    def stream(
        self, prompt: Any, max_tokens: int | None, answer: Answer
    ) -> Generator[Piece, None, None]:
        params = self._params.clone()
        params.max_tokens = max_tokens
        with closing(self._llm.stream(prompt, params, lora_request=self._lora)) as stream:
            deltas = (each for each in stream.deltas() if isinstance(each, Content | Reasoning))
            delta = next(deltas, None)  # A long prompt's step is not waited for.
            answer.tokens_at_first = len(stream.result().outputs[0].token_ids)
            with _deferred_interrupt() as interrupts:
                while delta and not interrupts:
                    yield Piece(delta.text, isinstance(delta, Reasoning))
                    delta = next(deltas, None)
        result = stream.result()
        answer.prompt_tokens = len(result.prompt_token_ids)
        answer.cached_tokens = result.num_cached_tokens
        answer.tokens = len(result.outputs[0].token_ids)
        answer.is_cut_off = result.outputs[0].finish_reason == "length"


@contextmanager
def _deferred_interrupt() -> Iterator[list[int]]:
    """The first Ctrl-C is listed, and raised when the block ends. A second is raised at once.

    A step that is cut short clears the KV cache, so the next turn would read the whole chat again.
    """
    interrupts: list[int] = []

    def defer(number: int, _: object) -> None:
        if interrupts:
            raise KeyboardInterrupt
        interrupts.append(number)

    previous = signal.getsignal(signal.SIGINT)
    try:
        if previous is signal.default_int_handler:
            signal.signal(signal.SIGINT, defer)
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, previous)
    if interrupts:
        raise KeyboardInterrupt
