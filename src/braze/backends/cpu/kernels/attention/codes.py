"""Keys and values as integer codes: rounding them, storing them, and finding them again.

`braze.backends.base.kv_codes` describes the format.
"""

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
    return block * block.lanes**-0.5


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

    Memory is fetched a piece ahead, as far as the key `horizon`.
    """

    def __init__(
        self, k: Kernel, format: Format, group_at: Callable[[Value], Group], horizon: Value
    ) -> None:
        self._k, self.format, self._group_at, self._horizon = k, format, group_at, horizon
        self._addresses = k.scratch(torch.int64, PIECE // GROUP, 2)
        self.key_scales, self.value_scales = (k.scratch(torch.float32, PIECE) for _ in range(2))
        self._fetched = Var(0)

    def open(self, start: Value, first: Value, stop: Value) -> None:
        k, self._start, i = self._k, start, Lanes(0, GROUP)
        begin, end = first & -WEIGHT_BLOCK, stop + WEIGHT_BLOCK - 1 & -WEIGHT_BLOCK
        self._fetched.value = maximum(self._fetched.value, start + begin)
        self.prefetch(lambda key: key < 2 * GROUP)
        with k.loop(begin, end, GROUP) as key:
            group = self._group_at(start + key)
            for side, memory in enumerate(group):
                self._addresses[key // GROUP, side] = memory.address
            of_keys, of_values = (each[i] for each in self.format.scales(group))
            # A value that is not finite spoils its score instead, which a mask can hide.
            self.key_scales[i + key] = of_keys + of_values * 0.0
            self.value_scales[i + key] = where(of_values * 0.0 == 0.0, of_values, 0.0)

    def prefetch(self, is_due: Callable[[Value], Value]) -> None:
        """Go on fetching, while `is_due` is true of a key's number in the next piece."""
        k, position = self._k, self._fetched
        with k.repeat(
            lambda: (position.value < self._horizon) & is_due(position.value - self._start - PIECE)
        ):
            group = self._group_at(position.value)
            for memory, words in zip(group, self.format.group_words, strict=True):
                for word in range(0, words, 16):
                    memory.prefetch(word, level=2)
            position.value += GROUP

    def key_columns(self, key: Value) -> Array:
        """[words, lanes]."""
        group = Array.dense(self._addresses[key >> 4, 0], torch.int32, self.format.key_words, GROUP)
        return group.offset(0, key & GROUP - 1)

    def value_words(self, key: Value) -> Array:
        """[4, size] for the group that starts at `key`."""
        return Array.dense(self._addresses[key >> 4, 1], torch.int32, 4, self.format.value_size)
