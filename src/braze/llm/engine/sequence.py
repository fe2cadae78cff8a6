"""One completion in progress."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from braze.errors import ArgumentError, CompletionError, GrammarError, NumericalError
from braze.llm.cache.sequence_cache import SequenceCache
from braze.llm.deltas import Content, Delta
from braze.llm.engine.plan import Admission, Chunk, ChunkResult, Task
from braze.llm.images import Image, ImageGrid
from braze.llm.outputs import CompletionOutput, FinishReason
from braze.llm.sampling.allowance import SPENT, TimeAllowance
from braze.llm.sampling.constraints import Constraints, Lookahead
from braze.llm.sampling.logprobs import Logprobs
from braze.llm.sampling.params import SamplingParams
from braze.llm.sampling.sampler import SamplingSpec
from braze.llm.sources.adapter import Adapter
from braze.llm.text.detokenizer import Detokenizer
from braze.llm.text.replies.parser import ReplyReader, joined
from braze.llm.text.replies.reply import Reply
from braze.llm.text.tokenizer import Tokenizer


class Prompt(NamedTuple):
    text: str | None
    token_ids: list[int]
    images: tuple[Image, ...] = ()
    reply: Reply | None = None  # of a chat
    continues_turn: bool = False  # It is a chat that ends with a tool's result.


class Sequence:
    """With `prompt_logits`, the prompt's logits are written there, and nothing is generated.

    If `params` ask for prompt logprobs, a request's first sequence scores its prompt, but for the
    last token. That one is then sampled from, like any other.
    """

    def __init__(
        self,
        prompt: Prompt,
        params: SamplingParams,
        tokenizer: Tokenizer,
        max_model_len: int,
        *,
        index: int = 0,
        cache_salt: bytes = b"",
        adapter: Adapter | None = None,
        constraints: Constraints | None = None,
        allowance: TimeAllowance | None = None,
        prompt_logits: torch.Tensor | None = None,
    ) -> None:
        self.params, self.index, self.adapter = params, index, adapter
        self.prompt_length = len(prompt.token_ids)
        self.max_length = min(
            self.prompt_length + (params.max_tokens or max_model_len), max_model_len
        )
        self.prompt_ids = prompt.token_ids  # A request's completions share this list.
        self.token_ids = list(prompt.token_ids)  # the prompt, then the output
        self.logprobs = Logprobs(tokenizer.token_text)
        self.prompt_logprobs = Logprobs(tokenizer.token_text)  # from the second token on
        self.prompt_logits = prompt_logits
        self._scores_wanted = (
            0 if index or params.prompt_logprobs is None else self.prompt_length - 1
        )
        self.finish_reason: FinishReason | None = None
        self.error: CompletionError | None = None  # why `finish_reason` is "error"
        # Called in each step that brings it a result, and on any thread once it is cancelled.
        self.on_change: Callable[[], object] = lambda: None

        # These are the scheduler's. A prefix-cache hit would skip logits that are wanted.
        salt = None if self.is_scoring else cache_salt
        digest = adapter.digest if adapter else b""
        self.cache = SequenceCache(
            self.token_ids, self.max_length, prompt.images, salt, digest, prompt.continues_turn
        )
        self.cached_tokens: int | None = None  # what the prefix cache spared it when it first ran
        self.siblings: list[Sequence] = []  # its request's unfinished sequences, itself included
        self.last_step = self.steps_in_flight = 0

        self._images = prompt.images
        self.sampling = SamplingSpec.of(params, index, self.prompt_length)
        self._stop_ids = frozenset(params.stop_token_ids or ())
        reply, keeps_special = prompt.reply, not params.skip_special_tokens
        eos_ids = tokenizer.eos_ids | reply.end_ids if reply else tokenizer.eos_ids
        self._eos_ids = frozenset() if params.ignore_eos else eos_ids
        parsed = reply if reply and not reply.is_plain else None
        self._reader = parsed and ReplyReader(parsed, keeps_special=keeps_special)
        self._constraints, self.allowance = constraints, allowance
        self._grammar = None if constraints is None else constraints.new_state()
        self._allowed = None if constraints is None else constraints.first_mask  # next tokens
        self._detokenizer = Detokenizer(
            tokenizer,
            prompt.token_ids,
            tuple(params.stop or ()),
            is_chat=reply is not None and not reply.is_continued,
            keeps_special=keeps_special,
            keeps_stop=params.include_stop_str_in_output,
            keeps_space=params.structured_outputs is not None,  # The grammar counts it.
            min_tokens=params.min_tokens,
            markers=parsed.markers.symbols if parsed else None,
        )

    @property
    def generated(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def stop_reason(self) -> str | int | None:
        """The one of `stop` or `stop_token_ids` that ended it."""
        last = self.token_ids[-1] if self.generated else None
        return self._detokenizer.stopped_by or (last if last in self._stop_ids else None)

    @property
    def reasoning_tokens(self) -> int:
        return self._reader.reasoning_tokens if self._reader else 0

    @property
    def is_scoring(self) -> bool:
        """Whether it still needs a row of logits for each token of its prompt."""
        return self.prompt_logits is not None or len(self.prompt_logprobs) < self._scores_wanted

    def task_end(self, start: int) -> int:
        """How far a chunk from `start` may reach."""
        return self._scores_wanted if start < self._scores_wanted else len(self.token_ids)

    def chunk(self, start: int, end: int, *, is_admission: bool) -> Chunk:
        """What a runner needs to compute the tokens `start:end`, whose pages are reserved."""
        cache = self.cache
        assert cache.slot is not None
        task: Task = "sample" if end == len(self.token_ids) else "prefill"
        task = task if self.prompt_logits is None else "score"
        chunk = Chunk(cache.slot, start, self.token_ids[start:end], task, cache.take_new_pages())
        if task == "sample":
            chunk.allowed = self._allowed
        elif len(self.prompt_logprobs) < end <= self._scores_wanted:
            chunk.task, chunk.next_token = "score", self.token_ids[end]
        if is_admission:
            history = self.token_ids[:start] if self.sampling.has_penalties else []
            grids = [ImageGrid(each.start, each.rows, each.columns) for each in self._images]
            chunk.admission = Admission(self.sampling, history, grids)
        for image in self._images:
            first, stop = max(start, image.start), min(end, image.end)
            if first < stop:
                rows = image.embeddings[first - image.start : stop - image.start]
                chunk.embeddings.append((first - start, rows))
        return chunk

    def apply(self, end: int, result: ChunkResult) -> None:
        """Take in the result of a chunk that stopped at `end`, in one process and on many."""
        if self.finish_reason:
            return
        self.on_change()
        if not result.is_finite:
            self.error = NumericalError(
                f"the model's logits are not finite after {end} tokens: its weights are damaged, "
                "or its keys or values exceed the range of the float16 KV cache"
            )
            self.finish_reason = "error"
        elif result.scores is not None:
            for position, entry in enumerate(result.scores, end - len(result.scores)):
                if position == len(self.prompt_logprobs):  # Pre-emption may repeat some.
                    self.prompt_logprobs.put(position, entry)
        elif self.prompt_logits is not None and result.logits is not None:
            self.prompt_logits[end - len(result.logits) : end] = result.logits
            if end == self.prompt_length:
                self.finish_reason = "length"
        # In a pipeline, a sequence that is pre-empted in flight may get the same token twice.
        elif result.token is not None and end == len(self.token_ids):
            if result.logprobs is not None:
                self.logprobs.put(self.generated, result.logprobs)
            self.token_ids.append(result.token)
            self.settle()

    def apply_run(self, end: int, result: ChunkResult) -> None:
        """`apply` the result, and then those of its accepted drafts, until one ends the answer."""
        self.apply(end, result)
        previous = result.token
        for position, each in enumerate(result.accepted, end + 1):
            if self.token_ids[-1] != previous:
                return
            self.apply(position, each)
            previous = each.token

    def lookahead(self) -> Lookahead | None:
        """For the masks that drafts would lead to. None if no token will have a mask."""
        constraints = self._constraints
        if constraints is None or constraints.has_lapsed(self.generated):
            return None
        state = self.token_ids, self.prompt_length, self._grammar, self._allowed
        return Lookahead(constraints, *state, self.allowance)

    def settle(self) -> None:
        """Bring the text, the mask and `finish_reason` up to date with the tokens.

        Safe to repeat.
        """
        if self.finish_reason or not self.generated:
            return
        tokens = self.token_ids
        stopped = tokens[-1] in self._eos_ids or tokens[-1] in self._stop_ids
        full = len(tokens) >= self.max_length
        shown = tokens[:-1] if stopped and not self.params.include_stop_str_in_output else tokens
        allowance = self.allowance if self._grammar or self._reader else None
        if allowance and allowance.is_spent:
            self.error, self.finish_reason = GrammarError(SPENT), "error"
            return
        failure, began = None, time.thread_time() if allowance else 0.0
        if self._constraints is not None and not stopped:
            try:
                stopped = self._constrain(self._constraints)
            except GrammarError as error:
                failure = GrammarError(str(error))  # A traceback would keep this frame alive.
        if self.params.detokenize:
            self._detokenizer.update(shown, final=stopped or full or failure is not None)
        stopped = stopped or self._detokenizer.stopped_by is not None
        if reader := self._reader:
            final = stopped or full or failure is not None
            try:
                reader.update(self._detokenizer, self.generated, final=final)
            except ArgumentError as error:  # It reads a tool's schema as arguments come.
                failure, stopped, full = GrammarError(str(error)), False, False
        if allowance:
            allowance.charge(self, began)
        if stopped:
            self.finish_reason = "tool_calls" if reader and reader.has_whole_calls else "stop"
        elif full:
            self.finish_reason = "length"
        elif failure is not None:
            self.error, self.finish_reason = failure, "error"
        if self.finish_reason:
            self.release()

    def release(self) -> None:
        """Once it has finished. A grammar counts against the memory for all while it is held."""
        self._constraints = self._grammar = self._allowed = None

    def _constrain(self, constraints: Constraints) -> bool:
        """Make the mask for the next token. Returns whether the grammar is complete instead."""
        if self._grammar is not None:
            seconds = self.allowance.seconds if self.allowance else math.inf
            self._grammar.advance(self.token_ids, self.prompt_length, seconds)
            if self._grammar.is_complete:
                return True
        self._allowed = constraints.mask(self.token_ids, self.prompt_length, self._grammar)
        return False

    def cancel(self) -> None:
        """Any thread may call this. The scheduler frees the pages at its next step."""
        self.finish_reason = self.finish_reason or "abort"
        self.on_change()

    def fail(self, error: CompletionError) -> None:
        self.error, self.finish_reason = error, "error"
        self.on_change()

    def deltas(self, cursor: int = 0) -> tuple[list[Delta], int]:
        """What is known of the reply from `cursor` on, and the cursor for the next call."""
        if self._reader:
            deltas = self._reader.deltas[cursor:]
            return deltas, cursor + len(deltas)
        read = self._detokenizer.text if self.finish_reason else self._detokenizer.certain_text
        text = read(cursor)
        return [Content(text)] if text else [], cursor + len(text)

    def holds_text(self) -> bool:
        """Whether `deltas` leave out an ending that may begin a stop string."""
        return not self.finish_reason and self._detokenizer.holds_text

    def output(self) -> CompletionOutput:
        token_ids = self.token_ids[self.prompt_length :]
        scored = self.params.logprobs is not None
        logprobs = self.logprobs[: len(token_ids)]
        total = sum(top[token].logprob for top, token in zip(logprobs, token_ids, strict=False))
        text, reasoning, tool_calls = joined(self.deltas()[0])
        return CompletionOutput(
            index=self.index,
            text=text,
            token_ids=token_ids,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            logprobs=logprobs if scored else None,
            cumulative_logprob=total if scored else None,
            reasoning=reasoning,
            tool_calls=tool_calls,
        )
