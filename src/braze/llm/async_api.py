"""`AsyncLLM`: `generate`, `chat` and `stream` for asyncio."""

import asyncio
import contextvars
import copy
import os
import weakref
from collections import abc
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, Self, TypeVar, Unpack

from braze.errors import ArgumentError, BrazeError, StateError
from braze.llm.api import LLM
from braze.llm.deltas import Content, Delta
from braze.llm.engine.loop import Engine
from braze.llm.engine.request import Request
from braze.llm.engine.sequence import Sequence
from braze.llm.engine_thread import EngineThread
from braze.llm.frontend import Conversation, LoraInput, ParamsInput, PromptInput, results_of
from braze.llm.outputs import RequestOutput
from braze.llm.sampling.params import SamplingParams
from braze.llm.sources.adapter_cache import LoRARequest
from braze.llm.text.chat_options import ChatKeywords

T = TypeVar("T")
_Results = abc.Coroutine[Any, Any, list[RequestOutput]]
_CLOSED = "this AsyncLLM has been closed"
_COPIED_LEVELS = 5  # conversations, messages, a message, its parts, a part


class _Call:
    """The sequences that one task waits for."""

    def __init__(self, sequences: list[Sequence], *, streams: bool) -> None:
        self.sequences = sequences
        self.news: asyncio.Queue[Delta | None] = asyncio.Queue()  # None is the last.
        self._loop = asyncio.get_running_loop()
        self._streams, self._cursor, self._ended = streams, 0, 0

    @property
    def is_done(self) -> bool:
        return self._ended == len(self.sequences)

    def report(self) -> None:
        """On the engine's thread, between steps."""
        while not self.is_done and self.sequences[self._ended].finish_reason:
            self._ended += 1
        if self._streams:
            deltas, self._cursor = self.sequences[0].deltas(self._cursor)
            for delta in deltas:
                self.send(delta)
        if self.is_done:
            self.send(None)

    def send(self, news: Delta | None) -> None:
        with suppress(RuntimeError):  # The task's loop has closed.
            self._loop.call_soon_threadsafe(self.news.put_nowait, news)


class _Driver(EngineThread[_Call]):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._awaited: set[_Call] = set()
        self._failure: BaseException | None = None

    async def run(
        self, sequences: list[Sequence], *, streams: bool
    ) -> abc.AsyncGenerator[Delta, None]:
        """Ends when the sequences have, and yields nothing unless it `streams`."""
        call, task = _Call(sequences, streams=streams), asyncio.current_task()
        assert task is not None

        def end_if_cancelled(done: asyncio.Task[Any]) -> None:
            """Between pieces, a cancellation does not pass through this generator."""
            if done.cancelled():
                self._engine.cancel(sequences)

        task.add_done_callback(end_if_cancelled)
        self._awaited.add(call)  # Before the check, so that a failure cannot slip in between.
        try:
            self._check()
            self.put(call)
            while (delta := await call.news.get()) is not None:
                yield delta
            if not call.is_done:
                self._check()
        finally:
            task.remove_done_callback(end_if_cancelled)
            self._awaited.discard(call)
            self._engine.cancel(sequences)

    def stop(self) -> None:
        super().stop()
        self._crashed(StateError(_CLOSED))

    def _check(self) -> None:
        if isinstance(failure := self._failure, BrazeError):
            raise type(failure)(*failure.args) from failure
        if failure is not None:
            raise StateError(f"the engine failed: {failure!r}") from failure

    def _report(self, jobs: list[_Call]) -> None:
        for call in jobs:
            call.report()
        jobs[:] = [call for call in jobs if not call.is_done]

    def _crashed(self, error: BaseException) -> None:
        self._failure = self._failure or error
        for call in self._awaited.copy():
            call.send(None)


class AsyncLLM:
    """An `LLM` for asyncio. The calls of all tasks share one batch, and none blocks the loop.

    Args:
        model: What `LLM` takes, which starts to load in the background; or an `LLM`, which
            other threads may go on using, and which `close` leaves open.
        options: The other arguments of `LLM`.
    """

    def __init__(self, model: LLM | str | os.PathLike[str], **options: Any) -> None:
        if isinstance(model, LLM) and options:
            raise ArgumentError(f"{', '.join(options)} cannot be given with an LLM that is loaded")
        self._owns_llm, self._process = not isinstance(model, LLM), os.getpid()
        # One thread, so that requests draw their seeds in the order of the calls.
        self._worker = ThreadPoolExecutor(1, "braze-requests")
        self._started = self._submit(partial(self._start, model, options))
        self._closed: Future[None] | None = None

    def generate(
        self,
        prompts: PromptInput | abc.Iterable[PromptInput],
        sampling_params: ParamsInput = None,
        *,
        lora_request: LoraInput = None,
    ) -> _Results:
        """As `LLM.generate`, to be awaited. Cancelling the task ends its requests."""
        given = _as_they_are(prompts, sampling_params, lora_request)
        return self._complete(lambda llm: llm.prompt_requests(*given))

    def chat(
        self,
        messages: Conversation | abc.Sequence[Conversation],
        sampling_params: ParamsInput = None,
        *,
        lora_request: LoraInput = None,
        **options: Unpack[ChatKeywords],
    ) -> _Results:
        """As `LLM.chat`, to be awaited. Cancelling the task ends its requests."""
        given = _as_they_are(messages, sampling_params, lora_request, options)
        return self._complete(lambda llm: llm.chat_requests(*given))

    def stream(
        self,
        prompt: PromptInput | Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        **options: Unpack[ChatKeywords],
    ) -> "AsyncStream":
        """As `LLM.stream`, for `async for`. The request starts when the iteration does."""
        given = _as_they_are(prompt, sampling_params, lora_request, options)
        return AsyncStream(self, lambda llm: llm.stream_request(*given))

    async def loaded(self) -> LLM:
        """The `LLM` beneath, once it has loaded. Raises what loading raised."""
        self._check_open()
        if not self._started.done():
            await asyncio.shield(asyncio.wrap_future(self._started))  # Others wait for it too.
        return self._started.result()[0]

    async def close(self) -> None:
        """Calls that are still running raise `StateError`."""
        if self._closed is None:
            self._closed = self._submit(self._stop)
            self._worker.shutdown(wait=False)
        await asyncio.shield(asyncio.wrap_future(self._closed))

    async def __aenter__(self) -> Self:
        await self.loaded()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _start(
        self, model: LLM | str | os.PathLike[str], options: dict[str, Any]
    ) -> tuple[LLM, _Driver]:
        llm = model if isinstance(model, LLM) else LLM(model, **options)
        driver = _Driver(llm.engine)
        driver.start()
        self._stop_driver = weakref.finalize(self, driver.stop)  # At exit too, between steps.
        return llm, driver

    def _stop(self) -> None:
        if self._started.exception() is None:
            self._stop_driver()
            if self._owns_llm:
                self._started.result()[0].close()

    def _check_open(self) -> None:
        if os.getpid() != self._process:
            raise StateError("an AsyncLLM's threads do not survive a fork; make it in the child")
        if self._closed is not None:
            raise StateError(_CLOSED)

    def _submit(self, work: abc.Callable[[], T]) -> Future[T]:
        return self._worker.submit(contextvars.copy_context().run, work)  # It holds the settings.

    async def _prepare(self, make: abc.Callable[[LLM], T]) -> tuple[T, _Driver]:
        """Tokenising, grammars and images take time, so they are not for the event loop."""
        self._check_open()
        started = self._started
        made = await asyncio.wrap_future(self._submit(lambda: make(started.result()[0])))
        return made, started.result()[1]

    async def _complete(self, make: abc.Callable[[LLM], list[Request]]) -> list[RequestOutput]:
        requests, driver = await self._prepare(make)
        sequences = [sequence for request in requests for sequence in request.sequences]
        await anext(driver.run(sequences, streams=False), None)
        return await asyncio.to_thread(results_of, requests)


class AsyncStream:
    """The text of one completion, piece by piece.

    The request ends when this is closed or dropped, or the task that reads it is cancelled.
    """

    def __init__(self, owner: AsyncLLM, make: abc.Callable[[LLM], Request]) -> None:
        self._made: list[Request] = []  # The generator fills it, so that it need not refer to us.
        self._pieces = _pieces(owner, make, self._made)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while not isinstance(delta := await anext(self._pieces), Content):
            pass
        return delta.text

    def deltas(self) -> abc.AsyncIterator[Delta]:
        """The rest of the reply, with its reasoning and tool calls."""
        return self._pieces

    async def aclose(self) -> None:
        await self._pieces.aclose()

    def result(self) -> RequestOutput:
        """What `generate` would return, as far as the engine has come."""
        if not self._made:
            raise StateError("the stream has not begun: iterate over it first")
        return self._made[0].output()


def _as_they_are(*arguments: object) -> list[Any]:
    """A call's arguments are read later, on another thread, and its caller may reuse them."""

    def copied(value: Any, levels: int) -> Any:
        if levels and type(value) is dict:
            return {key: copied(item, levels - 1) for key, item in value.items()}
        if levels and type(value) in (list, tuple) and value and not isinstance(value[0], int):
            return type(value)(copied(item, levels - 1) for item in value)
        return copy.copy(value) if isinstance(value, list | SamplingParams) else value

    return [copied(each, _COPIED_LEVELS) for each in arguments]


async def _pieces(
    owner: AsyncLLM, make: abc.Callable[[LLM], Request], made: list[Request]
) -> abc.AsyncGenerator[Delta, None]:
    request, driver = await owner._prepare(make)
    made.append(request)
    async with aclosing(driver.run(request.sequences, streams=True)) as deltas:
        async for delta in deltas:
            yield delta
    if error := request.sequences[0].error:
        raise error
