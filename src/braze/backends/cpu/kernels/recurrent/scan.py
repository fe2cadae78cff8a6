"""The gated delta rule and the Mamba-2 scan.

A state's columns do not depend on each other. A task takes a strip of one head's columns through
one sequence. The strip stays in L1, and each token passes over it once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from braze.backends.base.recurrent_calls import L2_NORM_EPS, Scan
from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.kernels.outer_product import Tile
from braze.backends.cpu.kernels.recurrent.sequences import Place, locate
from braze.backends.cpu.language import (
    Array,
    Kernel,
    Lanes,
    Value,
    Var,
    constant,
    fma,
    maths,
    maximum,
    minimum,
    where,
)
from braze.backends.cpu.language.kernel import CACHE_LINE
from braze.backends.cpu.launch import kernel
from braze.runtime.arithmetic import cdiv

# A smaller decay counts as 0. It would make subnormal numbers, which are slow on many processors.
_LEAST_LOG_DECAY = -60.0
_ROWS_AHEAD = 3


class Inputs(NamedTuple):
    query: Array
    key: Array
    value: Array
    dt: Array
    beta: Array | None
    dt_bias: Array
    rate: Array
    skip: Array | None
    dt_min: Value
    dt_max: Value


class Factors(NamedTuple):
    """What is worked out once for each token, and not by each task."""

    decays: Array  # [tokens, heads]
    strengths: Array  # of the update: Mamba's step, or the delta rule's sigmoid(beta)
    scales: Array  # [tokens, groups, 2]: what brings the delta rule's query and key to length


class Task(NamedTuple):
    place: Place
    head: Value
    column: Value  # the strip's first


def launch(call: Scan, outs: Sequence[Tensor]) -> None:
    (tokens, heads, value_size), (_, groups, key_size) = call.value.shape, call.key.shape
    shapes = (tokens, heads), (tokens, heads), (tokens, groups, 2)
    scan(
        Inputs(*(getattr(call, name) for name in Inputs._fields)),
        Factors(*(Workspace(torch.float32, shape) for shape in shapes)),  # type: ignore[arg-type]
        *(call.states, call.sequences, outs[0]),
        key_size=key_size,
        value_size=value_size,
    )


@kernel
def scan(
    k: Kernel,
    inputs: Inputs,
    factors: Factors,
    states: Array,
    sequences: tuple[Array, Array, Array],
    out: Array,
    *,
    key_size: int,
    value_size: int,
) -> None:
    """Tasks go by head first, so that threads share a long sequence among short ones evenly."""
    tokens, count = out.size(0), sequences[1].size(0)
    with k.parallel(tokens) as row:
        _write_factors(k, inputs, factors, row, key_size)
    k.barrier()

    width = min(k.target.tile_vectors, cdiv(value_size, k.lanes)) * k.lanes
    strips = cdiv(value_size, width)
    tasks = out.size(1) * count * strips
    scratch = k.scratch(torch.float32, key_size, width)

    def task_at(index: Value) -> Task:
        place = locate(k, sequences, index // strips % count, tokens, states.size(0))
        return Task(place, index // strips // count, index % strips * width)

    def strip_of(task: Task, page: Value) -> Array:
        whole = states.at(page, task.head).view(torch.float32, key_size, value_size)
        return whole.offset(0, task.column)

    with k.stealing(tasks, sliced=constant(True, torch.bool)) as index:
        task, following = task_at(index), task_at(minimum(index + 1, tasks - 1))
        first, stop, source, target = task.place
        end = None if value_size % width == 0 else value_size - task.column
        runs = [Lanes(start, k.lanes, end) for start in range(0, width, k.lanes)]
        with k.when(first < stop):
            with k.when(source < 0), k.loop(key_size) as n:
                for i in runs:
                    scratch[n, i] = 0.0
            state = _either(source < 0, scratch, strip_of(task, source))
            strip = _Strip(k, inputs, factors, out, task, runs, key_size)
            strip.start(first, state)
            with k.loop(first, stop - 1) as row:
                strip.advance(row, _either(row == first, state, scratch), scratch)
            strip.advance(
                stop - 1,
                _either(stop - 1 == first, state, scratch),
                strip_of(task, target),
                upcoming=strip_of(following, maximum(following.place.source, 0)),
            )


def _write_factors(k: Kernel, inputs: Inputs, factors: Factors, row: Value, key_size: int) -> None:
    for i in k.vectors(inputs.dt.size(1)):
        raw = inputs.dt[row, i] + inputs.dt_bias[i]
        softplus = maximum(raw, 0.0) + maths.log1p(maths.exp(-abs(raw)))
        step = minimum(maximum(softplus, inputs.dt_min), inputs.dt_max)
        exponent = step * inputs.rate[i]
        factors.decays[row, i] = where(exponent < _LEAST_LOG_DECAY, 0.0, maths.exp(exponent))
        beta = inputs.beta
        factors.strengths[row, i] = step if beta is None else maths.sigmoid(beta[row, i])
    if inputs.beta is not None:
        with k.loop(inputs.key.size(1)) as group:
            query, key = (each.at(row, group) for each in (inputs.query, inputs.key))
            factors.scales[row, group, 0] = key_size**-0.5 / _length(k, query, key_size)
            factors.scales[row, group, 1] = 1.0 / _length(k, key, key_size)


def _length(k: Kernel, vector: Array, size: int) -> Value:
    return (k.sum(size, lambda i: vector[i] * vector[i]) + L2_NORM_EPS).sqrt()


def _either(condition: Value, first: Array, second: Array) -> Array:
    """One of two float32 matrices, chosen at run time."""
    address = where(condition, first.address, second.address)
    stride = where(condition, first.strides[0], second.strides[0])
    return Array.dense(address, torch.float32, first.shape[0], stride)


class _Strip:
    """Writes the code that takes a strip through its tokens.

    The delta rule needs `key @ state` before it can update the state. Each pass sums that for the
    next token as it goes, in the order in which `start` does for the first.
    """

    def __init__(
        self,
        k: Kernel,
        inputs: Inputs,
        factors: Factors,
        out: Array,
        task: Task,
        runs: list[Lanes],
        key_size: int,
    ) -> None:
        self._k, self._inputs, self._factors, self._out = k, inputs, factors, out
        self._task, self._runs, self._key_size = task, runs, key_size
        self._group = task.head // (out.size(1) // inputs.key.size(1))
        self._is_delta = inputs.beta is not None
        self._recalled = [Var(constant(0, torch.float32, k.lanes)) for _ in runs]

    def start(self, row: Value, state: Array) -> None:
        if self._is_delta:
            sums = Tile(self._k, 1, len(self._runs))
            with self._k.loop(self._key_size) as n:
                sums.add([self._inputs.key[row, self._group, n]], [state[n, i] for i in self._runs])
            self._keep_recalled(sums, 0)

    def advance(self, row: Value, old: Array, new: Array, upcoming: Array | None = None) -> None:
        """Apply one token. The last one is given the `upcoming` task's strip, to prefetch."""
        k, inputs, runs, group = self._k, self._inputs, self._runs, self._group
        head, columns = self._task.head, [i + self._task.column for i in runs]
        values, decay = (
            [inputs.value[row, head, i] for i in columns],
            self._factors.decays[row, head],
        )
        updates = self._updates(row, values, decay)
        key, readers = inputs.key.at(row, group), [inputs.query.at(row, group)]
        if upcoming is None:
            self._prefetch_inputs(row + _ROWS_AHEAD)
            readers += [inputs.key.at(row + 1, group)] if self._is_delta else []
        sums = Tile(k, len(readers), len(runs))
        with k.loop(self._key_size) as n:
            if upcoming is not None:
                for column in range(0, len(runs) * k.lanes, CACHE_LINE // 4):
                    upcoming.prefetch(n, column, level=2)
            weight = key[n]
            state = [fma(decay, old[n, i], weight * x) for i, x in zip(runs, updates, strict=True)]
            for i, vector in zip(runs, state, strict=True):
                new[n, i] = vector
            sums.add([reader[n] for reader in readers], state)
        if len(readers) > 1:
            self._keep_recalled(sums, 1)
        for number, i in enumerate(columns):
            result = sums[0, number]
            if self._is_delta:
                result *= self._factors.scales[row, group, 0]
            if inputs.skip is not None:
                result = fma(inputs.skip[head], values[number], result)
            self._out[row, head, i] = result

    def _updates(self, row: Value, values: list[Value], decay: Value) -> list[Value]:
        """What the token adds to the state, for each unit of its key as given."""
        strength = self._factors.strengths[row, self._task.head]
        if not self._is_delta:
            return [strength * value for value in values]
        scale = self._factors.scales[row, self._group, 1]
        return [
            fma(recalled.value, -(decay * scale), value) * (strength * scale)
            for value, recalled in zip(values, self._recalled, strict=True)
        ]

    def _keep_recalled(self, sums: Tile, row: int) -> None:
        for number, recalled in enumerate(self._recalled):
            recalled.value = sums[row, number]

    def _prefetch_inputs(self, row: Value) -> None:
        """Rows lie too far apart for the processor to foresee."""
        inputs, (_, head, column) = self._inputs, self._task
        width = len(self._runs) * self._k.lanes
        spans = [(each.at(row, self._group), self._key_size) for each in (inputs.query, inputs.key)]
        spans += [
            (each.offset(0, 0, column).at(row, head), width) for each in (inputs.value, self._out)
        ]
        for array, size in spans:
            for start in range(0, size, CACHE_LINE // array.dtype.itemsize):
                array.prefetch(start)
