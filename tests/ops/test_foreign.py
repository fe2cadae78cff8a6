"""Codes that other tools made: against the `gguf` package, and against their definitions."""

import gguf
import pytest
import torch

from braze import BrazeError, ops, runtime, settings
from braze.backends.base import quantized
from braze.conformance.data import Data
from braze.conformance.quantized import FORMATS, random_matrix

pytestmark = pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    """So that small matrices are converted in several pieces too."""
    monkeypatch.setattr(quantized, "_PIECE", 20_000)
    torch.manual_seed(0)


def made(format, rows, columns):
    return random_matrix(Data(rows, torch.device("cpu"), "dense"), format, rows, columns)


def random_bytes(*shape, below=256):
    return torch.randint(below, shape, dtype=torch.uint8)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ops.GGUF_FORMATS)
def test_any_gguf_block_widens_as_the_gguf_package_widens_it(name):
    kind = gguf.GGMLQuantizationType[name]
    weights, nbytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random_bytes(128 * 3 * nbytes + 1)[1:].view(128, -1)  # At an odd address.
    expected = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind))
    matrix = ops.matrix_from_gguf(name, blocks)
    same(matrix.dequantize(), expected)

    weight = ops.pack_weight(matrix)
    same(weight.unpack(), expected)
    assert weight.nbytes == matrix.nbytes == 128 * 3 * weights * matrix.format.bits_per_weight / 8
    assert weight.nbytes == blocks.nbytes or (
        name == "IQ4_XS" and weight.nbytes < 1.02 * blocks.nbytes
    )
    same(ops.matrix_from_gguf(name, blocks[5:9, nbytes:]).dequantize(), expected[5:9, weights:])


@pytest.mark.parametrize(
    ("bits", "columns", "group", "shuffled"),
    [
        (4, 384, 128, False),
        (4, 200, 128, True),
        (8, 77, None, False),
        (3, 96, 16, True),
        (2, 1024, 512, False),
        (8, 100, 20, False),
    ],
)
@pytest.mark.parametrize("signed", [False, True])
def test_affine_codes_stand_for_their_definition(bits, columns, group, shuffled, signed):
    index = (torch.randperm(columns) if shuffled else torch.arange(columns)) // (group or columns)
    shape, half = (70, int(index.max()) + 1), 2 ** (bits - 1)
    codes, zeros = (random_bytes(*size, below=2**bits) for size in ((70, columns), shape))
    if signed:
        codes, zeros = ((each.int() - half).to(torch.int8) for each in (codes, zeros))
    scales = torch.randn(shape).half()
    options = {"bits": bits, "group": group, "group_index": index if shuffled else None}
    for points in (zeros, None):
        matrix = ops.matrix_from_codes(codes, scales, zero_points=points, **options)
        middle = half * (not signed) if points is None else points.float()[:, index]
        same(matrix.dequantize(), (codes.float() - middle) * scales.float()[:, index])


@pytest.mark.parametrize("block", ["tensor", "channel", (16, 128)])
def test_fp8_takes_every_finite_code_and_each_kind_of_scale(block):
    values = (random_bytes(37, 300, below=127) | random_bytes(37, 300) & 128).view(
        torch.float8_e4m3fn
    )
    if isinstance(block, str):
        scales = spread = torch.rand(()) if block == "tensor" else torch.rand(37, 1)
        block = None
    else:
        scales = torch.rand(3, 3)
        spread = torch.kron(scales, torch.ones(block))[:37, :300]
    matrix, expected = ops.matrix_from_fp8(values, scales, block=block), values.float() * spread
    weight, x = ops.pack_weight(matrix), torch.randn(31, 300)
    same(matrix.dequantize(), expected)
    same(weight.unpack(), expected)
    torch.testing.assert_close(ops.linear(x, weight), x @ expected.T, atol=0.01, rtol=1e-5)


def test_mxfp4_unpacks_as_transformers_unpacks_it():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    codes, exponents = random_bytes(70, 3, 16), random_bytes(70, 3, below=20) + 117
    expected = convert_moe_packed_tensors(codes[None], exponents[None], dtype=torch.float32)[0].T
    same(ops.matrix_from_mxfp4(codes, exponents).dequantize(), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_cutting_joining_and_storing_change_no_value(format):
    matrix = made(format, 70, 768)
    whole, rows, cut = matrix.dequantize(), torch.randperm(70), matrix.format.column_multiple
    same(matrix[rows].dequantize(), whole[rows])
    same(ops.QuantizedMatrix.cat([matrix[50:], matrix[:50]]).dequantize(), whole.roll(20, 0))
    for columns in (slice(cut, None), slice(cut), slice(cut, 2 * cut)):
        same(matrix[3:9, columns].dequantize(), whole[3:9, columns])
    for native in (False, True):
        restored = ops.restore_weight(*ops.pack_weight(matrix, gated=True).stored(native=native))
        assert restored.format == matrix.format
        same(restored.quantized().tensors(), matrix.tensors())


def test_ranks_that_split_an_activation_order_add_up_to_the_whole():
    matrix, x = made("gptq", 70, 200), torch.randn(3, 200)
    cuts = slice(64), slice(64, None)
    total = sum(ops.linear(x[:, cut], ops.pack_weight(matrix[:, cut])) for cut in cuts)
    torch.testing.assert_close(total, x @ matrix.dequantize().T, atol=0.05, rtol=0)


@pytest.mark.parametrize("format", ["Q4_K", "Q6_K", "Q8_0", "fp8"])
def test_a_row_depends_on_neither_batch_nor_threads(format):
    weight, x = ops.pack_weight(made(format, 200, 768)), torch.randn(300, 768)
    whole = ops.linear(x, weight)
    for count in (1, 2, 7, 24, 25, 265):
        same(ops.linear(x[-count:], weight), whole[-count:])
    with settings.override(compute_units=1), runtime.record() as graph:
        alone = ops.linear(x, weight)
    same(alone, whole)
    x[1, 5], x[2, 700] = torch.nan, torch.inf
    graph.replay()
    assert (~alone.isfinite().any(1)).nonzero().flatten().tolist() == [1, 2]


def test_inputs_are_rounded_as_q8_0_rounds_them():
    """Outliers in one run of 32 cost the others nothing."""
    matrix, x = made("Q4_K", 70, 768), torch.randn(5, 768)
    x[:, ::256] *= 100
    runs = x.view(5, -1, 32)
    steps = runs.abs().amax(2, keepdim=True) / 127
    expected = ((runs / steps).round() * steps).flatten(1) @ matrix.dequantize().T
    torch.testing.assert_close(ops.linear(x, ops.pack_weight(matrix)), expected, atol=1e-4, rtol=0)


def test_experts_keep_their_codes():
    hidden, inner = 256, 96
    gate_up, down = made("Q4_K", 3 * 2 * inner, hidden), made("Q8_0", 3 * hidden, inner)
    shared = made("Q4_K", 4 * inner, hidden), made("Q8_0", hidden, 2 * inner)
    widened = ops.pack_experts(
        gate_up.dequantize().view(3, -1, hidden),
        down.dequantize().view(3, -1, inner),
        "none",
        shared=tuple(each.dequantize() for each in shared),
    )
    x, choice = torch.randn(9, hidden), ops.route(torch.randn(9, 3), 2)
    with settings.override(backend="reference"):
        actual = ops.moe(x, ops.pack_experts(gate_up, down, shared=shared), *choice)
        torch.testing.assert_close(actual, ops.moe(x, widened, *choice))


BYTES, SCALES = torch.full((2, 64), 16, dtype=torch.uint8), torch.ones(2, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: ops.matrix_from_gguf("IQ1_S", BYTES), "Q4_K"),
        (lambda m: ops.matrix_from_gguf("Q4_K", BYTES), "not whole Q4_K blocks"),
        (lambda m: ops.matrix_from_codes(BYTES, SCALES, bits=4), "codes holds 16"),
        (lambda m: ops.matrix_from_codes(BYTES, SCALES, bits=8, group=32), "scales has shape"),
        (
            lambda m: ops.matrix_from_codes(BYTES, SCALES, bits=8, group_index=torch.arange(64)),
            "group_index holds 63",
        ),
        (lambda m: ops.matrix_from_fp8((BYTES | 127).view(torch.float8_e4m3fn), SCALES), "NaN"),
        (lambda m: ops.matrix_from_fp8(BYTES.view(torch.float8_e4m3fn), SCALES.T), "no block"),
        (lambda m: m[:, 32:], "multiples of 256"),
        (lambda m: m[torch.tensor([9])], "not rows"),
        (lambda m: m[0], "slice"),
        (lambda m: ops.QuantizedMatrix.cat([m, made("Q6_K", 2, 256)]), "q4_k.*q6_k"),
        (lambda m: ops.QuantizedMatrix.cat([made("gptq", n, 128) for n in (1, 2)]), "order"),
        (lambda m: ops.pack_weight(m, "int8"), "quantised as q4_k already"),
        (lambda m: ops.pack_weight(m.dequantize(), m.format), "makes none"),
        (lambda m: ops.pack_experts(m, m), "must be"),
        (lambda m: ops.pack_experts(m, m.dequantize()), "all must be"),
    ],
)
def test_a_bad_call(call, message):
    with pytest.raises(BrazeError, match=message):
        call(made("Q4_K", 2, 256))


def test_a_stored_order_must_name_each_column_once():
    weight = ops.pack_weight(made("gptq", 2, 128))
    for native in (False, True):
        description, tensors = weight.stored(native=native)
        with pytest.raises(BrazeError, match="order"):
            ops.restore_weight(description, tensors | {"order": tensors["order"] // 2})
