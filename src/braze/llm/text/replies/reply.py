"""What one chat's reply may hold, and where in it the prompt leaves off."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from braze.llm.text.replies.formats import CallFormat, ReasoningFormat
from braze.llm.text.replies.grammar import reply_grammar
from braze.llm.text.replies.markers import Markers
from braze.llm.text.replies.tool_schema import ToolSchema

# At the start of a "turn", the model may open its reasoning. Right "after reasoning", line breaks
# part it from the "answer". The caller may also have begun the answer, which is then "continued".
Start = Literal["turn", "reasoning", "after reasoning", "answer", "continued"]


@dataclass(frozen=True, eq=False)
class Reply:
    markers: Markers
    reasoning: ReasoningFormat | None
    calls: CallFormat | None
    start: Start
    is_continued: bool = False  # The caller wrote the beginning, be it reasoning or answer.
    may_reason: bool = True
    tools: Mapping[str, ToolSchema] = field(default_factory=dict)
    choosable: tuple[str, ...] = ()  # the tools that `tool_choice` leaves
    must_call: bool = False
    may_call_several: bool = True
    end_ids: frozenset[int] = frozenset()  # that end it, besides the model's EOS tokens

    @property
    def may_call(self) -> bool:
        return bool(self.choosable)

    @property
    def is_plain(self) -> bool:
        """Whether all of it is content, so that there is nothing to parse."""
        return not self.may_call and not self._has_reasoning

    def grammar(self, answer: str | None) -> str | None:
        """For llguidance, given the grammar of the answer if that has one. None if all is free."""
        needs_own = self.tools or (self._has_reasoning and (answer or not self.may_reason))
        return reply_grammar(self, answer) if needs_own else answer

    @property
    def _has_reasoning(self) -> bool:
        return self.reasoning is not None and self.start not in ("answer", "continued")
