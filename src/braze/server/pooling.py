"""What the routes for embeddings and scores share."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from braze.llm import Pooler, PoolingInput, PoolingParams, PoolingSequence
from braze.server.access import cache_salt
from braze.server.job import batch_tokens, check_batch
from braze.server.protocols.fields import Fields


class PoolingBody(Fields):
    """But for `model` and `prompt_name`, these are vLLM's additions."""

    ignored = frozenset({"user", "request_id"})

    model: str | None = None
    prompt_name: str | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: Annotated[str, Field(min_length=1)] | None = None

    def params(self, **own: Any) -> PoolingParams:
        """A warning would not reach the client, so a text is cut only if the request says so."""
        shared = {"prompt_name", "use_activation", "truncate_prompt_tokens", "truncation_side"}
        return PoolingParams(**self.model_dump(include=shared) | own, truncation=False)

    def sequences(
        self, pooler: Pooler, inputs: Iterable[PoolingInput], key_index: int | None
    ) -> list[PoolingSequence]:
        """Past the limit, no more is tokenised."""
        salt, sequences, tokens = cache_salt(key_index, self.cache_salt), [], 0
        for each in inputs:
            sequences.append(pooler.new_sequence(each, salt))
            tokens += batch_tokens(sequences[-1])
            check_batch(len(sequences), tokens)
        return sequences
