"""Weight formats that are defined outside the package, and the stored form of any weight."""

import json
from dataclasses import replace

import pytest
import torch

from braze import BrazeError, ops, runtime, settings
from braze.backends.base import formats
from braze.backends.base.rotation import column_balance, rotate
from braze.backends.cpu import target as targets
from braze.settings.declarations import weight_format_names

NF4 = (-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127)
# Each with its bits a weight, and a little more than its error on Gaussian weights.
NEW = [
    (ops.WeightFormat("int3", range(-4, 4)), 3.5, 0.19),
    (ops.WeightFormat("int6", range(-32, 32), group=64), 6.25, 0.03),
    (ops.WeightFormat("nf4", NF4, group=64, scale_dtype=torch.float32), 4.5, 0.1),
]
AVX2 = targets.TARGETS["avx2"]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.fixture
def registry(monkeypatch):
    """Forgets what a test registers."""
    names = list(weight_format_names)
    monkeypatch.setattr(formats, "_registered", dict(formats._registered))
    yield
    weight_format_names[:] = names


def use_int16_sums(monkeypatch):
    monkeypatch.setattr(targets, "_named", lambda _: AVX2 if AVX2.runs_here() else AVX2.emulated())


@pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("format", "bits", "limit"), NEW, ids=str)
def test_a_new_format_multiplies_looks_up_and_replays(registry, backend, format, bits, limit):
    ops.register_format(format)
    matrix, x, ids = normal(128, 2000), normal(9, 2000), torch.tensor([127, 0, 70])
    with settings.override(backend=backend, quantization=format.name, gemv_threshold=1):
        weight = ops.pack_weight(matrix, settings.current().quantization)
        with runtime.record() as graph:
            product, rows = ops.linear(x, weight), ops.embedding(ids, weight)
    x.mul_(-2)
    graph.replay()
    assert error(weight.unpack(), matrix) < limit
    assert error(product, x @ weight.unpack().T) < 0.01
    assert rows.equal(weight.unpack()[ids])
    assert format.bits_per_weight == bits
    if backend == "cpu":
        assert weight.nbytes == 128 * 2048 * bits / 8 + 2000 * 4


def test_a_new_format_packs_experts():
    gate_up, down, x = normal(3, 128, 64) / 8, normal(3, 64, 64) / 8, normal(5, 64)
    choice = ops.route(normal(5, 3), 2)
    exact = ops.moe(x, ops.pack_experts(gate_up, down, "none"), *choice)
    assert error(ops.moe(x, ops.pack_experts(gate_up, down, NEW[1][0]), *choice), exact) < 0.07


def test_rows_that_avoid_a_large_input_are_not_swamped_by_it():
    """As the values of a fused q, k and v do, while queries and keys read it."""
    matrix, x = normal(320, 128), normal(50, 128)
    matrix[256:, [3, 70]] /= 30
    x[:, [3, 70]] *= 30
    errors = []
    for format in (formats.INT4, replace(formats.INT4, band_gain=1)):
        values = ops.pack_weight(matrix, format).unpack()[256:]
        errors.append(error(x @ values.T, x @ matrix[256:].T))
    assert errors[0] < 0.14
    assert errors[1] > 0.25


@pytest.mark.parametrize("share", [0, 0.02, 0.3, 0.9])
@pytest.mark.parametrize("rows", [1, 65, 300])
def test_bands_of_zeros_with_ordinary_inputs_cost_a_bounded_error(rows, share):
    matrix = normal(rows, 131)
    matrix[64:128, : round(131 * share)] = 0
    matrix[128:200] = 0
    errors = [
        error(ops.pack_weight(matrix, format).unpack(), matrix)
        for format in (formats.INT4, replace(formats.INT4, band_gain=1))
    ]
    assert errors[0] <= errors[1] * (1.5**0.5 if share and rows == 300 else 1.02)


def test_the_balance_ignores_autocast():
    matrix = normal(150, 131)
    with torch.autocast("cpu"):
        balance = column_balance(matrix, formats.INT4)
    assert balance.equal(column_balance(matrix, formats.INT4))


def test_what_the_engine_asks_of_a_format(registry):
    format = ops.register_format(NEW[0][0])
    assert ops.weight_format("int3") is format
    assert (format.module, format.table_format, format.column_multiple) == (__name__, "int8", 64)
    bits = [ops.weight_format(name).bits_per_weight for name in ("int8", "int4", "none")]
    assert bits == [8.25, 4.25, None]
    with pytest.raises(BrazeError, match="int8, int4, none, int3"):
        ops.pack_weight(normal(2, 2), "int5")
    with pytest.raises(BrazeError, match="int8, int4, none, int3"):
        settings.override(quantization="int5").__enter__()
    with pytest.raises(BrazeError, match="already registered"):
        ops.register_format(ops.WeightFormat("int4", range(-8, 8)))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"levels": range(300)}, "levels must be"),
        ({"levels": (-1.0, 0.5, 1.0)}, "levels must be"),
        ({"levels": range(-40, 40, 2)}, "levels must be"),
        ({"levels": (3, -3, 0)}, "rise from below zero"),
        ({"group": 48}, "group must be"),
        ({"group": 128}, "rotated=False"),
        ({"name": "Big"}, "lower case"),
        ({"band_gain": 0.5}, "band_gain must be"),
    ],
)
def test_a_format_that_kernels_cannot_run_is_refused(fields, message):
    with pytest.raises(BrazeError, match=message):
        ops.WeightFormat(**{"name": "new", "levels": range(-4, 4)} | fields)


@pytest.mark.parametrize("format", ["none", "int8", "int4", NEW[0][0]], ids=str)
@pytest.mark.parametrize("native", [False, True])
def test_a_stored_weight_is_restored_to_the_bit(format, native):
    weight, x = ops.pack_weight(normal(150, 131).half(), format, gated=True), normal(3, 131)
    description, tensors = weight.stored(native=native)
    restored = ops.restore_weight(json.loads(json.dumps(description)), tensors)
    assert (restored.format, restored.dtype, restored.gated) == (weight.format, torch.half, True)
    assert restored.data.equal(weight.data)
    assert (restored.data.data_ptr() == weight.data.data_ptr()) == native
    assert ops.linear(x, restored, gated=True).equal(ops.linear(x, weight, gated=True))


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("backends", [("cpu", "reference"), ("reference", "cpu")])
def test_the_stored_form_moves_between_backends(format, backends):
    with settings.override(backend=backends[0]):
        weight = ops.pack_weight(normal(70, 131), format)
    with settings.override(backend=backends[1]):
        moved = ops.restore_weight(*weight.stored())
        again = ops.restore_weight(*moved.stored(native=True))
    assert type(moved) is not type(weight)
    torch.testing.assert_close(moved.unpack(), weight.unpack())
    torch.testing.assert_close(again.stored().tensors, weight.stored().tensors, rtol=0, atol=0)


def test_codes_that_were_rounded_elsewhere_do_not_overflow_int16_sums(monkeypatch):
    matrix = rotate(normal(70, 128).sign())
    with settings.override(backend="reference"):
        stored = ops.pack_weight(matrix, "int8").stored()
    use_int16_sums(monkeypatch)
    for weight in (ops.restore_weight(*stored), ops.pack_weight(matrix, NEW[2][0])):
        assert error(ops.linear(matrix, weight), matrix @ weight.unpack().T) < 0.02


def test_a_stored_form_that_does_not_fit_is_refused():
    weight = ops.pack_weight(normal(70, 131), "int4")
    for native in (False, True):
        description, tensors = weight.stored(native=native)
        changes = [{"shape": [700, 131]}, {"shape": [70, 500]}, {"format": {}}, {"layout": "other"}]
        for change in changes:
            with pytest.raises(BrazeError):
                ops.restore_weight(description | change, tensors)
        for name, part in tensors.items():
            with pytest.raises(BrazeError):
                ops.restore_weight(description, tensors | {name: part[1:]})
    with settings.override(backend="reference"), pytest.raises(BrazeError, match="layout"):
        ops.restore_weight(description, tensors)
    description["layout"]["kernels"] += "of another version"
    with pytest.raises(BrazeError, match="another instruction set or version"):
        ops.restore_weight(description, tensors)
