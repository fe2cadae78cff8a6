"""Widening a tile of any format's codes in registers. They lie as `QuantizedMatrix` has them."""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl

from braze.backends.base.formats import RUN, WeightFormat

_RUN = tl.constexpr(RUN)


class Codes(NamedTuple):
    """A format, as constants of a kernel.

    A level is `lowest + slope * code`, plus the code's nibble of `low`, plus 16 times its nibble
    of `high`. So a table takes one or two 64-bit words, and a range none.

    If `interleaved`, the two halves of each run come out woven together, as they lie in its bytes.
    """

    bits: tl.constexpr
    is_float: tl.constexpr
    interleaved: tl.constexpr
    lowest: tl.constexpr
    slope: tl.constexpr
    low: tl.constexpr
    high: tl.constexpr
    group: tl.constexpr
    subgroups: tl.constexpr
    subscale_bits: tl.constexpr
    subscale_words: tl.constexpr
    has_zero_points: tl.constexpr


@cache
def codes_of(format: WeightFormat) -> Codes:
    levels = list(format.integers) or [0, 1]
    if isinstance(format.levels, tuple):
        levels += levels[:1] * ((1 << format.bits) - len(levels))

    def rests(slope: int) -> list[int]:
        return [level - slope * code for code, level in enumerate(levels)]

    slope = min(range(17), key=lambda slope: max(rests(slope)) - min(rests(slope)))
    lowest = min(rests(slope))
    low, high = (
        sum((rest - lowest >> shift & 15) << 4 * code for code, rest in enumerate(rests(slope)))
        for shift in (0, 4)
    )
    facts = (
        *(format.bits, not format.integers, format.bits == 4 and format.group >= RUN),
        *(lowest, slope, low, high),
        *(format.group, format.subgroups, format.subscale_bits, format.subscale_words),
        format.offset == "zero_point",
    )
    return Codes(*map(tl.constexpr, facts))


@triton.jit
def stored_columns(places, INTERLEAVED: tl.constexpr):
    """Which of a row's stored weights `load_weights` puts in each place."""
    if INTERLEAVED:
        return places // _RUN * _RUN + places % _RUN // 2 + places % 2 * (_RUN // 2)
    else:
        return places


@triton.jit
def load_weights(weights, rows, is_row, first, DEPTH: tl.constexpr, SIZE: tl.constexpr):
    """`SIZE` stored weights of each of `rows`, from `first` on, in float32."""
    runs = first // _RUN + tl.arange(0, SIZE // _RUN)
    starts = weights.data + (rows[:, None] * (DEPTH // _RUN) + runs[None, :]) * (
        4 * weights.form.bits
    )
    mask = is_row[:, None] & (runs < DEPTH // _RUN)[None, :]
    levels = _levels(_load_codes(starts[:, :, None], mask[:, :, None], weights.form), weights.form)

    SHARING: tl.constexpr = min(weights.form.group, SIZE)
    levels = tl.reshape(levels, (rows.shape[0], SIZE // SHARING, SHARING))
    groups = ((first + tl.arange(0, SIZE // SHARING) * SHARING) // weights.form.group)[None, :]
    mask = is_row[:, None] & (groups < DEPTH // weights.form.group)
    spans = (
        rows[:, None] * (DEPTH // weights.form.group // weights.form.subgroups)
        + groups // weights.form.subgroups
    )
    scales = _load_scales(weights.scales + spans, mask)
    if weights.subscales is not None:
        words, numbers = (
            weights.subscales + spans * weights.form.subscale_words,
            groups % weights.form.subgroups,
        )
        scales *= _subscales(
            words, numbers, mask, weights.form.subscale_bits, weights.offsets is None
        )
    values = levels * scales[:, :, None]
    if weights.offsets is not None:
        offsets = tl.load(weights.offsets + spans, mask, other=0).to(tl.float32)
        if weights.form.has_zero_points:
            offsets *= -scales
        if weights.subscales is not None:
            numbers += weights.form.subgroups
            offsets *= _subscales(words, numbers, mask, weights.form.subscale_bits, False)
        values += offsets[:, :, None]
    return tl.reshape(values, (rows.shape[0], SIZE))


@triton.jit
def _load_codes(starts, mask, form):
    """[rows, runs, 32] as int32."""
    if form.interleaved:
        pairs = tl.load(starts + tl.arange(0, _RUN // 2)[None, None, :], mask, other=0)
        codes = tl.join(pairs & 15, pairs >> 4).to(tl.int32)
        codes = tl.reshape(codes, (starts.shape[0], starts.shape[1], _RUN))
    else:
        places = tl.arange(0, _RUN)[None, None, :]
        codes = tl.full((starts.shape[0], starts.shape[1], _RUN), 0, tl.int32)
        for power in tl.static_range(4):
            codes |= _load_field(starts, places, mask, form.bits, 1 << power)
    return codes


@triton.jit
def _load_field(starts, places, mask, BITS: tl.constexpr, SIZE: tl.constexpr):
    """The codes' field of `SIZE` bits, in its place, if they have one. Larger fields lie below."""
    LOW: tl.constexpr = BITS - BITS % (2 * SIZE)
    if BITS & SIZE:
        packed = tl.load(starts + 4 * LOW + places % (4 * SIZE), mask, other=0).to(tl.int32)
        return (packed >> places // (4 * SIZE) * SIZE & (1 << SIZE) - 1) << LOW
    else:
        return places * 0


@triton.jit
def _levels(codes, form):
    if form.is_float:  # By way of float16, which every GPU converts.
        bits = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).to(tl.uint16)
        return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        levels = form.lowest + form.slope * codes
        if form.low != 0:
            levels += _nibbles(form.low, codes)
        if form.high != 0:
            levels += 16 * _nibbles(form.high, codes)
        return levels.to(tl.float32)


@triton.jit
def _nibbles(WORD: tl.constexpr, numbers):
    return (tl.full((), WORD, tl.uint64) >> (4 * numbers).to(tl.uint64)).to(tl.int32) & 15


@triton.jit
def _load_scales(pointers, mask):
    scales = tl.load(pointers, mask, other=0)
    if scales.dtype == tl.uint8:
        exponents = scales.to(tl.int32)
        bits = tl.where(exponents < 2, (exponents + 1) << 21, (exponents - 1) << 23)
        return bits.to(tl.float32, bitcast=True)
    else:
        return scales.to(tl.float32)


@triton.jit
def _subscales(words, numbers, mask, BITS: tl.constexpr, SIGNED: tl.constexpr):
    starts = numbers * BITS
    low = tl.load(words + starts // 32, mask, other=0).to(tl.int64) & 0xFFFFFFFF
    high = tl.load(words + (starts + BITS - 1) // 32, mask, other=0).to(tl.int64)
    values = ((low | high << 32) >> starts % 32 & 2**BITS - 1).to(tl.int32)
    if SIGNED:
        values -= values >> BITS - 1 << BITS
    return values.to(tl.float32)
