"""OpenAI's /v1/embeddings."""

import base64
import time
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, field_validator

from braze.llm import PoolingSequence, Sequence
from braze.server import limits
from braze.server.encoding import Json
from braze.server.events import Usage
from braze.server.pooling import PoolingBody
from braze.server.protocols.base import Query
from braze.server.request_log import current_request


class Body(PoolingBody):
    idle = {
        "priority": (0,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    input: Annotated[list[Any], Field(min_length=1, max_length=limits.MAX_BATCH_CHOICES)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    add_special_tokens: bool = True

    @field_validator("input", mode="before")
    @classmethod
    def _list_inputs(cls, given: Any) -> Any:
        are_ids = isinstance(given, list) and given and isinstance(given[0], int)
        return [given] if isinstance(given, str) or are_ids else given


class Prepared(NamedTuple):
    model: str
    sequences: list[PoolingSequence]
    is_base64: bool


class Embeddings(Query[Prepared]):
    path = "/v1/embeddings"

    def prepare(self, fields: Json, key_index: int | None) -> Prepared:
        body = Body.parse(fields)
        model, pooler = self.catalog.card(body.model)["id"], self.llm.pooler
        prompts = [{"prompt_token_ids": x} if isinstance(x, list) else x for x in body.input]
        params = body.params(
            **body.model_dump(include={"dimensions", "normalize", "add_special_tokens"})
        )
        sequences = body.sequences(pooler, pooler.to_embed(prompts, params), key_index)
        return Prepared(model, sequences, body.encoding_format == "base64")

    def sequences(self, prepared: Prepared) -> list[Sequence]:
        return [*prepared.sequences]

    def answer(self, prepared: Prepared, usage: Usage) -> Json:
        def entry(index: int, sequence: PoolingSequence) -> Json:
            vector = sequence.vector.astype("<f4")
            values = (
                base64.b64encode(vector.data).decode() if prepared.is_base64 else vector.tolist()
            )
            return {"object": "embedding", "index": index, "embedding": values}

        return {
            "id": f"embd-{current_request().id}",
            "object": "list",
            "created": int(time.time()),
            "model": prepared.model,
            "data": (entry(*each) for each in enumerate(prepared.sequences)),
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), usage.prompt_tokens),
        }
