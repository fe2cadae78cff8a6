"""The operators for mixtures of experts, against transformers."""

import pytest
import torch

from braze import BrazeError, runtime, settings
from braze.ops import ClampedSwiglu, Experts, moe, pack_experts, route

HIDDEN, INNER, COUNT = 75, 37, 12


@pytest.fixture(scope="module")
def deepseek():
    """It has all the options: groups, a bias, sigmoid scores, a scale and shared experts."""
    from transformers.models.deepseek_v3 import DeepseekV3Config, modeling_deepseek_v3

    config = DeepseekV3Config(
        hidden_size=HIDDEN,
        moe_intermediate_size=INNER,
        n_routed_experts=COUNT,
        n_shared_experts=2,
        num_experts_per_tok=3,
        n_group=4,
        topk_group=2,
        experts_implementation="eager",
    )
    block = modeling_deepseek_v3.DeepseekV3MoE(config).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for weight in block.state_dict().values():
        weight.normal_(0, weight.shape[-1] ** -0.5, generator=generator)
    return block


def packed(block, format="none"):
    shared = block.shared_experts
    pair = torch.cat((shared.gate_proj.weight, shared.up_proj.weight)), shared.down_proj.weight
    return pack_experts(block.experts.gate_up_proj, block.experts.down_proj, format, shared=pair)


def routed(block, x):
    options = {"groups": 4, "top_groups": 2, "bias": block.gate.e_score_correction_bias}
    return route(x @ block.gate.weight.T, 3, scoring="sigmoid", scale=2.5, **options)


def tokens(count):
    return torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(count))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("format", "limit"), [("none", 1e-5), ("int8", 0.04), ("int4", 0.25)])
def test_grouped_routing_and_shared_experts_match_deepseek_v3(deepseek, backend, format, limit):
    x = tokens(50)
    with settings.override(backend=backend):
        actual = moe(x, packed(deepseek, format), *routed(deepseek, x))
    expected = deepseek(x[None])[0]
    assert (actual - expected).norm() < limit * expected.norm()


@pytest.mark.parametrize("format", ["none", "int8"])
def test_a_token_depends_on_neither_batch_nor_threads_nor_path(deepseek, format):
    x, experts = tokens(700), packed(deepseek, format)
    weights, ids = routed(deepseek, x)
    expected = moe(x, experts, weights, ids)
    for options in ({"compute_units": 1}, {"moe_static_max_tokens": 700}):
        with settings.override(**options):
            assert moe(x, experts, weights, ids).equal(expected)
    for rows in (slice(5, 6), slice(100, 131)):
        assert moe(x[rows], experts, weights[rows], ids[rows]).equal(expected[rows])


def test_the_grouped_path_needs_less_memory_than_the_static(deepseek):
    x, experts = tokens(900), packed(deepseek)
    choice = routed(deepseek, x)

    def workspace(limit):
        with settings.override(moe_static_max_tokens=limit), runtime.record() as graph:
            moe(x, experts, *choice)
        [segment] = graph._segments
        return segment.launches[0].workspace_bytes

    assert workspace(899) < workspace(900) * 0.6


def test_a_replay_follows_new_routing_and_survives_bad_ids(deepseek):
    x, experts = tokens(9), packed(deepseek)
    weights, ids = routed(deepseek, x)
    with runtime.record() as graph:
        out = moe(x, experts, weights, ids)
    ids.copy_((ids + 5) % COUNT)
    graph.replay()
    assert out.equal(moe(x, experts, weights, ids))
    ids[3, 1] = 10**9
    with pytest.raises(BrazeError, match="out of range"):
        graph.replay()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_ranks_that_hold_some_experts_each_add_up_to_the_whole(deepseek, backend):
    x, up, down = tokens(9), deepseek.experts.gate_up_proj, deepseek.experts.down_proj
    weights, ids = routed(deepseek, x)
    with settings.override(backend=backend):
        held = {k: pack_experts(up[k : k + 4], down[k : k + 4], "none") for k in (0, 4, 8)}
        with runtime.record() as graph:
            parts = [moe(x, each, weights, ids, first_expert=k) for k, each in held.items()]
    ids.copy_((ids + 5) % COUNT)
    graph.replay()
    torch.testing.assert_close(sum(parts), deepseek.experts(x, ids, weights))

    ids[:4], weights[:4] = -1, torch.nan
    graph.replay()
    assert not any(part[:4].any() for part in parts)
    assert moe(x[:4], packed(deepseek), weights[:4], ids[:4], residual=x[:4]).allclose(
        x[:4] + deepseek.shared_experts(x[:4]), atol=1e-5
    )


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf, -torch.inf])
def test_logits_that_tie_or_are_not_finite_still_name_distinct_experts(value):
    assert route(torch.full((1, 37), value), 3)[1].tolist() == [[0, 1, 2]]


def test_gradients_reach_the_input_and_the_router(deepseek):
    x = tokens(5).requires_grad_()
    [actual] = torch.autograd.grad(moe(x, packed(deepseek), *routed(deepseek, x)).sum(), x)
    [expected] = torch.autograd.grad(deepseek(x[None]).sum(), x)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, e: route(x, 76), "only 75 experts"),
        (lambda x, e: route(x, 16, groups=5), "only 15 experts"),
        (lambda x, e: route(x, 1, groups=2), "equal groups"),
        (lambda x, e: route(x, 0), "top_k"),
        (lambda x, e: moe(x, e, x[:, :1], torch.full((2, 1), COUNT)), "ids holds 12"),
        (lambda x, e: moe(x, e, x[:, :1], torch.full((2, 1), -2)), "ids holds -2"),
        (lambda x, e: moe(x, e, *route(x, 1), first_expert=-1), "first_expert"),
        (lambda x, e: moe(x[:, :9], e, *route(x[:, :9], 1)), "x has shape"),
        (lambda x, e: moe(x, e, x, torch.zeros(2, 1, dtype=torch.int64)), "weights has shape"),
        (lambda x, e: moe(x, e.down, x, x), "pack_experts"),
        (lambda x, e: route(x, 1, expert_scales=x[0, :9]), "expert_scales has shape"),
        (lambda x, e: moe(x, e, *route(x[:, :9], 1), down_bias=x), "down_bias has shape"),
        (lambda x, e: moe(x, e, *route(x[:, :9], 1), down_bias=tokens(COUNT)), "with shared="),
        (lambda x, e: moe(x, e, *route(x[:, :9], 1), activation=ClampedSwiglu(1, -1)), "limit"),
        (lambda x, e: Experts(e.gate_up, e.down, 99, 0), "not 99 experts"),
        (lambda x, e: pack_experts(x[None], x[None], "none"), "gate_up has shape"),
    ],
)
def test_a_bad_call(deepseek, call, message):
    with pytest.raises(BrazeError, match=message):
        call(tokens(2), packed(deepseek))
