"""Cohere's and Jina's rerank, as vLLM serves it."""

from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from braze.llm import PoolingSequence, Sequence
from braze.server import limits
from braze.server.encoding import Json
from braze.server.events import Usage
from braze.server.pooling import PoolingBody
from braze.server.protocols.base import Query
from braze.server.request_log import current_request
from braze.server.workers import move_to


def _unwrap(given: Any) -> Any:
    return given["text"] if isinstance(given, dict) and given.keys() == {"text"} else given


Text = Annotated[str, BeforeValidator(_unwrap)]


class Body(PoolingBody):
    idle = {"priority": (0,), "rank_fields": (["text"],)}

    query: Text
    documents: Annotated[
        list[Text], Field(min_length=1, max_length=limits.MAX_BATCH_CHOICES, fail_fast=True)
    ]
    top_n: NonNegativeInt = 0  # 0 for all
    return_documents: bool = True
    max_tokens_per_doc: PositiveInt | None = None


class Prepared(NamedTuple):
    model: str
    sequences: list[PoolingSequence]
    documents: list[str] | None  # if they are to be returned
    top_n: int | None


class Rerank(Query[Prepared]):
    path = "/v1/rerank"

    def prepare(self, fields: Json, key_index: int | None) -> Prepared:
        body = Body.parse(fields)
        if len(body.query) * len(body.documents) > limits.SMALL_BODY_BYTES:
            move_to("large")  # A reranker's input repeats the query for each document.
        model, pooler = self.catalog.card(body.model)["id"], self.llm.pooler
        inputs = pooler.to_score(
            [body.query], body.documents, body.params(), body.max_tokens_per_doc
        )
        documents = body.documents if body.return_documents else None
        sequences = body.sequences(pooler, inputs, key_index)
        return Prepared(model, sequences, documents, body.top_n or None)

    def sequences(self, prepared: Prepared) -> list[Sequence]:
        return [*prepared.sequences]

    def answer(self, prepared: Prepared, usage: Usage) -> Json:
        vectors = [each.vector for each in prepared.sequences]
        scores = self.llm.pooler.scores(vectors, queries=1)
        ranked = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)

        def entry(index: int) -> Json:
            result: Json = {"index": index, "relevance_score": scores[index]}
            if prepared.documents is not None:
                result["document"] = {"text": prepared.documents[index]}
            return result

        return {
            "id": f"rerank-{current_request().id}",
            "model": prepared.model,
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), usage.prompt_tokens),
            "results": map(entry, ranked[: prepared.top_n]),
        }


class CohereRerank(Rerank):
    path = "/v2/rerank"


class JinaRerank(Rerank):
    path = "/rerank"
