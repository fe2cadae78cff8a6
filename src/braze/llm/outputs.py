"""What a request returns. Names follow vLLM's."""

from dataclasses import dataclass, field
from typing import Literal

from braze.llm.deltas import ToolCall

FinishReason = Literal["stop", "tool_calls", "length", "abort", "error"]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    stop_reason: str | int | None  # the one of `stop` or `stop_token_ids` that ended it
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int = field(compare=False)  # of the prompt, from the prefix cache
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # The first token has None.
    request_id: str = field(compare=False)
    metrics: None = None  # As in vLLM, unless it logs statistics.

    @property
    def finished(self) -> bool:
        return all(each.finished() for each in self.outputs)
