"""A reply as a row of blocks: reasoning, text, and a block for each call."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from braze.llm import CallArguments, CallStart, Content, Delta, Reasoning
from braze.server.encoding import Json, json_fragments
from braze.server.events import End, Event, Output, Usage
from braze.server.protocols.base import Protocol


@dataclass
class Block:
    start: Content | Reasoning | CallStart  # The delta that began it.
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """A call's text is its arguments."""
        return "".join(self.pieces)


def blocks_of(deltas: Iterable[Delta]) -> list[Block]:
    blocks: list[Block] = []
    for delta in deltas:
        if block := _begun_by(delta, blocks):
            blocks.append(block)
        if not isinstance(delta, CallStart):
            blocks[-1].pieces.append(delta.text)
    return blocks


def _begun_by(delta: Delta, blocks: list[Block]) -> Block | None:
    if isinstance(delta, CallArguments):
        return None
    goes_on = blocks and type(blocks[-1].start) is type(delta) is not CallStart
    return None if goes_on else Block(delta)


class BlockProtocol(Protocol):
    """A format with one choice, whose stream opens, fills and closes one block at a time."""

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self._blocks: list[Block] = []
        self._end: End | None = None
        self._shows_reasoning = True

    @abstractmethod
    def _answer(self, end: End, usage: Usage) -> Json:
        """The whole answer, from `_blocks`."""

    @abstractmethod
    def _open(self, index: int) -> Iterator[str]: ...

    @abstractmethod
    def _fill(self, index: int, text: str) -> Iterator[str]: ...

    @abstractmethod
    def _close(self, index: int) -> Iterator[str]: ...

    @abstractmethod
    def _finish(self, end: End, usage: Usage) -> Iterator[str]: ...

    def render(self, events: list[Event]) -> Iterator[str]:
        output, end, usage = events
        assert isinstance(output, Output)
        assert isinstance(end, End)
        assert isinstance(usage, Usage)
        self._blocks, self._end = blocks_of(self._shown(output)), end
        yield from json_fragments(self._answer(end, usage))

    def stream_event(self, event: Event) -> Iterator[str]:
        blocks = self._blocks
        if isinstance(event, Output):
            for delta in self._shown(event):
                if block := _begun_by(delta, blocks):
                    yield from self._close_last()
                    blocks.append(block)
                    yield from self._open(len(blocks) - 1)
                if not isinstance(delta, CallStart):
                    blocks[-1].pieces.append(delta.text)
                    yield from self._fill(len(blocks) - 1, delta.text)
        elif isinstance(event, End):
            self._end = event
            yield from self._close_last()
        elif self._end is not None:
            yield from self._finish(self._end, event)

    def _close_last(self) -> Iterator[str]:
        return self._close(len(self._blocks) - 1) if self._blocks else iter(())

    def _shown(self, output: Output) -> Iterator[Delta]:
        shows = self._shows_reasoning
        return (delta for delta in output.deltas if shows or not isinstance(delta, Reasoning))
