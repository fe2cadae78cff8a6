"""/v1/embeddings and /v1/rerank."""

import json
import threading
from contextlib import closing

import numpy as np
import pytest

from braze import PoolingParams
from braze.llm.pooling.engine import EncoderRunner
from braze.server import limits
from tests.llm.checkpoints import write_checkpoint
from tests.pooling.models import TEXTS, embed, score, text_of
from tests.server.serving import CHAT, HELLO, NAME, TEXT, assert_refused, serving, wait_for

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module")
def server(bert_folder):
    with serving(bert_folder) as server:
        yield server


def test_a_query_that_is_repeated_at_length_holds_up_no_small_request(server, monkeypatch):
    to_score, threads = server.llm.pooler.to_score, []

    def watched(*arguments):
        threads.append(threading.current_thread().name.split("_")[0])
        return to_score(*arguments)

    monkeypatch.setattr(server.llm.pooler, "to_score", watched)
    for count in (2, 100):
        assert (
            server.send(RERANK, {"query": "a" + " " * 1000, "documents": ["b"] * count})[0] == 200
        )
    assert threads == ["braze-small", "braze-large"]


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}])  # The default is base64.
def test_openais_client_gets_what_embed_gives(server, bert, encoding):
    def create(given, **fields):
        reply = server.client.embeddings.create(model=NAME, input=given, **encoding, **fields)
        assert [each.index for each in reply.data] == list(range(len(reply.data)))
        return np.float32([each.embedding for each in reply.data]), reply.usage

    before, ids = (
        server.metric("prompt_tokens_total"),
        [x.prompt_token_ids for x in bert.embed(TEXTS)],
    )
    vectors, usage = create(TEXTS, user="someone")
    assert np.array_equal(vectors, embed(bert, TEXTS))
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))
    assert server.metric("prompt_tokens_total") == before + usage.prompt_tokens
    assert np.array_equal(create(ids)[0], vectors)
    for one in (TEXTS[2], ids[2]):
        assert np.array_equal(create(one)[0], vectors[2:3])
    short = embed(bert, TEXTS, pooling_params=PoolingParams(dimensions=9))
    assert np.array_equal(create(TEXTS, dimensions=9)[0], short)
    cut, _ = create(text_of(2000), extra_body={"truncate_prompt_tokens": -1})
    assert np.array_equal(cut, embed(bert, text_of(2000)))


def test_rerank(reranker_folder, reranker):
    documents = TEXTS[:5]
    scores = score(reranker, "free work", documents).tolist()
    expected = [
        {"index": n, "relevance_score": scores[n], "document": {"text": documents[n]}}
        for n in np.argsort(scores)[::-1].tolist()
    ]
    with serving(reranker_folder, keys=["secret"]) as server:

        def rerank(path=RERANK, **fields):
            body = {"query": "free work", "documents": documents} | fields
            assert_refused(server.send(path, body), 401, "API key")
            return json.loads(server.send(path, body, KEY)[1])

        reply = rerank(model=NAME, truncate_prompt_tokens=-1)
        assert reply["results"] == expected
        results = reranker.score("free work", documents, truncate_prompt_tokens=-1)
        assert reply["usage"]["total_tokens"] == sum(len(x.prompt_token_ids) for x in results)
        wrapped = [{"text": each} for each in documents]
        reply = rerank("/rerank", documents=wrapped, top_n=2, truncate_prompt_tokens=-1)
        assert reply["results"] == expected[:2]
        options = {"max_tokens_per_doc": 2, "return_documents": False}
        reply = rerank("/v2/rerank", documents=["the copy of the work"], **options)
        [cut] = score(reranker, "free work", "the copy").tolist()
        assert reply["results"] == [{"index": 0, "relevance_score": cut}]
        assert_refused(server.send(EMBED, {"input": "a"}, KEY), 400, "reranker")


def test_an_embedding_model_reranks_by_similarity(server, bert):
    reply = json.loads(server.send(RERANK, {"query": "work", "documents": ["copy", "work"]})[1])
    scores = [each["relevance_score"] for each in reply["results"]]
    assert scores == score(bert, "work", ["work", "copy"]).tolist()


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (EMBED, {"input": []}, 400, "input"),
        (EMBED, {"input": ["a"] * (limits.MAX_BATCH_CHOICES + 1)}, 400, "at most 2048"),
        (EMBED, {"input": ["a", None]}, 400, "prompt 1 must be a string"),
        (EMBED, {"input": [1, "a"]}, 400, "list of integers"),
        (EMBED, {"input": ["a", text_of(2000)]}, 400, "prompt 1 is longer.*truncate_prompt_tokens"),
        (EMBED, {"input": "a", "dimensions": 0}, 400, "at least 1"),
        (EMBED, {"input": "a", "embed_dtype": "float16"}, 400, "embed_dtype"),
        (EMBED, {"input": "a", "model": "other"}, 404, "no model 'other'"),
        (RERANK, {"query": "a", "documents": [{"image": "b"}]}, 400, "documents.0"),
        (CHAT, {"messages": HELLO}, 400, EMBED),
        (TEXT, {"prompt": "a"}, 400, EMBED),
    ],
)
def test_refusals(server, path, body, status, message):
    assert_refused(server.send(path, body), status, message)


def test_a_request_has_a_limit_of_tokens(server, monkeypatch):
    monkeypatch.setattr(limits, "BATCH_BUDGET_TOKENS", 5000)
    assert_refused(server.send(EMBED, {"input": ["the work"] * 20}), 400, "5,000 prompt tokens")


def test_a_generating_model_refuses_to_embed(tmp_path):
    with serving(write_checkpoint(tmp_path)) as server:
        assert_refused(server.send(EMBED, {"input": "a"}), 400, "--runner pooling")


def test_work_ends_when_the_client_leaves(server, monkeypatch):
    run, steps, may_step = EncoderRunner.run, [], threading.Event()

    def held(runner, sequences):
        steps.append(sequences)
        assert may_step.wait(30)
        run(runner, sequences)

    monkeypatch.setattr(EncoderRunner, "run", held)
    with closing(server.connect()) as connection:
        connection.request("POST", EMBED, json.dumps({"input": [text_of(100)] * 50}))
        wait_for(lambda: steps)
        assert server.send("/health")[0] == 200
    wait_for(lambda: steps[0][-1].finish_reason == "abort")
    may_step.set()
    wait_for(lambda: server.sequences() == 0)
    assert len(steps) == 1
