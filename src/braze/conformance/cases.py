"""The list of cases: every option, with sizes of 0, 1, and those that leave tails of vectors."""

from collections.abc import Iterator

import torch

from braze.conformance import integer_cache, trials
from braze.conformance.runner import Case, variants_of

F16, BF16 = torch.float16, torch.bfloat16


def _linear() -> Iterator[Case]:
    everything = {"bias": True, "norm": True, "activation": "silu", "gated": True, "residual": True}
    for weights in ("tensor", "transposed", "none", "int8", "int4"):
        sizes = ((1, 1), (0, 5), (3, 0), (2, 17), (5, 130), (11, 64), (47, 71), (530, 33))
        plain = ({"rows": rows, "columns": columns} for rows, columns in sizes)
        yield from variants_of(trials.linear, *plain, depth=131, weights=weights)
        yield from variants_of(
            trials.linear,
            {"rows": 9, "columns": 37, "depth": 1, "bias": True},
            {"rows": 2, "columns": 9, "depth": 0, "bias": True},
            {"rows": 31, "columns": 75, "depth": 1100, "weight_dtype": BF16} | everything,
            {"rows": 7, "columns": 19, "depth": 64, "dtype": F16, "weight_dtype": F16},
            weights=weights,
        )
    activations = ({"activation": name} for name in ("gelu", "gelu_tanh", "relu"))
    yield from variants_of(trials.linear, *activations, rows=13, depth=9, columns=41, bias=True)
    yield from variants_of(
        trials.linear, {"dtype": BF16, "residual": True}, rows=3, depth=9, columns=41
    )
    # Only with both sides in bfloat16 does a processor multiply in it.
    both = {"dtype": BF16, "weight_dtype": BF16, "rows": 31, "depth": 421, "columns": 75}
    yield from variants_of(trials.linear, {"weights": "tensor"}, {"weights": "none"}, **both)


def _weights() -> Iterator[Case]:
    for format in ("none", "int8", "int4"):
        yield from variants_of(
            trials.pack_weight,
            {"rows": 37, "depth": 131},
            {"rows": 0, "depth": 131},
            {"rows": 1, "depth": 1},
            {"rows": 21, "depth": 1100, "dtype": BF16, "gated": True},
            format=format,
        )
    for table in (None, "none", "int8", "int4"):
        yield from variants_of(
            trials.embedding,
            {"count": 29, "rows": 70, "width": 131},
            {"count": 0, "rows": 70, "width": 131},
            {"count": 1, "rows": 1, "width": 1},
            {"count": 5, "rows": 9, "width": 64, "dtype": F16, "index_dtype": torch.int32},
            format=table,
        )


def _rows() -> Iterator[Case]:
    for centred in (False, True):
        yield from variants_of(
            trials.norm,
            {"rows": 7, "width": 131},
            {"rows": 0, "width": 131},
            {"rows": 2, "width": 0},
            {"rows": 1, "width": 1, "affine": False},
            {"rows": 3, "width": 576, "residual": True},
            {"rows": 5, "width": 45, "residual": True, "dtype": BF16},
            {"rows": 5, "width": 7, "dtype": F16},
            centred=centred,
        )
    for interleaved in (False, True):
        yield from variants_of(
            trials.rotary,
            {"tokens": 5, "heads": 3, "size": 64, "pairs": 32},
            {"tokens": 0, "heads": 3, "size": 64, "pairs": 32},
            {"tokens": 1, "heads": 1, "size": 2, "pairs": 1},
            {"tokens": 9, "heads": 2, "size": 59, "pairs": 19, "dtype": BF16},
            interleaved=interleaved,
        )
    yield from variants_of(
        trials.sample,
        {"temperature": 0.0},
        {"temperature": 0.7},
        {"top_k": 1},
        {"top_k": 40, "temperature": 2.0},
        {"top_p": 0.9},
        {"top_p": 0.0},
        {"min_p": 0.1},
        {"top_k": 20, "top_p": 0.8, "min_p": 0.05, "temperature": 1.5},
        {"top_k": 5000, "dtype": BF16},
        {"masked": True, "temperature": 0.0},
        {"masked": True, "top_k": 20, "top_p": 0.8, "vocabulary": 150},
        {"rows": 0},
        {"vocabulary": 1, "top_p": 0.5},
        rows=33,
        vocabulary=1003,
    )


def _attention() -> Iterator[Case]:
    yield from variants_of(
        trials.write_kv,
        {"tokens": 37, "heads": 3, "size": 64, "value_size": 64, "page_size": 32},
        {"tokens": 0, "heads": 3, "size": 64, "value_size": 64, "page_size": 32},
        {"tokens": 1, "heads": 1, "size": 1, "value_size": 1, "cache_dtype": torch.float32},
        {"tokens": 9, "heads": 2, "size": 19, "value_size": 13, "cache_dtype": BF16},
        {"tokens": 9, "heads": 1, "size": 19, "value_size": None},
    )
    mixed = ((1, 1), (0, 9), (1, 700), (70, 70), (33, 290), (4, 0), (9, 5))
    for make in (trials.paged_attention, trials.varlen_attention):
        yield from variants_of(
            make,
            {},
            {"lengths": ()},
            {"lengths": ((1, 1),)},
            {"lengths": ((1, 1025),)},
            {"lengths": ((300, 300),), "window": 41},
            {"window": 1},
            {"window": 270, "scale": 0.3},
            {"causal": False, "group": 1, "size": 19, "value_size": 37},
            {"causal": False, "group": 1, "size": 19, "value_size": 37, "window": 30},
            {"soft_cap": 2.5, "group": 7, "key_heads": 1, "size": 1},
            {"dtype": BF16, "group": 6, "size": 40},
            {"sinks": True, "group": 1, "size": 19, "window": 270},
            lengths=mixed,
            key_heads=2,
            group=3,
            size=64,
            causal=True,
        )
    yield from variants_of(
        trials.paged_attention,
        {"page_size": 48, "cache_dtype": torch.float32},
        {"page_size": 32, "cache_dtype": BF16},
        {"latent": True, "value_size": 19},
        {"latent": True, "value_size": 19, "lengths": ((1, 1025),), "window": 300},
        lengths=mixed,
        key_heads=1,
        group=4,
        size=24,
    )


CASES: tuple[Case, ...] = (*_linear(), *_weights(), *_rows(), *_attention(), *integer_cache.cases())
