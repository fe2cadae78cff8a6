"""The CPU kernels against the reference: the shipped cases, and random ones of the same kinds."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from braze import ops
from braze.backends.cpu.backend import CpuBackend
from braze.conformance import CASES, Case, run_case, trials

layouts = st.sampled_from(["dense", "padded", "strided"])
seeds = st.integers(0, 2**16)


def holds(make, layout, seed, **parameters):
    outcome = run_case(Case(make, parameters, layout, seed), "cpu")
    assert outcome.passed, outcome


@pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")  # No case may fall back.
@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(case):
    outcome = run_case(case, "cpu")
    assert outcome.passed, outcome


def test_every_operator_has_cases():
    operators = {name for name in ops.__all__ if name.islower()} - {"rms_norm", "layer_norm"}
    operators.remove("pack_experts")  # Every case of `moe` goes through it.
    operators -= {name for name in operators if name.startswith("matrix_from")}  # No backend's.
    operators -= {"register_format", "restore_weight", "weight_format"}
    assert operators | {"norm"} <= {case.operator for case in CASES}


@pytest.mark.parametrize("spoil", [lambda x: x + 1e-3, lambda x: x * torch.nan])
def test_one_wrong_element_fails_a_case(monkeypatch, spoil):
    run = CpuBackend.run

    def wrong(self, call, outs):
        run(self, call, outs)
        outs[0][-1, -1] = spoil(outs[0][-1, -1])

    monkeypatch.setattr(CpuBackend, "run", wrong)
    assert not run_case(Case(trials.linear, {"rows": 5, "depth": 131, "columns": 70}), "cpu").passed


@settings(max_examples=80)
@given(
    rows=st.integers(0, 40) | st.integers(510, 530),
    columns=st.integers(0, 150),
    weights=st.sampled_from(["tensor", "transposed", "none", "int8", "int4"]),
    layout=layouts,
    seed=seeds,
)
def test_linear(rows, columns, weights, layout, seed):
    holds(trials.linear, layout, seed, rows=rows, depth=131, columns=columns, weights=weights)


@settings(max_examples=25)
@given(st.integers(0, 9), st.integers(1, 140), st.booleans(), st.booleans(), layouts, seeds)
def test_norm(rows, width, centred, residual, layout, seed):
    holds(trials.norm, layout, seed, rows=rows, width=width, centred=centred, residual=residual)


@settings(max_examples=25)
@given(st.integers(0, 9), st.integers(0, 20), st.integers(0, 9), st.booleans(), layouts, seeds)
def test_rotary(tokens, pairs, rest, interleaved, layout, seed):
    shape = {"tokens": tokens, "heads": 2, "size": 2 * pairs + rest, "pairs": pairs}
    holds(trials.rotary, layout, seed, interleaved=interleaved, **shape)


@settings(max_examples=15)
@given(st.integers(0, 70), st.integers(1, 40), st.sampled_from([None, "int8"]), layouts, seeds)
def test_embedding(count, rows, format, layout, seed):
    holds(trials.embedding, layout, seed, count=count, rows=rows, width=131, format=format)


@settings(max_examples=15)
@given(st.integers(0, 70), st.integers(1, 3), st.integers(1, 20), layouts, seeds)
def test_write_kv(tokens, heads, size, layout, seed):
    holds(trials.write_kv, layout, seed, tokens=tokens, heads=heads, size=size, value_size=13)


@settings(max_examples=80)
@given(
    make=st.sampled_from([trials.paged_attention, trials.varlen_attention]),
    lengths=st.lists(st.tuples(st.integers(0, 80), st.integers(0, 600)), max_size=4),
    key_heads=st.integers(1, 3),
    heads=st.sampled_from([(True, 3, 64, 64), (False, 1, 19, 37)]),
    window=st.none() | st.integers(1, 400),
    layout=layouts,
    seed=seeds,
)
def test_attention(make, lengths, key_heads, heads, window, layout, seed):
    options = dict(zip(("causal", "group", "size", "value_size"), heads, strict=True))
    holds(make, layout, seed, lengths=lengths, key_heads=key_heads, window=window, **options)


@settings(max_examples=60)
@given(
    vocabulary=st.integers(1, 300),
    temperature=st.sampled_from([0.0, 0.3, 1.0, 5.0]),
    top_k=st.integers(0, 50),
    top_p=st.sampled_from([1.0, 0.95, 0.5, 0.01]),
    min_p=st.sampled_from([0.0, 0.02, 1.0]),
    seed=seeds,
)
def test_sample(vocabulary, temperature, top_k, top_p, min_p, seed):
    filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    holds(trials.sample, "padded", seed, rows=5, vocabulary=vocabulary, **filters)
