"""Attention on integer codes, against PyTorch's on the numbers that were rounded."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

from braze import BrazeError, ops, settings
from braze.backends.base.kv_codes import scale_room
from braze.backends.cpu import target as targets
from braze.backends.cpu.target import TARGETS
from braze.conformance import integer_cache, run_case
from braze.ops import plugins

TOKENS, SIZE, PAGE = 608, 16, 32
KEY_DTYPES = [torch.int8, torch.int16]
OTHER_DEFAULTS = [("avx2", torch.int16), ("neon", torch.int8)]


@pytest.fixture
def qkv():
    torch.manual_seed(0)
    return torch.randn(TOKENS, 6, SIZE), *torch.randn(2, TOKENS, 2, SIZE)


def written(key, value, dtype, fill=-1):
    """All bits set make scales of NaN."""
    pages, heads = TOKENS // PAGE, key.shape[1]
    keys = torch.full((pages, heads, SIZE + scale_room(dtype), PAGE), fill, dtype=dtype)
    values = torch.full((pages, heads, PAGE, SIZE + 4), fill, dtype=torch.int8)
    ops.write_kv(key, value, keys, values, torch.arange(len(key)))
    return keys, values


def attend(query, caches, start=0, stop=TOKENS, **options):
    table = torch.arange(TOKENS // PAGE, dtype=torch.int32)[None]
    lengths = (torch.tensor(each, dtype=torch.int32) for each in ([0, stop - start], [stop]))
    return ops.paged_attention(query[start:stop], *caches, table, *lengths, **options)


def exact(*qkv):
    by_head = (each.double().transpose(0, 1)[None] for each in qkv)
    return F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)[0].transpose(
        0, 1
    )


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(("dtype", "limit"), [(torch.int8, 0.015), (torch.int16, 0.011)])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_error_is_that_of_rounding(qkv, dtype, limit, backend):
    with settings.override(backend=backend):
        assert error(attend(qkv[0], written(*qkv[1:], dtype)), exact(*qkv)) < limit


def test_int16_keys_bear_a_huge_bias_better_than_float16(qkv):
    """As in Qwen2's first layer. A shift of all scores changes no result, unless it is rounded."""
    query, key, value = qkv
    key[..., 3] += 300
    query[..., 3] *= 4
    expected = exact(query, key, value)
    of_halves = error(exact(query, key.half(), value), expected)
    assert error(attend(query, written(key, value, torch.int16)), expected) < of_halves
    assert error(attend(query, written(key, value, torch.int8)), expected) > 2 * of_halves


def test_small_weights_beside_a_large_one_add_up():
    """Each is under half a step of a byte, and together they are a tenth of the result."""
    query, key, value = torch.zeros(TOKENS, 6, SIZE), *torch.zeros(2, TOKENS, 2, SIZE)
    query[..., 0], key[0, :, 0], value[0, :, 0], value[1:, :, 1] = 4, 6.5, 1, 1
    actual = attend(query, written(key, value, torch.int16), 63, 64)
    assert actual[0, 0, 1] == pytest.approx(float(exact(query, key, value)[63, 0, 1]), rel=0.25)


@pytest.mark.parametrize("dtype", KEY_DTYPES)
def test_a_row_has_the_same_bits_in_any_step(qkv, dtype):
    query, key, value = qkv
    whole = attend(query, written(key, value, dtype), window=500)
    steps = (0, 1), (255, 256), (256, 258), (560, 576), (607, 608), (100, 411)
    for (start, stop), fill in zip(steps, (-1, 127, -128, 0, -1, 127), strict=True):
        caches = written(key[:stop], value[:stop], dtype, fill)  # Later entries are stale.
        for options in (
            {"paged_attention": "single-pass"},
            {"paged_attention": "split"},
            {"compute_units": 1},
        ):
            with settings.override(**options):
                assert attend(query, caches, start, stop, window=500).equal(whole[start:stop])


@pytest.mark.parametrize("number", [torch.nan, -torch.inf])
@pytest.mark.parametrize("side", [1, 2])
def test_what_is_not_finite_spoils_only_the_rows_that_see_it(qkv, side, number):
    qkv[side][301, 0, 5] = number
    spoilt = attend(qkv[0], written(*qkv[1:], torch.int8), window=100).isnan()
    expected = torch.zeros_like(spoilt)
    expected[301:401, :3] = True
    assert spoilt.equal(expected)


@pytest.mark.parametrize("factor", [0.0, 1e-12, 1e12])
def test_keys_and_values_of_any_size(qkv, factor):
    query, key, value = qkv
    scaled = query / (factor or 1), key * factor, value * factor
    difference = attend(scaled[0], written(*scaled[1:], torch.int16)) - exact(*scaled)
    assert difference.norm() <= 0.011 * exact(*scaled).norm()


def test_packed_sequences_in_low_precision_do_not_depend_on_each_other(qkv):
    def packed(first, *bounds):
        starts = torch.tensor([0, *bounds], dtype=torch.int32)
        rows = (each[first : first + bounds[-1]] for each in qkv)
        return ops.varlen_attention(*rows, starts, starts, causal=True, low_precision=True)

    together = packed(0, 15, 17, 17, 333, TOKENS)
    assert together[17:333].equal(packed(17, 316))
    assert error(together[333:], exact(*(each[333:] for each in qkv))) < 0.011


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(*each, marks=() if each in OTHER_DEFAULTS else pytest.mark.slow)
        for each in product(TARGETS, KEY_DTYPES)
    ],
)
def test_the_largest_codes_do_not_overflow_on_any_target(monkeypatch, qkv, name, dtype):
    """One channel rotates into codes that are all at their limit."""
    target = TARGETS[name] if TARGETS[name].runs_here() else TARGETS[name].emulated()
    monkeypatch.setattr(targets, "_named", lambda _: target)
    for each in qkv:
        pairs = each.unflatten(0, (-1, 4))[:, :2]
        pairs.copy_(pairs[..., :1].sign() * torch.eye(SIZE)[0] * 3)
    caches = written(*qkv[1:], dtype)
    whole = attend(qkv[0], caches)
    assert error(whole, exact(*qkv)) < 0.025
    assert attend(qkv[0], caches, TOKENS - 1).equal(whole[-1:])


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS.values(), ids=lambda target: target.name)
def test_every_case_on_every_target(monkeypatch, target):
    runnable = target if target.runs_here() else target.emulated()
    monkeypatch.setattr(targets, "_named", lambda _: runnable)
    assert [str(case) for case in integer_cache.cases() if not run_case(case, "cpu").passed] == []


@pytest.mark.parametrize("features", [(), ("integer_cache",)])
def test_a_plugin_gets_an_integer_cache_only_if_it_knows_the_format(qkv, features):
    call = plugins.calls.WriteKv(*qkv[1:], *written(*qkv[1:], torch.int8), torch.arange(TOKENS))
    plugin = plugins.Plugin("any", "cpu", {type(call): print}, features=features)
    assert plugins.Overlay("any", plugin).takes(call) == bool(features)


def shifted(cache):
    return cache.new_empty(cache.numel() + 1)[1:].view(cache.shape)


@pytest.mark.parametrize(
    ("message", "spoil"),
    [
        ("value_cache has dtype", lambda keys, values: (keys, values.half())),
        ("value_cache has dtype", lambda keys, values: (keys.half(), values)),
        ("key_cache has dtype", lambda keys, values: (keys, None)),
        ("plus 4 for the scale", lambda keys, values: (keys[:, :, :SIZE], values)),
        ("multiple of 4 bytes", lambda keys, values: (keys, shifted(values))),
    ],
)
def test_a_cache_of_the_wrong_form_is_refused(qkv, message, spoil):
    with pytest.raises(BrazeError, match=message):
        attend(qkv[0], spoil(*written(*qkv[1:], torch.int8)))
