"""One completion in progress."""

import random
from dataclasses import fields, replace
from typing import Self

import torch

from braze.errors import BrazeError
from braze.llm.images import Image
from braze.llm.outputs import CompletionOutput, FinishReason, Logprob
from braze.llm.sampling.params import SamplingParams
from braze.llm.text.detokenizer import Detokenizer
from braze.llm.text.tokenizer import Tokenizer


class Sequence:
    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        tokenizer: Tokenizer,
        max_model_len: int,
        index: int = 0,
        images: tuple[Image, ...] = (),
        *,
        is_chat: bool = False,
    ) -> None:
        self.params = params.with_defaults({})
        self.index = index  # among its request's `n`
        self.seed = random.getrandbits(64) if params.seed is None else params.seed
        self.prompt_length = len(prompt)
        self.max_length = min(len(prompt) + (params.max_tokens or max_model_len), max_model_len)
        self.token_ids = list(prompt)  # the prompt, then the output
        self.images = images
        self.logprobs: list[dict[int, Logprob]] = []
        self.finish_reason: FinishReason | None = None

        self.error: BrazeError | None = None  # why `finish_reason` is "error"
        self.cache_salt = b""
        self.pages: list[int] = []
        self.computed = 0  # how many tokens have their keys and values in `pages`
        self.page_keys: list[bytes] = []  # of its full pages, in the prefix cache
        self.cached_tokens: int | None = None  # what that cache spared it when it first ran
        # When set, the prompt's logits are written here, and nothing is generated.
        self.prompt_logits: torch.Tensor | None = None

        self._stop_ids = frozenset(params.stop_token_ids or ())
        self._eos_ids = frozenset() if params.ignore_eos else tokenizer.eos_ids
        self._detokenizer = Detokenizer(
            tokenizer, prompt, tuple(params.stop or ()), is_chat=is_chat
        )

    @property
    def generated(self) -> int:
        return len(self.token_ids) - self.prompt_length

    def for_step(self, start: int, end: int) -> Self:
        """A copy to send to a rank, with only what a runner reads for the tokens `start:end`."""
        copy = object.__new__(type(self))
        for name in ("params", "index", "seed", "prompt_length", "token_ids", "pages"):
            setattr(copy, name, getattr(self, name))
        if type(self.params) is not SamplingParams:  # A rank cannot import the script's subclass.
            values = {each.name: getattr(self.params, each.name) for each in fields(SamplingParams)}
            copy.params = SamplingParams(**values)
        copy.images = tuple(
            replace(image, embeddings=image.embeddings.cpu())
            if start < image.end and image.start < end
            else replace(image, embeddings=torch.empty(0, device="cpu"))
            for image in self.images
        )
        return copy

    def settle(self) -> None:
        """Bring the text and `finish_reason` up to date with the tokens. Safe to repeat."""
        if self.finish_reason or not self.generated:
            return
        tokens = self.token_ids
        stopped = tokens[-1] in self._eos_ids or tokens[-1] in self._stop_ids
        full = len(tokens) >= self.max_length
        self._detokenizer.update(tokens[:-1] if stopped else tokens, final=stopped or full)
        if stopped or self._detokenizer.stopped_by:
            self.finish_reason = "stop"
        elif full:
            self.finish_reason = "length"

    def cancel(self) -> None:
        """Any thread may call this. The scheduler frees the pages at its next step."""
        self.finish_reason = self.finish_reason or "abort"

    def text(self, start: int = 0) -> str:
        """As much of the final text as is known, from character `start` on."""
        read = self._detokenizer.text if self.finish_reason else self._detokenizer.certain_text
        return read(start)

    def holds_text(self) -> bool:
        """Whether `text` leaves out an ending that may begin a stop string."""
        return not self.finish_reason and self._detokenizer.holds_text

    def output(self) -> CompletionOutput:
        token_ids = self.token_ids[self.prompt_length :]
        stop_id = token_ids[-1] if token_ids and token_ids[-1] in self._stop_ids else None
        scored = self.params.logprobs is not None
        logprobs = self.logprobs[: len(token_ids)]
        total = sum(top[token].logprob for top, token in zip(logprobs, token_ids, strict=False))
        return CompletionOutput(
            index=self.index,
            text=self.text(),
            token_ids=token_ids,
            finish_reason=self.finish_reason,
            stop_reason=self._detokenizer.stopped_by or stop_id,
            logprobs=logprobs if scored else None,
            cumulative_logprob=total if scored else None,
        )
