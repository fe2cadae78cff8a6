"""Where the core finds keys and values. This is all that the kinds of attention differ in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import torch

from braze.backends.cpu.language import Array, Kernel, Lanes, Value, maximum, minimum, transpose
from braze.runtime.arithmetic import round_up

PIECE = 256
"""Keys are taken in pieces of this many, counted from a sequence's start. A query's result is
merged from its pieces in order, so it depends neither on threads nor on the other queries."""


class Run(NamedTuple):
    """The values [length, size] of the keys from `first` on."""

    first: Value
    length: Value
    values: Array


class Keys(ABC):
    """One head's keys and values in one sequence. Keys are numbered from the piece's start."""

    @abstractmethod
    def open(self, start: Value, first: Value, stop: Value) -> None:
        """Move to the piece at `start`, of which keys `first` up to `stop` will be used."""

    @abstractmethod
    def key_columns(self, key: Value) -> Array:
        """[size, lanes] for a vector of keys from `key` on. Unused keys may hold anything."""

    def widened(self) -> "Keys":
        """The same keys, in the form that is fastest for many rows. Open them after these."""
        return self


class FloatKeys(Keys):
    """Keys and values that load as float32."""

    @abstractmethod
    def value_runs(self, first: Value, stop: Value) -> AbstractContextManager[Run]:
        """Loop over the keys `first` up to `stop` in order, in runs whose values lie together."""

    def upcoming(self, key: Value) -> list[Array]:
        """Memory, shaped like `key_columns`, to prefetch while the keys from `key` are scored."""
        return []


class Pages:
    """One head's part of the pages that `table` lists, for a sequence of `length` keys."""

    def __init__(self, k: Kernel, table: Array, length: Value, head: Value, size: int) -> None:
        self._k, self._table, self._head, self.size = k, table, head, size
        self._last = (length - 1) // size

    def at(self, cache: Array, position: Value, *shape: int) -> Array:
        """The page that holds a position, or the last one."""
        entry = self._table[minimum(position // self.size, self._last)]
        page = self._k.checked(entry, 0, cache.size(0) - 1)
        return cache.at(page, self._head).view(cache.dtype, *shape)

    def columns(self, cache: Array, position: Value, size: int) -> Array:
        """[size, keys] from a position to the end of its page."""
        return self.at(cache, position, size, self.size).offset(0, position % self.size)


class PagedKeys(FloatKeys):
    """Read in place from the caches."""

    def __init__(
        self,
        k: Kernel,
        pages: Pages,
        key_cache: Array,
        value_cache: Array,
        key_size: int,
        value_size: int,
    ) -> None:
        self._k, self._pages = k, pages
        self._key_cache, self._value_cache = key_cache, value_cache
        self._key_size, self._value_size = key_size, value_size

    def open(self, start: Value, first: Value, stop: Value) -> None:
        self._start = start

    def key_columns(self, key: Value) -> Array:
        return self._pages.columns(self._key_cache, self._start + key, self._key_size)

    def upcoming(self, key: Value) -> list[Array]:
        pages, position = self._pages, self._start + key
        return [
            pages.columns(self._key_cache, position + pages.size, self._key_size),
            pages.columns(self._value_cache, position, self._value_size),
        ]

    def widened(self) -> Keys:
        return _WidenedKeys(self._k, self, self._key_size, self._value_size)

    @contextmanager
    def value_runs(self, first: Value, stop: Value) -> Iterator[Run]:
        k, size = self._k, self._pages.size
        begin, end = self._start + first, self._start + stop
        with k.loop(begin - begin % size, end, size) as top:
            page = self._pages.at(self._value_cache, top, size, self._value_size)
            low, high = maximum(begin - top, 0), minimum(end - top, size)
            yield Run(top - self._start + low, high - low, page.offset(low))


class LatentKeys(FloatKeys):
    """Keys whose first components are also their values. `open` transposes those into rows.

    Many heads share a latent, so that costs little beside their products.
    """

    def __init__(
        self, k: Kernel, pages: Pages, cache: Array, key_size: int, value_size: int
    ) -> None:
        self._k, self._pages, self._cache = k, pages, cache
        self._key_size, self._value_size = key_size, value_size
        # A cache line more, since rows a power of two apart compete for the cache.
        self._values = k.scratch(torch.float32, PIECE, round_up(value_size, k.lanes) + 16)

    def open(self, start: Value, first: Value, stop: Value) -> None:
        k, self._start = self._k, start
        with k.loop(first - first % k.lanes, stop, k.lanes) as key:
            columns, upcoming = self.key_columns(key), self.key_columns(key + self._pages.size)
            with k.loop(0, self._value_size, k.lanes) as top:
                components = [minimum(top + lane, self._value_size - 1) for lane in range(k.lanes)]
                for component in components:
                    upcoming.prefetch(component, level=2)
                square = transpose([columns[each, Lanes(0, k.lanes)] for each in components])
                for lane, value in enumerate(square):
                    self._values[key + lane, Lanes(top, k.lanes)] = value

    def key_columns(self, key: Value) -> Array:
        return self._pages.columns(self._cache, self._start + key, self._key_size)

    @contextmanager
    def value_runs(self, first: Value, stop: Value) -> Iterator[Run]:
        yield Run(first, stop - first, self._values.offset(first))


class _ScratchKeys(FloatKeys):
    """A piece in float32 scratch, with the keys transposed. `open` copies it there."""

    def __init__(self, k: Kernel, key_size: int, value_size: int) -> None:
        self._k, self._key_size, self._value_size = k, key_size, value_size
        self._width = k.target.tile_vectors * k.lanes
        padded = round_up(key_size, k.lanes)
        self._keys = k.scratch(torch.float32, PIECE // self._width, padded, self._width)
        self._values = k.scratch(torch.float32, PIECE, value_size)

    def key_columns(self, key: Value) -> Array:
        return self._keys.at(key // self._width).offset(0, key % self._width)

    @contextmanager
    def value_runs(self, first: Value, stop: Value) -> Iterator[Run]:
        yield Run(first, stop - first, self._values.offset(first))

    def _copy_value(self, key: Value, row: Array) -> None:
        for i in self._k.vectors(self._value_size):
            self._values[key, i] = row[i]


class StagedKeys(_ScratchKeys):
    """Rows from anywhere. `key_at` and `value_at` give the row at a position of the sequence."""

    def __init__(
        self,
        k: Kernel,
        key_at: Callable[[Value], Array],
        value_at: Callable[[Value], Array],
        key_size: int,
        value_size: int,
    ) -> None:
        super().__init__(k, key_size, value_size)
        self._key_at, self._value_at = key_at, value_at

    def open(self, start: Value, first: Value, stop: Value) -> None:
        k = self._k
        with k.loop(first - first % k.lanes, stop, k.lanes) as key:
            rows = [self._key_at(start + minimum(key + lane, stop - 1)) for lane in range(k.lanes)]
            for i in k.vectors(self._key_size):
                for lane, component in enumerate(transpose([row[i] for row in rows])):
                    self.key_columns(key)[i.start + lane, Lanes(0, k.lanes)] = component
        with k.loop(first, stop) as key:
            self._copy_value(key, self._value_at(start + key))


class _WidenedKeys(_ScratchKeys):
    """Widening takes the units that multiply, so with many rows it is done once for all."""

    def __init__(self, k: Kernel, source: FloatKeys, key_size: int, value_size: int) -> None:
        super().__init__(k, key_size, value_size)
        self._source = source

    def open(self, start: Value, first: Value, stop: Value) -> None:
        k, i = self._k, Lanes(0, self._k.lanes)
        with k.loop(first - first % k.lanes, stop, k.lanes) as key:
            source, columns = self._source.key_columns(key), self.key_columns(key)
            upcoming = self._source.upcoming(key)
            with k.loop(self._key_size) as component:
                for memory in upcoming:
                    memory.prefetch(component, level=2)
                columns[component, i] = source[component, i]
        with self._source.value_runs(first, stop) as run, k.loop(run.length) as key:
            self._copy_value(run.first + key, run.values.at(key))
