"""Sinks and latents, against the plain attention that each can be rewritten as."""

import pytest
import torch

from braze import BrazeError, ops, settings

HEADS, SIZE, VALUE_SIZE, TOKENS = 4, 24, 19, 600


@pytest.fixture(scope="module")
def latents():
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(TOKENS, HEADS, SIZE, generator=generator)
    keys = torch.randn(TOKENS, 1, SIZE, generator=generator).half()
    cache = torch.full((38, 1, SIZE, 16), torch.nan).half()
    ops.write_kv(keys.float(), None, cache, None, torch.arange(TOKENS))
    return query, keys.float(), cache


def attend(latents, start=0, stop=TOKENS, values=None, **options):
    query, _, cache = latents
    lengths = torch.tensor([0, stop - start]), torch.tensor([stop])
    options = {"value_size": VALUE_SIZE} | options
    return ops.paged_attention(
        query[start:stop], cache, values, torch.arange(38)[None], *lengths, **options
    )


SINKS = torch.tensor([4.0, -torch.inf, 200.0, -1.0])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_sink_is_a_score_with_no_value_and_a_latent_is_its_own_value(latents, backend):
    query, keys, _ = latents
    scores = torch.einsum("qhd,kd->hqk", query.double(), keys[:, 0].double()) / SIZE**0.5
    weights = scores.exp().tril()
    weights /= weights.sum(-1, keepdim=True) + SINKS.double().exp()[:, None, None]
    expected = (weights @ keys[:, 0, :VALUE_SIZE].double()).transpose(0, 1).float()
    with settings.override(backend=backend):
        torch.testing.assert_close(attend(latents, sinks=SINKS), expected)


def test_a_query_depends_on_neither_chunks_nor_threads_nor_splits(latents):
    whole = attend(latents, sinks=SINKS)
    for options in ({}, {"compute_units": 1}, {"paged_attention": "split"}):
        with settings.override(**options):
            for start, stop in ((0, 1), (255, 257), (599, 600), (100, 411)):
                assert attend(latents, start, stop, sinks=SINKS).equal(whole[start:stop])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value_size": None}, "either a value_cache"),
        ({"values": torch.zeros(38, 1, 16, VALUE_SIZE)}, "either a value_cache"),
        ({"value_size": SIZE + 1}, "keys have only 24"),
        ({"value_size": 0}, "value_size is 0"),
        ({"sinks": SINKS[:3]}, "sinks has shape"),
    ],
)
def test_a_bad_call(latents, options, message):
    with pytest.raises(BrazeError, match=message):
        attend(latents, **options)


def test_values_need_a_cache(latents):
    _, keys, cache = latents
    with pytest.raises(BrazeError, match="both be None"):
        ops.write_kv(keys, keys, cache, None, torch.arange(TOKENS))


@torch.no_grad()
def test_latents_and_a_clamped_swiglu_can_be_traced(latents):
    query, keys, _ = latents
    with settings.override(backend="reference"):
        experts = ops.pack_experts(torch.randn(2, 8, SIZE), torch.randn(2, SIZE, 4), "none")
    slots, ids, clamped = torch.arange(5), torch.ones(5, 1).long(), ops.ClampedSwiglu(2.0, 0.5)
    indices = torch.tensor([[0]]), torch.tensor([0, 5]), torch.tensor([5])

    def block(cache):
        ops.write_kv(keys[:5], None, cache, None, slots)
        attended = ops.paged_attention(query[:5], cache, None, *indices, value_size=SIZE)
        return ops.moe(attended[:, 0], experts, ids.float(), ids, activation=clamped)

    with settings.override(backend="reference"):
        compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
        assert compiled(torch.zeros(1, 1, SIZE, 16)).equal(block(torch.zeros(1, 1, SIZE, 16)))
