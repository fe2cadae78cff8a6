"""Keys and values as integer codes: rounding them, storing them, and finding them again.

`braze.backends.base.kv_codes` describes the format.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from braze.backends.base import kv_codes
from braze.backends.base.kv_codes import GROUP
from braze.backends.cpu.kernels.attention.keys import PIECE, Keys
from braze.backends.cpu.language import (
    Array,
    Kernel,
    Lanes,
    Value,
    Var,
    constant,
    fma,
    maximum,
    where,
)
from braze.backends.cpu.language.maths import nearest_int

WEIGHT_BLOCK = 64
"""A row's softmax weights share a scale over this many keys, counted from a sequence's start."""


def rotate(block: Value) -> Value:
    """Times the orthonormal Hadamard matrix, which is its own inverse."""
    lanes, distance = range(block.lanes), block.lanes // 2
    while distance:
        signs = constant([-1 if lane & distance else 1 for lane in lanes], torch.float32)
        block = fma(block, signs, block.shuffle(lane ^ distance for lane in lanes))
        distance //= 2
    return block * math.pow(block.lanes, -0.5)


def quantize(k: Kernel, head: Array, size: int, codes: Array, largest: int) -> Value:
    """Rotate `head`, round it to `codes` of at most `largest`, and return their scale."""
    block, rotated = kv_codes.rotation_block(size), k.scratch(torch.float32, size)
    peak = Var(constant(0, torch.int32, block))
    for i in k.vectors(size, block):
        rotated[i] = turned = rotate(head[i])
        # As integers, NaN and infinity are larger than any number.
        peak.value = maximum(peak.value, abs(turned).view(torch.int32))
    size_of_peak = peak.value.max().view(torch.float32)
    scale = maximum(size_of_peak / float(largest), kv_codes.SMALLEST_SCALE) + size_of_peak * 0.0
    for i in k.vectors(size, block):
        codes[i] = nearest_int(rotated[i] * (1.0 / scale))
    return scale


class Group(NamedTuple):
    """The memory of one group of tokens."""

    keys: Array
    values: Array


class Format(NamedTuple):
    """The sizes of a head, and the dtype of its keys' codes."""

    key_size: int
    value_size: int
    key_dtype: torch.dtype

    @property
    def key_words(self) -> int:
        return self.key_size * self.key_dtype.itemsize // 4

    @property
    def group_words(self) -> tuple[int, int]:
        """The size of a group of keys, and of one of values, with their scales."""
        return (self.key_words + 1) * GROUP, (self.value_size // 4 + 1) * GROUP

    def group(self, keys: Array, values: Array, index: Value) -> Group:
        """One of the groups that lie side by side from the start of `keys` and of `values`."""
        pairs = zip((keys, values), self.group_words, strict=True)
        return Group(*(memory.view(torch.int32, 1, words).at(index) for memory, words in pairs))

    def scales(self, group: Group) -> tuple[Array, Array]:
        keys, values = (
            memory.offset(words - GROUP).view(torch.float32, GROUP)
            for memory, words in zip(group, self.group_words, strict=True)
        )
        return keys, values

    def store(self, k: Kernel, key: Array, value: Array, group: Group, token: Value) -> None:
        """Write one token of a group. Other threads may be writing the others."""
        key_scales, value_scales = self.scales(group)
        codes = k.scratch(self.key_dtype, self.key_size)
        largest = kv_codes.largest_code(self.key_dtype, self.key_size)
        key_scales[token] = quantize(k, key, self.key_size, codes, largest)
        columns = group.keys.view(torch.int32, self.key_words, GROUP)
        with k.loop(0, self.key_words, 4) as first:
            for word in (first + each for each in range(4)):
                columns[word, token] = codes.view(torch.int32, self.key_words)[word]

        codes = k.scratch(torch.int8, self.value_size)
        value_scales[token] = quantize(k, value, self.value_size, codes, 127)
        rows = group.values.view(torch.int8, 4, self.value_size, 4)
        with k.loop(0, self.value_size, 4) as first:
            for component in (first + each for each in range(4)):
                rows[token // 4, component, token % 4] = codes[component]


class IntegerKeys(Keys):
    """Read in place. `group_at(position)` must be safe past a sequence's last key too.

    No key from `horizon` on will be used, so none is worth prefetching.
    """

    def __init__(
        self, k: Kernel, format: Format, group_at: Callable[[Value], Group], horizon: Value
    ) -> None:
        self._k, self.format, self._group_at, self._horizon = k, format, group_at, horizon
        # For this piece and the next: where each group's keys are, and its values.
        self._addresses = k.scratch(torch.int64, 2 * PIECE // GROUP, 2)
        self.key_scales, self.value_scales = (k.scratch(torch.float32, PIECE) for _ in range(2))
        self._is_first = Var(True)

    def open(self, start: Value, first: Value, stop: Value) -> None:
        k, i = self._k, Lanes(0, GROUP)
        begin, end = first & -WEIGHT_BLOCK, (stop + WEIGHT_BLOCK - 1) & -WEIGHT_BLOCK
        with k.loop(begin, end, GROUP) as key:
            position = start + key
            upcoming = where(position + PIECE < self._horizon, position + PIECE, position)
            for place, at in ((key, position), (key + PIECE, upcoming)):
                for side, memory in enumerate(self._group_at(at)):
                    self._addresses[place // GROUP, side] = memory.address
            with k.when(self._is_first.value):  # No tile has fetched this piece ahead.
                for memory, words in zip(self._group(key), self.format.group_words, strict=True):
                    with k.loop(0, words, 16) as word:
                        memory.prefetch(word)
        self._is_first.value = False
        with k.loop(begin, end, GROUP) as key:
            of_keys, of_values = (each[i] for each in self.format.scales(self._group(key)))
            # A value that is not finite spoils its score instead, which a mask can hide.
            self.key_scales[i + key] = of_keys + of_values * 0.0
            self.value_scales[i + key] = where(of_values * 0.0 == 0.0, of_values, 0.0)

    def _group(self, key: Value) -> Group:
        addresses = self._addresses.at(key >> 4)
        return Group(*(Array.dense(addresses[side], torch.int32, 1) for side in range(2)))

    def key_columns(self, key: Value) -> Array:
        """[words, lanes], and then a row of scales. `key` may lie in the next piece."""
        columns = self._group(key).keys.view(torch.int32, self.format.key_words, GROUP)
        return columns.offset(0, key & (GROUP - 1))

    def value_words(self, key: Value) -> Array:
        """[4, size], and then the scales, for the group at `key`. It may lie in the next piece."""
        return self._group(key).values.view(torch.int32, 4, self.format.value_size)
