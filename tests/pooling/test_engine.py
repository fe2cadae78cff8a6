"""Batching, fairness and faults."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from braze import PoolingParams, settings
from braze.errors import NumericalError, StateError
from braze.llm.pooling import offline
from braze.llm.pooling.encoder import STEP_TOKENS, Encoder
from tests.llm.checkpoints import prompt_of
from tests.pooling.models import TEXTS, embed, load, score, text_of, write_old_layout

LONG = {"prompt_token_ids": [9] * (STEP_TOKENS + 1)}


def queue(llm, prompts):
    sequences = [llm.pooler.new_sequence(x) for x in llm.pooler.to_embed(prompts, PoolingParams())]
    llm.engine.add(sequences)
    return sequences


def finished(sequences):
    return sum(each.finish_reason == "stop" for each in sequences)


@pytest.mark.parametrize("model", ["bert", "decoder"])
def test_a_result_is_the_same_in_any_batch(request, monkeypatch, model):
    llm = request.getfixturevalue(model)
    texts = [*TEXTS, text_of(250), LONG, TEXTS[5] + " and"]
    alone = np.concatenate([embed(llm, [each]) for each in texts])
    assert np.array_equal(embed(llm, texts[::-1])[::-1], alone)
    assert np.array_equal(embed(llm, [texts[1]]), alone[1:2])  # This one is a replay.
    monkeypatch.setattr(offline, "_WINDOW", 5)
    assert np.array_equal(embed(llm, texts * 2), np.concatenate([alone] * 2))


def test_a_score_is_the_same_in_any_batch_and_on_any_threads(reranker_folder, reranker):
    with settings.override(compute_units=1), load(reranker_folder) as single:
        alone = np.concatenate([score(single, TEXTS[2], each) for each in TEXTS])
    assert np.array_equal(score(reranker, TEXTS[2], TEXTS), alone)


def test_a_decoders_mean_is_the_same_however_its_text_is_cut(tmp_path, decoder_folder):
    folder = shutil.copytree(decoder_folder, tmp_path / "copy")
    with load(write_old_layout(folder, ["mean_tokens"], max_seq_length=1200)) as llm:
        first = embed(llm, [prompt_of(700)])
        assert np.array_equal(embed(llm, [prompt_of(77, 1), prompt_of(700)])[1:], first)


@pytest.mark.parametrize("model", ["bert", "decoder"])
def test_requests_take_turns(request, model):
    llm = request.getfixturevalue(model)
    bulk, late = (queue(llm, [prompt_of(512, n + x) for n in range(12)]) for x in (0, 100))
    while finished(bulk) < 6:
        llm.engine.step()
    assert finished(late) >= 5
    llm.engine.cancel(bulk + late)
    llm.engine.step()
    assert llm.engine.queued == 0


def test_a_long_text_does_not_hold_up_a_short_one(bert):
    long = queue(bert, [LONG])
    bert.engine.step()
    assert not finished(long)
    short = queue(bert, ["work"])
    bert.engine.step()
    assert finished(short) == finished(long) == 1


def test_an_interrupt_spoils_no_other_request(bert, monkeypatch):
    expected, [other] = embed(bert, [LONG]), queue(bert, [LONG])
    bert.engine.step()
    run_layer = Encoder.run_layer

    def interrupted(model, index, batch):
        run_layer(model, index, batch)
        if len(batch.hidden) > STEP_TOKENS:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Encoder, "run_layer", interrupted)
        with pytest.raises(KeyboardInterrupt):
            bert.embed(TEXTS)
    while not other.finish_reason:
        bert.engine.step()
    assert np.array_equal(other.vector, expected[0])
    assert bert.engine.queued == 0


def test_a_text_that_is_not_finite_fails_alone(tmp_path, bert_folder, bert):
    folder = shutil.copytree(bert_folder, tmp_path / "copy")
    tensors = load_file(folder / "model.safetensors")
    tensors["embeddings.position_embeddings.weight"][10] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    with load(folder) as llm, pytest.raises(NumericalError, match="input 1: ") as caught:
        llm.embed(["work", text_of(20), "copy"])
    assert caught.value.results[::2] == bert.embed(["work", "copy"])
    with pytest.raises(StateError, match="closed"):
        llm.embed("work")
