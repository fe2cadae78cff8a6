"""Neighbour maps, from a hash table of bricks: small dense cubes, made where there are voxels.

Neighbours mostly share a brick, so look-ups stay in cache, and their branches are predictable.
"""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor

from braze.backends.base import sparse_calls as calls
from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.language import Array, Kernel, Lanes, Value, Var, minimum, where
from braze.backends.cpu.launch import kernel

_CELL_BITS = 6
_CELLS = 1 << _CELL_BITS
# 2**64 over the golden ratio, as an int64. The high bits of a product with it are well mixed.
_MIXER = -0x61C8864680B583EB
_BLOCK_SITES = 512


class Bricks(NamedTuple):
    """Brick 0 holds no voxel. It marks a free slot, and so answers for every absent brick."""

    slots: Array
    keys: Array
    cells: Array

    def rows(self, brick: Value) -> Array:
        """The row of the voxel in each cell of a brick, or -1."""
        return self.cells.view(torch.int32, self.cells.shape[0], _CELLS).at(brick)

    def find(self, k: Kernel, key: Value) -> Value:
        """The slot that holds the brick with this key, or else the free one where it belongs."""
        last = self.slots.size(0) - 1
        slot = Var((key * _MIXER >> 32) & last)

        def is_another() -> Value:
            brick = self.slots[slot.value]
            return (brick != 0) & (self.keys[brick] != key)

        with k.repeat(is_another):
            slot.value = (slot.value + 1) & last
        return slot.value

    def fill(self, k: Kernel, coords: Array, axes: int, axis_bits: Value) -> None:
        for i in k.vectors(self.slots.size(0)):
            self.slots[i] = 0
        bricks = Var(0)

        def add_brick(key: Value | int) -> None:
            self.keys[bricks.value] = key
            self.rows(bricks.value)[Lanes(0, _CELLS)] = -1
            bricks.value += 1

        add_brick(0)
        with k.loop(coords.size(0)) as done:
            row = coords.size(0) - 1 - done  # Backwards, so that the first of two equals stays.
            key, cell = _locate(_voxel(coords.at(row), axes), axis_bits)
            slot = self.find(k, key)
            with k.when(self.slots[slot] == 0):
                self.slots[slot] = bricks.value
                add_brick(key)
            self.rows(self.slots[slot])[cell] = row


def _voxel(row: Array, axes: int) -> list[Value]:
    return [row[column].to(torch.int64) for column in range(1 + axes)]


def _locate(voxel: Sequence[Value], axis_bits: Value) -> tuple[Value, Value]:
    """The key of a voxel's brick, and its cell there. The axes share the cell's bits evenly."""
    key, *place = voxel
    cell = key & 0
    for number, axis in enumerate(place):
        edge_bits = (_CELL_BITS + number) // len(place)
        key = (key << axis_bits) + (axis >> edge_bits)
        cell = (cell << edge_bits) + (axis & (1 << edge_bits) - 1)
    return key, cell


def launch(call: calls.NeighbourMap, outs: Sequence[Tensor]) -> None:
    most = len(call.coords) + 1
    table = (
        Workspace(torch.int32, (2 << most.bit_length(),)),
        Workspace(torch.int64, (most,)),
        Workspace(torch.int32, (most, _CELLS)),  # Only the bricks in use are ever touched.
    )
    arrays = call.coords, call.sites, call.offsets, outs[0]
    neighbour_map(*arrays, call.axis_bits, table, axes=call.offsets.shape[1])


@kernel
def neighbour_map(
    k: Kernel,
    coords: Array,
    sites: Array,
    offsets: Array,
    out: Array,
    axis_bits: Value,
    table: tuple[Array, ...],
    *,
    axes: int,
) -> None:
    """`out[tap, site]` is the row of `coords` at `sites[site] + offsets[tap]`, or -1."""
    bricks = Bricks(*table)
    with k.when(k.thread == 0):
        bricks.fill(k, coords, axes, axis_bits)
    k.barrier()
    with k.parallel((sites.size(0) + _BLOCK_SITES - 1) // _BLOCK_SITES, dynamic=True) as block:
        first = block * _BLOCK_SITES
        stop = minimum(first + _BLOCK_SITES, sites.size(0))
        with k.loop(offsets.size(0)) as tap:
            offset = [offsets[tap, axis].to(torch.int64) for axis in range(axes)]
            with k.loop(first, stop) as site:
                batch, *corner = _voxel(sites.at(site), axes)
                place = [start + step for start, step in zip(corner, offset, strict=True)]
                key, cell = _locate([batch, *place], axis_bits)
                row = bricks.rows(bricks.slots[bricks.find(k, key)])[cell]
                out[tap, site] = where(reduce(or_, place) >> axis_bits == 0, row, -1)
