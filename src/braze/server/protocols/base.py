"""What a wire format must do: parse a request into ours, and render our events."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Generic, NamedTuple, TypeVar

from braze.llm import LLM, ChatOptions, SamplingParams, Sequence
from braze.server.catalog import Catalog
from braze.server.encoding import Json
from braze.server.errors import ApiError
from braze.server.events import Event, Usage
from braze.server.request_log import current_request

T = TypeVar("T")


class Chat(NamedTuple):
    """For `LLM.prepare_chat`."""

    messages: list[Json]
    options: ChatOptions

    def has_images(self) -> bool:
        contents = (message.get("content") for message in self.messages)
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return any(isinstance(part, dict) and part.get("type") != "text" for part in parts)


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """A request in no wire format. It has either a `chat` or `prompts`."""

    model: str | None
    params: SamplingParams
    needed_tokens: int  # The context must have room for this many after each prompt.
    stream: bool
    cache_salt: str | None
    chat: Chat | None = None
    prompts: list[object] = field(default_factory=list)  # each for `LLM.prepare_prompt`
    echo: bool = False
    scores_only: bool = False  # The one token that `params` asks for is dropped.


class Protocol(ABC):
    """An instance serves one request: `parse`, then either `render` or the `stream_` methods.

    Those yield fragments, and do the work for each only when it is asked for, so that no answer
    is ever held whole. An instance keeps nothing large of the request.
    """

    path: ClassVar[str]
    ping: ClassVar[str] = ""  # What a silent stream sends now and then, if the format has that.

    def __init__(self, model: str) -> None:
        self.model = model  # for a request that names none
        self.request_id = current_request().id  # The answer's id holds it, and so does the log.

    @abstractmethod
    def parse(self, fields: Json) -> GenerationRequest:
        """Raises an `ApiError` or a `BrazeError` for whatever it cannot honour."""

    @abstractmethod
    def render(self, events: list[Event]) -> Iterator[str]:
        """The JSON body of an answer that is not streamed, from all of its events."""

    @abstractmethod
    def stream_start(self, choices: int, prompt_tokens: int) -> Iterator[str]:
        """`prompt_tokens` are those of the first prompt."""

    @abstractmethod
    def stream_event(self, event: Event) -> Iterator[str]: ...

    @abstractmethod
    def stream_end(self, error: ApiError | None) -> Iterator[str]:
        """The status has been sent by now, so an `error` must be told in the stream."""


class Query(ABC, Generic[T]):
    """A route that generates nothing, and answers with one object. One serves all requests."""

    path: ClassVar[str]

    def __init__(self, llm: LLM, catalog: Catalog) -> None:
        self.llm, self.catalog = llm, catalog

    @abstractmethod
    def prepare(self, fields: Json, key_index: int | None) -> T:
        """On a worker thread: check and tokenise, and keep nothing else of `fields`.

        Raises an `ApiError` or a `BrazeError` for whatever it cannot honour.
        """

    def sequences(self, prepared: T) -> list[Sequence]:
        """What the engine must finish before there is an answer."""
        return []

    @abstractmethod
    def answer(self, prepared: T, usage: Usage) -> Json:
        """`usage` is that of the sequences. The result may hold iterators."""
