"""Settings, refusals, GPU-sized tiles, and replays that find bad indices."""

import math
import subprocess

import pytest
import torch

import braze
from braze import ops, runtime, settings
from braze.backends.base.calls import Call
from braze.conformance import Case, fused, integer_cache, moe, quantized, run_case, sparse, trials
from braze.errors import BrazeWarning, StateError
from braze.ops import sparse as sparse_ops
from braze.ops.dispatch import backend_for
from braze.ops.selection import choose

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")]

F16, BF16 = torch.float16, torch.bfloat16
HEADS = {"key_heads": 1, "group": 3, "size": 24}
EXPERTS = {"experts": 3, "top_k": 2, "format": "none", "shared": 37}


def holds(device, make, **parameters):
    outcome = run_case(Case(make, parameters, "padded"), "triton", device)
    assert outcome.passed, outcome


def only(launches, name):
    return [launch for launch in launches if launch["name"] == name]


TILED = [
    Case(trials.linear, {"rows": 1, "depth": 600, "columns": 9, "weights": "int4", "gated": True}),
    Case(trials.linear, {"rows": 19, "depth": 300, "columns": 37, "weights": "int8"}),
    Case(trials.linear, {"rows": 600, "depth": 40, "columns": 70, "bias": True}),
    Case(trials.linear, {"rows": 2, "depth": 2100, "columns": 3, "weights": "int4", "norm": True}),
    *(
        Case(trials.linear, {"rows": 40, "depth": 70, "columns": 9, "bias": True} | dtypes)
        for dtypes in ({"dtype": F16, "weight_dtype": F16}, {"dtype": BF16, "weight_dtype": BF16})
    ),
    Case(trials.embedding, {"count": 2, "rows": 3, "width": 2100, "format": "int4"}),
    Case(quantized.linear, {"format": "Q6_K", "rows": (1, 40), "depth": 768, "columns": 9}),
    Case(quantized.linear, {"format": "gptq", "rows": (2,), "depth": 2100, "columns": 3}),
    Case(trials.paged_attention, {"lengths": ((50, 140), (1, 70)), "window": 75} | HEADS),
    Case(trials.varlen_attention, {"lengths": ((70, 70),), "causal": True, "dtype": F16} | HEADS),
    Case(trials.sample, {"rows": 2, "vocabulary": 9000, "top_k": 5000, "top_p": 0.99}),
    Case(moe.moe, {"tokens": 20} | EXPERTS),
    Case(sparse.sparse_conv, {"voxels": 9, "sites": 130, "depth": 40, "columns": 70, "taps": 2}),
    Case(sparse.group_norm, {"lengths": (70, 3), "width": 40, "groups": 2}),
    Case(sparse.group_norm, {"lengths": (3,), "width": 1100, "groups": 1}),
    Case(fused.fused, {"program": "softmax", "rows": 1, "width": 9000}),
]


@pytest.mark.parametrize("case", TILED, ids=str)
def test_tiles_of_a_gpu(case, device, gpu_tiles):
    outcome = run_case(case, "triton", device)
    assert outcome.passed, outcome


CODES = {"lengths": ((50, 140), (1, 70)), "key_heads": 2, "group": 3, "window": 75}


@pytest.mark.parametrize("splitting", ["single-pass", "split"])
def test_an_integer_cache_in_tiles_of_a_gpu(device, gpu_tiles, splitting):
    with settings.override(paged_attention=splitting):
        holds(device, integer_cache.integer_cache, size=96, value_size=48, **CODES)


@pytest.mark.parametrize(
    "case",
    [
        Case(trials.linear, {"rows": 40, "depth": 70, "columns": 9, "weights": "int8"}),
        Case(trials.linear, {"rows": 40, "depth": 70, "columns": 9, "weight_dtype": BF16}),
        Case(trials.paged_attention, {"lengths": ((9, 70),)} | HEADS),
    ],
    ids=str,
)
def test_a_card_before_sm_80_multiplies_in_float32(case, device, launches, monkeypatch):
    from braze.backends.triton.target import Target

    monkeypatch.setattr(Target, "has_matrix_units", False)
    outcome = run_case(case, "triton", device)
    assert outcome.passed, outcome
    assert {launch["PRECISION"] for launch in launches if "PRECISION" in launch} == {"fma"}


def test_more_sequences_than_one_search_step_covers(device):
    holds(device, trials.varlen_attention, lengths=((0, 1),) * 127 + ((2, 3),) * 4, **HEADS)


@pytest.mark.parametrize(("threshold", "tile_rows"), [(0, 16), (2, 16), (3, 1)])
def test_gemv_threshold(device, launches, threshold, tile_rows):
    with settings.override(gemv_threshold=threshold):
        holds(device, trials.linear, rows=3, depth=70, columns=20, weights="int8")
    assert [launch["ROWS"] for launch in only(launches, "linear")] == [tile_rows]


def test_a_plain_float_product_goes_to_the_vendors_blas(device, launches):
    holds(device, trials.linear, rows=3, depth=70, columns=20)
    assert not launches


@pytest.mark.parametrize(
    ("choice", "units", "splits"),
    [("single-pass", 64, 1), ("split", 1, 2), ("auto", 1, 1), ("auto", 64, 3)],
)
def test_paged_attention_setting(device, launches, monkeypatch, choice, units, splits):
    from braze.backends.triton import target
    from braze.runtime.probe import DeviceProperties

    monkeypatch.setattr(target, "properties", lambda device: DeviceProperties(compute_units=units))
    with settings.override(paged_attention=choice):
        holds(device, trials.paged_attention, lengths=((1, 800), (2, 5), (1, 0)), **HEADS)
    assert only(launches, "attend")[0]["grid"][2] == splits
    assert len(only(launches, "merge_splits")) == (splits > 1)


@pytest.mark.parametrize("limit", [4, 5])
def test_moe_static_max_tokens(device, launches, limit):
    with settings.override(moe_static_max_tokens=limit):
        holds(device, moe.moe, tokens=5, **EXPERTS)
    assert len(only(launches, "group_pairs")) == (limit == 5)
    assert {launch["ROWS"] == 16 for launch in only(launches, "expert_product")} == {limit == 5}


@pytest.mark.parametrize(("tokens", "limit"), [(1, 5), (5, 5), (5, 4)])
def test_a_replay_skips_the_choices_of_other_ranks(device, tokens, limit):
    ones = torch.ones(2, 32, 16, device=device)
    experts, x = ops.pack_experts(ones, ones[:, :16], "none"), ones[0, :tokens]
    ids, weights = torch.tensor([[4, 5]] * tokens, device=device), x[:, :2].clone()
    with settings.override(moe_static_max_tokens=limit), runtime.record() as graph:
        out = ops.moe(x, experts, weights, ids, residual=x, first_expert=4)
    assert out.min() > 1000
    ids[:, 0], ids[:, 1], weights[:] = -1, 6, math.nan
    graph.replay()
    assert out.equal(x)


@pytest.mark.parametrize(("warp_size", "warps"), [(32, 4), (64, 2)])
def test_warp_size(device, launches, gpu_tiles, warp_size, warps):
    with settings.override(warp_size=warp_size):
        holds(device, trials.norm, rows=2, width=70, centred=False)
    assert [launch["num_warps"] for launch in launches] == [warps]


def test_what_is_declined_is_named_and_still_right(device):
    with pytest.warns(BrazeWarning, match="heads of at most 256"):
        holds(device, trials.varlen_attention, lengths=((2, 2),), key_heads=1, group=1, size=257)
    with pytest.warns(BrazeWarning, match="rows of at most 32768"):
        holds(device, trials.norm, rows=1, width=32769, centred=False)
    if device.type == "cpu":
        with settings.override(backend="cpu"):
            weight = ops.pack_weight(torch.eye(3), "none")
        with pytest.warns(BrazeWarning, match="another backend packed"):
            assert torch.equal(ops.linear(torch.eye(3), weight), torch.eye(3))


def test_a_rotary_head_wider_than_a_tile_is_declined(device):
    with pytest.warns(BrazeWarning, match="rows of at most 32768"):
        holds(device, trials.rotary, tokens=1, heads=1, size=32770, pairs=2)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (RuntimeError("0 active drivers ([])."), "finds no GPU"),
        (RuntimeError("Failed to find C compiler."), "C compiler"),
        (subprocess.CalledProcessError(1, "gcc"), "gcc"),
        (AssertionError("libcuda.so cannot found!"), "libcuda"),
    ],
)
def test_a_driver_that_does_not_start_is_explained_and_replaced(monkeypatch, error, reason):
    triton = pytest.importorskip("triton")
    from braze.backends.triton import backend

    def fail(_):
        raise error

    monkeypatch.setattr(type(triton.runtime.driver), "active", property(fail))
    monkeypatch.setattr(backend, "INTERPRETED", False)
    monkeypatch.setattr(backend, "_driver", backend._driver.__wrapped__)
    choose.cache_clear()
    with pytest.warns(BrazeWarning, match=f"uses plain PyTorch.*{reason}"):
        assert choose("auto", torch.device("cuda:0")).backend.name == "reference"
    choose.cache_clear()
    assert reason in backend.TritonBackend().describe()


def test_a_call_with_no_kernel_is_declined_by_name(device):
    class Unheard(Call):
        pass

    assert backend_for(device).declines(Unheard()) == "has no kernel for Unheard"


@torch.no_grad()
def test_a_replay_sees_new_values_and_refuses_resized_buffers(device):
    x, out = torch.ones(2, 8, device=device), torch.empty(2, 8, device=device)
    weight = 2 * torch.eye(8, device=device)
    with runtime.record() as graph:
        ops.rms_norm(ops.linear(x, weight), out=out)
    for sign in (-1, 1):
        x.fill_(sign)
        graph.replay()
        torch.testing.assert_close(out, x)
    out.untyped_storage().resize_(0)
    with pytest.raises(StateError, match="resized"):
        graph.replay()


@pytest.mark.parametrize("wild", [-(2**31), 2**31 - 1])
@torch.no_grad()
def test_a_replay_masks_indices_that_went_wrong(device, wild):
    """An access this far out would crash the process."""

    def indices(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def ones(*shape):
        return torch.ones(shape, device=device)

    x, keys, values = ones(2, 1, 16), ones(2, 1, 16, 16), ones(2, 1, 16, 16)
    ids, starts, lengths, table = indices(0, 1), indices(0, 2), indices(20), indices((0, 1))
    experts = ops.pack_experts(ones(2, 4, 16), ones(2, 16, 2), "none")
    rows, angles, weights, kernel = ones(2, 16), ones(2, 8), ones(2, 1), ones(3, 1, 16)
    with runtime.record() as graph:
        results = [
            ops.embedding(ids, rows),
            ops.rotary(x, ids, angles, angles),
            ops.paged_attention(x, keys, values, table, starts, lengths),
            ops.moe(x[:, 0], experts, weights, ids[:, None]),
            sparse_ops.sparse_conv(x[:, 0], kernel, ids[None]),
            sparse_ops.indexed_attention(x, x, x, ids, ids, starts, starts),
            sparse_ops.group_norm(x[:, 0], starts, 2),
        ]
        ops.write_kv(x, x, keys, values, ids)
    for spoiled in (ids, table, lengths, starts[1:], starts):
        spoiled.fill_(wild)
        graph.replay()
        assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.int64, torch.uint8], ids=str)
@torch.no_grad()
def test_fused_operators_on_special_values(device, launches, dtype):
    special = torch.tensor([math.nan, math.inf, 0, 1e-20, 0.3, 0.5, 1, 2.5, 3.5, 20, 1e9])
    values = (
        torch.cat((special, -special)) if dtype.is_floating_point else torch.arange(-11, 11) * 9
    )
    x = values.to(device, dtype).view(2, 11)
    y = x.flip(1).roll(3, 1)

    def results():
        z = x.clone()
        exact = [z.maximum(y), z.minimum(y), z.relu(), -z, z.abs(), z / y, z.half(), z.bool()]
        exact += [z.where(z < y, y), ~(z == y) ^ (z >= y), z.amax(1), z.amin(1), z.sum(1)]
        exact += [(z < y).amin(1), (z == z).amin(1), (z < y).amax(1)]
        rounded = [z.round(), z.trunc(), z.floor(), z.ceil()] if dtype.is_floating_point else []
        return exact + rounded + [z.expm1(), z.log1p(), z.tanh(), z.sigmoid(), z.sqrt()]

    with settings.override(fusion_min_elements=0), braze.fuse():
        actual = results()
    assert launches
    torch.testing.assert_close(actual, results(), equal_nan=True)
