"""`LLM.embed` and `LLM.score`: any number of texts, a window of them at a time."""

from collections import abc
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from braze.errors import ArgumentError, ArgumentTypeError, NumericalError, OutOfMemoryError
from braze.llm.engine.loop import Engine
from braze.llm.pooling.head import Floats
from braze.llm.pooling.params import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingParams,
    ScoringOutput,
    ScoringRequestOutput,
)
from braze.llm.pooling.pooler import Pooler
from braze.llm.pooling.sequence import PoolingInput
from braze.llm.progress import progress_bar

Output = TypeVar("Output")

_WINDOW = 1024  # texts


class Options(NamedTuple):
    """The arguments beside `pooling_params`."""

    truncate_prompt_tokens: int | None
    prompt_name: str | None
    tokenization_kwargs: object
    use_tqdm: bool

    def applied_to(self, params: object) -> PoolingParams:
        """A checked copy."""
        params = PoolingParams() if params is None else params
        if not isinstance(params, PoolingParams):
            raise ArgumentTypeError(f"expected PoolingParams, not {params!r:.80}")
        if self.truncate_prompt_tokens is not None:
            params = replace(params, truncate_prompt_tokens=self.truncate_prompt_tokens)
        if self.prompt_name is not None:
            params = replace(params, prompt_name=self.prompt_name)
        return params.with_tokenization(self.tokenization_kwargs or {})


def embed(
    engine: Engine,
    pooler: Pooler,
    prompts: object,
    params: object,
    options: Options,
) -> list[EmbeddingRequestOutput]:
    texts = _listed(prompts)
    if not isinstance(params, list | tuple):
        inputs = list(pooler.to_embed(texts, options.applied_to(params)))
    elif len(params) == len(texts):
        inputs = []
        for own, run in groupby(params):
            start = len(inputs)
            part = texts[start : start + len(list(run))]
            inputs += pooler.to_embed(part, options.applied_to(own), start)
    else:
        raise ArgumentError(f"{len(params)} PoolingParams were given for {len(texts)} prompts")

    def outputs(vectors: list[Floats]) -> list[EmbeddingRequestOutput]:
        return [
            EmbeddingRequestOutput(each.token_ids, EmbeddingOutput(vector.tolist()))
            for each, vector in zip(inputs, vectors, strict=True)
        ]

    return _run(engine, pooler, inputs, outputs, options.use_tqdm)


def score(
    engine: Engine,
    pooler: Pooler,
    queries: object,
    documents: object,
    params: object,
    options: Options,
) -> list[ScoringRequestOutput]:
    firsts = _listed(queries)
    inputs = list(pooler.to_score(firsts, _listed(documents), options.applied_to(params)))
    token_ids = [each.token_ids for each in inputs]
    if not pooler.is_reranker:
        pairs = enumerate(token_ids[len(firsts) :])
        token_ids = [token_ids[index % len(firsts)] + document for index, document in pairs]

    def outputs(vectors: list[Floats]) -> list[ScoringRequestOutput]:
        scores = map(ScoringOutput, pooler.scores(vectors, len(firsts)))
        return list(map(ScoringRequestOutput, token_ids, scores))

    return _run(engine, pooler, inputs, outputs, options.use_tqdm)


def _run(
    engine: Engine,
    pooler: Pooler,
    inputs: list[PoolingInput],
    outputs: Callable[[list[Floats]], list[Output]],
    use_tqdm: bool,
) -> list[Output]:
    engine.check_open()
    vectors, failure = [], None
    with progress_bar("Pooling", len(inputs), shown=use_tqdm) as advance:
        for start in range(0, len(inputs), _WINDOW):
            sequences = [pooler.new_sequence(each) for each in inputs[start : start + _WINDOW]]
            try:
                engine.add(sequences)
                for index, sequence in enumerate(sequences, start):
                    while not sequence.finish_reason:
                        engine.step(offline=True)
                    if isinstance(sequence.error, OutOfMemoryError):  # It has no vector.
                        raise OutOfMemoryError(f"input {index}: {sequence.error}")
                    vectors.append(sequence.vector)
                    if sequence.error and failure is None:
                        failure = f"input {index}: {sequence.error}"
                    advance(1)
            finally:
                engine.cancel(sequences)
    results = outputs(vectors)
    if failure:
        raise NumericalError(failure, results)
    return results


def _listed(values: Any) -> list[Any]:
    is_one = isinstance(values, str | bytes | abc.Mapping) or not isinstance(values, abc.Iterable)
    return [values] if is_one else list(values)
