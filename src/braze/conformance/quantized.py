"""The cases for weights that other tools quantised, and for further formats of our own."""

from collections.abc import Iterator
from typing import Any

import torch

from braze import ops
from braze.backends.base.codes import as_dtype
from braze.backends.base.quantized import row_parts
from braze.conformance.data import Data
from braze.conformance.runner import Case, Trial, variants_of

# The reference does not round inputs; other backends give them about 8 bits.
_INPUT_ROUNDING = 0.02
_NF4 = (-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127)
_DEFINED = {
    "int3": ops.WeightFormat("int3", range(-4, 4)),
    "int6": ops.weight_format(ops.weight_format("int4").table_format),
    "nf4": ops.WeightFormat("nf4", _NF4, 128, rotated=False),
}
FORMATS = (*ops.GGUF_FORMATS, "awq", "gptq", "w8", "fp8", *_DEFINED)


def random_matrix(data: Data, format: str, rows: int, columns: int) -> ops.QuantizedMatrix:
    """Any codes at all, under scales that keep a product with unit inputs near 1."""

    def integers(limit: int, *shape: int) -> torch.Tensor:
        return data.below(limit, *shape).to(torch.uint8)

    def scales(groups: int, size: float, dtype: torch.dtype) -> torch.Tensor:
        return data.normal(rows, groups, dtype=dtype, scale=columns**-0.5 / size)

    if format in _DEFINED:
        floats = data.normal(rows, columns, scale=columns**-0.5)
        return ops.pack_weight(floats, _DEFINED[format]).quantized()
    if format == "fp8":
        values = data.normal(rows, columns, scale=50).clamp(-448, 448).to(torch.float8_e4m3fn)
        groups = len(range(0, columns, 128))
        return ops.matrix_from_fp8(values, scales(groups, 50, torch.float32), block=(1, 128))
    if format == "w8":
        return ops.matrix_from_codes(
            integers(256, rows, columns), scales(1, 70, torch.bfloat16), bits=8
        )
    if format in ("awq", "gptq"):
        groups = len(range(0, columns, 64))
        return ops.matrix_from_codes(
            integers(16, rows, columns),
            scales(groups, 6, torch.float16),
            bits=4,
            group=64,
            zero_points=integers(16, rows, groups),
            group_index=data.place(data.shuffled(columns) // 64) if format == "gptq" else None,
        )

    known = ops.GGUF_FORMATS[format]
    size = max(map(abs, known.integers)) * 2**known.subscale_bits / 2
    parts = {}
    for name, (dtype, count) in row_parts(known, columns).items():
        if dtype.is_floating_point:
            parts[name] = scales(count, size, dtype)
        elif name == "scales":
            parts[name] = integers(4, rows, count) + 119
        else:
            parts[name] = as_dtype(integers(256, rows, count * dtype.itemsize), dtype)
    return ops.QuantizedMatrix(known, columns, **parts)


def pack_weight(data: Data, format: str, rows: int, depth: int) -> Trial:
    matrix = random_matrix(data, format, rows, depth)
    return Trial(lambda: ops.pack_weight(matrix).unpack())


def embedding(data: Data, format: str, rows: int, depth: int) -> Trial:
    table, ids = ops.pack_weight(random_matrix(data, format, rows, depth)), data.below(rows, 5)
    return Trial(lambda: ops.embedding(ids, table))


def linear(
    data: Data, format: str, rows: tuple[int, ...], depth: int, columns: int, fused: bool = False
) -> Trial:
    """A product for each count of `rows`."""
    matrix = random_matrix(data, format, columns * (1 + fused), depth)
    weight, x = ops.pack_weight(matrix, gated=fused), data.normal(max(rows), depth)
    options: dict[str, Any] = {"norm": ops.RmsNorm(data.normal(depth), 1e-3), "gated": True}
    return Trial(
        lambda: tuple(ops.linear(x[:count], weight, **options if fused else {}) for count in rows),
        _INPUT_ROUNDING * (1 + fused),
    )


def moe(data: Data, formats: tuple[str, str], tokens: int, hidden: int, inner: int) -> Trial:
    """Three experts, in a format for each of their two matrices."""
    experts = ops.pack_experts(
        random_matrix(data, formats[0], 3 * 2 * inner, hidden),
        random_matrix(data, formats[1], 3 * hidden, inner),
    )
    x, weights, ids = data.normal(tokens, hidden), data.uniform(tokens, 2), data.below(3, tokens, 2)
    return Trial(lambda: ops.moe(x, experts, weights, ids), 3 * _INPUT_ROUNDING)


def _cases() -> Iterator[Case]:
    for format in FORMATS:
        known = ops.GGUF_FORMATS.get(format)
        sizes = {"format": format, "depth": 200 if known is None else 3 * known.column_multiple}
        # Between them, the counts take every height of tile.
        yield Case(linear, sizes | {"rows": (1, 7, 31), "columns": 70}, "padded")
        yield Case(pack_weight, sizes | {"rows": 70})
        yield Case(embedding, sizes | {"rows": 70})
    yield from variants_of(
        linear, {"format": "gptq", "depth": 130}, rows=(9,), columns=37, fused=True
    )
    yield from variants_of(pack_weight, {"rows": 0}, format="Q4_K", depth=768)
    yield from variants_of(moe, {"formats": ("Q4_K", "Q8_0")}, tokens=45, hidden=256, inner=96)


CASES: tuple[Case, ...] = tuple(_cases())
