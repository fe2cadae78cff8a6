"""Checks and tokenises what is to be embedded or scored, for `LLM` and for the server."""

from collections import abc
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from braze.errors import ArgumentError, ArgumentTypeError, ContextLengthError, warn_once
from braze.llm.engine.request import checked_token_ids
from braze.llm.pooling.head import Floats, Head, similarity
from braze.llm.pooling.params import PoolingParams
from braze.llm.pooling.pipeline import Pipeline
from braze.llm.pooling.sequence import PoolingInput, PoolingSequence
from braze.llm.pooling.tokenizer import Cut, PoolingTokenizer, Tokens

_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


class Pooler:
    """Several threads may share one. Its iterators tokenise as they go, and raise as they go.

    A decoder's classifier reads the last token that is not `padding`.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        head: Head,
        tokenizer: PoolingTokenizer,
        vocab_size: int,
        max_model_len: int,
        padding: int | None,
    ) -> None:
        self._pipeline, self._head, self._tokenizer = pipeline, head, tokenizer
        self._vocab_size, self._max_model_len, self._padding = vocab_size, max_model_len, padding
        self.is_reranker = head.activation is not None
        self.width = head.width

    def to_embed(
        self, prompts: abc.Sequence[Any], params: PoolingParams, first: int = 0
    ) -> Iterator[PoolingInput]:
        """Each prompt is a string or `{"prompt_token_ids": [...]}`. Errors count from `first`."""
        if self.is_reranker:
            raise ArgumentError(
                "this model is a reranker, which gives scores and no embeddings: use `score`, or "
                "/v1/rerank"
            )
        return self._texts(prompts, params, self._prompt(params), "prompt", first)

    def to_score(
        self,
        queries: abc.Sequence[Any],
        documents: abc.Sequence[Any],
        params: PoolingParams,
        document_tokens: int | None = None,
    ) -> Iterator[PoolingInput]:
        """A reranker reads each pair. Other models embed the queries, and then the documents.

        Each document is first cut to `document_tokens`, if that is given.
        """
        if len(queries) not in (1, len(documents)):
            raise ArgumentError(
                f"{len(queries)} queries were given for {len(documents)} documents; give one "
                "query, or one for each"
            )
        if document_tokens is not None:
            cut = self._cut(params)._replace(limit=min(document_tokens, self._max_model_len))
            documents = list(self._tokenizer.shortened(_strings(documents, "document"), cut))
        if not self.is_reranker:
            yield from self._texts(queries, params, self._prompt(params, "query"), "query")
            prompt = self._prompt(PoolingParams(), *_DOCUMENT_PROMPTS)
            yield from self._texts(documents, params, prompt, "document")
            return
        if params.dimensions is not None:
            raise ArgumentError("dimensions is for embeddings, and this model is a reranker")
        tokenizer, cut, prompt = self._tokenizer, self._cut(params), self._prompt(params)
        firsts = tokenizer.pieces(_strings(queries, "query"), prompt, cut)
        for index, second in enumerate(tokenizer.pieces(_strings(documents, "document"), "", cut)):
            if index < len(queries):
                first = next(firsts)
            tokens = tokenizer.join([first, second], prompt, cut, framed=params.add_special_tokens)
            yield self._input(tokens, params, prompt, f"the query with document {index}")

    def scores(self, vectors: abc.Sequence[Floats], queries: int) -> list[float]:
        """From the vectors of what `to_score` gave."""
        if self.is_reranker:
            return [float(each[0]) for each in vectors]
        name = self._pipeline.model.similarity_fn_name or "cosine"
        return [
            similarity(name, vectors[index % queries], document)
            for index, document in enumerate(vectors[queries:])
        ]

    def new_sequence(self, given: PoolingInput, cache_salt: bytes = b"") -> PoolingSequence:
        if given.token_ids[-1] == self._padding:
            kept = np.flatnonzero(np.array(given.token_ids) != self._padding)
            given = given._replace(token_ids=given.token_ids[: kept.max(initial=0) + 1])
        return PoolingSequence(given, self._head, self._tokenizer, cache_salt)

    def warm_up_sequence(self) -> PoolingSequence:
        """Of two tokens, so that it takes the same kernels as any other."""
        return self.new_sequence(PoolingInput([1, 0][: self._max_model_len], PoolingParams()))

    def _texts(
        self,
        prompts: abc.Sequence[Any],
        params: PoolingParams,
        prompt: str,
        noun: str,
        first: int = 0,
    ) -> Iterator[PoolingInput]:
        if (params.dimensions or 0) > self.width:
            raise ArgumentError(
                f"dimensions is {params.dimensions}, but this model's embeddings have {self.width}"
            )
        tokenizer, cut = self._tokenizer, self._cut(params)
        numbered = list(enumerate(prompts, first))
        texts = (_string(x, f"{noun} {n}") for n, x in numbered if not _has_ids(x))
        pieces = tokenizer.pieces(texts, prompt, cut)
        for index, each in numbered:
            name = f"{noun} {index}"
            if _has_ids(each):  # They are all that the model reads, so they get no prompt.
                ids = checked_token_ids(each["prompt_token_ids"], self._vocab_size, name)
                tokens = Tokens(cut.keep(ids, cut.limit), was_cut=len(ids) > cut.limit)
                yield self._input(tokens, params, "", name)
            else:
                framed = params.add_special_tokens
                tokens = tokenizer.join([next(pieces)], prompt, cut, framed=framed)
                yield self._input(tokens, params, prompt, name)

    def _input(self, tokens: Tokens, params: PoolingParams, prompt: str, name: str) -> PoolingInput:
        if not tokens.token_ids:
            raise ArgumentError(f"{name} is empty")
        if (largest := max(tokens.token_ids)) >= self._vocab_size:
            raise ArgumentError(
                f"{name} holds token {largest}, which the tokenizer has and the model does not"
            )
        if tokens.was_cut and params.truncate_prompt_tokens is None:
            limit = f"the model's {self._max_model_len} tokens (max_model_len)"
            if not params.truncation:
                raise ContextLengthError(
                    f"{name} is longer than {limit}; split it, or set truncate_prompt_tokens to -1 "
                    "to have it cut"
                )
            warn_once(
                f"texts longer than {limit} are cut to fit, as in sentence-transformers. "
                "truncate_prompt_tokens=-1 asks for that, and PoolingParams(truncation=False) "
                "for an error"
            )
        skipped = 0 if self._pipeline.include_prompt else self._tokenizer.prompt_length(prompt)
        return PoolingInput(tokens.token_ids, params, tokens.second_start, skipped)

    def _cut(self, params: PoolingParams) -> Cut:
        asked, side = params.truncate_prompt_tokens or -1, params.truncation_side
        if asked > self._max_model_len:
            raise ArgumentError(
                f"truncate_prompt_tokens is {asked}, but the model reads at most "
                f"{self._max_model_len} (max_model_len); -1 stands for that"
            )
        keeps_end = self._tokenizer.keeps_end if side is None else side == "left"
        return Cut(self._max_model_len if asked == -1 else asked, keeps_end)

    def _prompt(self, params: PoolingParams, *preferred: str) -> str:
        """The prompt that was named, or else the first of `preferred` or the default one."""
        model, name = self._pipeline.model, params.prompt_name
        if name is not None and name not in model.prompts:
            raise ArgumentError(
                f"prompt_name is {name!r:.80}, but the model's prompts are {list(model.prompts)}"
            )
        names = (name, *preferred, model.default_prompt_name)
        return next((model.prompts[each] or "" for each in names if each in model.prompts), "")


def _has_ids(prompt: object) -> bool:
    return isinstance(prompt, abc.Mapping) and prompt.keys() == {"prompt_token_ids"}


def _strings(values: Iterable[object], noun: str) -> Iterator[str]:
    return (_string(each, f"{noun} {index}") for index, each in enumerate(values))


def _string(value: object, name: str) -> str:
    if isinstance(value, abc.Mapping) and value.keys() == {"prompt"}:
        value = value["prompt"]
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{name} must be a string, not {value!r:.80}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(f"{name} is not valid Unicode: {error.reason}") from None
    return value
