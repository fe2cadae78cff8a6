"""The operators that carry a state, against PyTorch's convolution and transformers' scans."""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from braze import BrazeError, ops, runtime, settings
from braze.backends.cpu import team

# Those of the conformance cases, so that the kernels are shared.
TOKENS, GROUPS, HEADS, KEY, VALUE, CHANNELS, TAPS = 75, 2, 4, 19, 83, 275, 4


def normal(*shape):
    return torch.randn(shape)


class Conv:
    state_shape = TAPS - 1, CHANNELS

    def __init__(self):
        self.rows = [normal(TOKENS, CHANNELS)]
        self.weights = [normal(TAPS, CHANNELS).T, normal(CHANNELS)]

    def __call__(self, *arguments, **options):
        return ops.causal_conv1d(*arguments, activation="silu", **options)

    def oracle(self, state):
        x, (weight, bias) = torch.cat((state, *self.rows)), self.weights
        return F.silu(F.conv1d(x.T, weight[:, None], bias, groups=CHANNELS)).T, x[1 - TAPS :]


class Delta:
    state_shape = HEADS, KEY, VALUE

    def __init__(self):
        self.rows = [normal(TOKENS, GROUPS, KEY), normal(TOKENS, GROUPS, KEY)]
        self.rows += [normal(TOKENS, HEADS, VALUE), normal(TOKENS, HEADS), normal(TOKENS, HEADS)]
        self.weights = [normal(HEADS), -torch.logspace(-2.5, 0.5, HEADS)]

    def __call__(self, *arguments, **options):
        return ops.gated_delta_rule(*arguments, **options)

    def oracle(self, state):
        from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

        (*qkv, beta, dt), (dt_bias, rate) = (x[None] for x in self.rows), self.weights
        result, last = torch_chunk_gated_delta_rule(
            *qkv,
            g=rate * F.softplus(dt + dt_bias),
            beta=beta.sigmoid(),
            initial_state=state[None],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        return result[0], last[0]


class Mamba:
    state_shape = HEADS, KEY, VALUE

    def __init__(self):
        self.rows = [normal(TOKENS, HEADS, VALUE), *normal(2, TOKENS, GROUPS, KEY) / KEY**0.5]
        self.rows.append(normal(TOKENS, HEADS))
        self.weights = [normal(HEADS), -torch.logspace(-2.5, 0.5, HEADS), normal(HEADS)]

    def __call__(self, *arguments, **options):
        return ops.mamba2_scan(*arguments, dt_min=0.2, dt_max=1.5, **options)

    def oracle(self, state):
        from transformers.models.granitemoehybrid import modeling_granitemoehybrid as granite

        (x, b, c, dt), (dt_bias, rate, skip) = (x[None] for x in self.rows), self.weights
        result, last = granite.mamba2_chunk_scan(
            *(x, dt, rate, b, c),
            chunk_size=32,
            D=skip,
            dt_bias=dt_bias,
            initial_states=state.mT[None],
            dt_softplus=True,
            dt_limit=(0.2, 1.5),
            return_final_states=True,
        )
        return result[0], last[0].mT


@pytest.fixture(params=[Conv, Delta, Mamba])
def operator(request):
    torch.manual_seed(0)
    return request.param()


def indices(lengths, sources, targets):
    lists = [0, *accumulate(lengths)], sources, targets
    return [torch.tensor(each, dtype=torch.int32) for each in lists]


def run(operator, states, lengths, sources, targets, rows=slice(None), **options):
    inputs = *(x[rows] for x in operator.rows), *operator.weights
    return operator(*inputs, states, *indices(lengths, sources, targets), **options)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("source", [-1, 0, 1])
def test_results_and_states_match_the_oracle(operator, backend, source):
    states = normal(3, *operator.state_shape)
    expected = states.clone()
    result, expected[1] = operator.oracle(states[source] * (source >= 0))
    with settings.override(backend=backend):
        assert_close(run(operator, states, [TOKENS], [source], [1]), result, atol=2e-5, rtol=1e-4)
    assert_close(states, expected, atol=2e-5, rtol=1e-4)


def test_gradients_match_the_oracle(operator):
    inputs = [x.requires_grad_() for x in (*operator.rows, *operator.weights)]
    states = normal(1, *operator.state_shape)
    expected = operator.oracle(states[0].clone())[0]
    results, seed = (run(operator, states, [TOKENS], [0], [0]), expected), normal(*expected.shape)
    assert_close(*(torch.autograd.grad(x, inputs, seed) for x in results), atol=1e-3, rtol=1e-3)
    assert not states.requires_grad
    with pytest.raises(BrazeError, match="cannot be traced"):
        make_fx(lambda: run(operator, states, [TOKENS], [0], [0]))()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_row_does_not_depend_on_the_cut_the_batch_or_the_threads(operator, threads, monkeypatch):
    states = normal(4, *operator.state_shape)
    whole = run(operator, states, [TOKENS], [-1], [3])
    monkeypatch.setattr(team, "team_size", lambda _: threads)
    start, source = 0, -1
    for count in (1, 1, 2, 30, 1, 37, 3):
        rows, target = [*range(5), *range(start, start + count), 9], start % 2 * 2
        lengths = [5, count, 0, 1]
        more = torch.cat((states, normal(2, *operator.state_shape)))
        result = run(operator, more, lengths, [3, source, -1, 3], [1, target, 4, 5], rows)
        assert result[5:-1].equal(whole[start : start + count])
        states, start, source = more[:4], start + count, target
    assert states[source].equal(states[3])


def test_a_replay_follows_new_indices_and_refuses_wild_ones(operator):
    states, places = normal(3, *operator.state_shape), indices([70, 5], [0, -1], [1, 2])
    with runtime.record() as graph:
        result = operator(*operator.rows, *operator.weights, states, *places)
    changed = [9, 66], [2, 1], [0, 1]
    for place, new in zip(places, indices(*changed), strict=True):
        place.copy_(new)
    expected = states.clone()
    graph.replay()
    assert result.equal(run(operator, expected, *changed))
    assert states.equal(expected)
    for place in places:
        for wild in (-(2**31), 2**31 - 1):
            kept, place[1] = int(place[1]), wild
            with pytest.raises(BrazeError, match=r"ind(ex|ices)"):
                graph.replay()
            place[1] = kept


@torch.no_grad()
def test_a_compiled_call_writes_its_states_and_its_buffer(operator):
    torch.compiler.reset()
    inputs, places = (*operator.rows, *operator.weights), indices([TOKENS], [0], [1])
    states = normal(2, *operator.state_shape)
    expected_states = states.clone()
    expected = operator(*inputs, expected_states, *places)
    out = torch.zeros_like(expected)
    torch.compile(operator.__call__, fullgraph=True, backend="aot_eager")(
        *inputs, states, *places, out=out
    )
    assert out.equal(expected)
    assert states.equal(expected_states)


@pytest.mark.parametrize(
    ("places", "message"),
    [
        (([70, 4], [0, 1], [0, 1]), "cu_seqlens must run from 0 to the 75 rows"),
        (([70, 5], [0, 3], [0, 1]), "sources holds 3, outside -1 to 2"),
        (([70, 5], [0, 1], [0, -1]), "targets holds -1, outside 0 to 2"),
        (([70, 5], [0, 1], [2, 2]), "the same page for two sequences"),
        (([70, 5], [0, 0], [0, 1]), "page 0 is the source of sequence 1, and the target of"),
        (([70, 5], [0], [0]), r"cu_seqlens has shape \[3\]"),
        (([70, 3, 1, 1], [-1] * 4, [0, 1, 2, 2]), "4 sequences need a page each"),
    ],
)
def test_bad_indices_are_refused_before_any_write(operator, places, message):
    states = torch.zeros(3, *operator.state_shape)
    with pytest.raises(BrazeError, match=message):
        run(operator, states, *places)
    assert not states.any()


@pytest.mark.parametrize("taps", [0, 65])
def test_a_convolution_that_is_not_short_is_refused(taps):
    inputs = normal(1, 5), normal(5, taps), None, normal(1, 64, 5)
    with pytest.raises(BrazeError, match=f"weight has {taps} taps; it must have 1 to 64"):
        ops.causal_conv1d(*inputs, *indices([1], [-1], [0]))


def test_bad_tensors_are_refused(operator):
    states, places = normal(2, *operator.state_shape), indices([TOKENS], [0], [1])
    inputs = [*operator.rows, *operator.weights, states]
    for number, tensor in enumerate(inputs):
        spoilt = tensor[:, 1:] if tensor.ndim > 1 else tensor[1:]
        with pytest.raises(BrazeError, match=r"has shape|not a multiple"):
            operator(*inputs[:number], spoilt, *inputs[number + 1 :], *places)
    for spoilt, message in (
        (states.half(), "states has dtype"),
        (states.mT.contiguous().mT, "each page must be contiguous"),
        (states[:1].expand_as(states), "apart from the others"),
    ):
        with pytest.raises(BrazeError, match=message):
            operator(*inputs[:-1], spoilt, *places)
