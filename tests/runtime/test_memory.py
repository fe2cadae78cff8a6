"""Buffers are aligned and disjoint, cost only what is touched, and are given back."""

import itertools
import mmap
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from braze.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError
from braze.runtime import memory
from braze.runtime.memory import HUGE_PAGE, Arena, allocate, allocate_resident

MIB = 2**20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's accounting")


@pytest.fixture(autouse=True)
def _fresh_chunk():
    memory._chunks.reset()


def resident():
    return psutil.Process().memory_info().rss


def flags_at(address):
    pattern = r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags: (.*?)$"
    regions = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.MULTILINE | re.DOTALL)
    return next(f.split() for start, end, f in regions if int(start, 16) <= address < int(end, 16))


def assert_disjoint(tensors):
    for low, high in itertools.pairwise(sorted(tensors, key=torch.Tensor.data_ptr)):
        assert low.data_ptr() + low.nbytes <= high.data_ptr()


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(), (0, 5), (3, 7), (HUGE_PAGE,), (3, MIB + 1)])
def test_allocate_gives_an_aligned_writable_tensor(shape, dtype):
    tensor = allocate(shape, dtype)
    assert (tensor.shape, tensor.dtype, tensor.is_contiguous()) == (shape, dtype, True)
    assert tensor.data_ptr() % (HUGE_PAGE if tensor.nbytes >= HUGE_PAGE else 64) == 0
    assert torch.equal(tensor.fill_(3), torch.full(shape, 3, dtype=dtype))


@linux_only
def test_only_touched_memory_is_resident_and_it_goes_with_the_last_view():
    before = resident()
    tensor = allocate((512, MIB), torch.uint8)
    assert resident() - before < 8 * MIB
    view = tensor[:64].fill_(1)
    del tensor
    assert 56 * MIB < resident() - before < 80 * MIB
    assert view[-1, -1] == 1
    del view
    assert resident() - before < 16 * MIB


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages"
)
def test_big_buffers_and_small_weights_ask_for_huge_pages():
    for tensor in [allocate((4, MIB), torch.uint8), allocate_resident(300_000)]:
        assert "hg" in flags_at(tensor.data_ptr())


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_writes_to_its_own_copy():
    array = allocate((HUGE_PAGE,), torch.uint8).numpy()
    array[0] = 1
    if (child := os.fork()) == 0:
        array[0] = 2
        os._exit(0)
    os.waitpid(child, 0)
    assert array[0] == 1


@pytest.mark.parametrize("nbytes", [2**60, 2**70])
def test_an_impossible_size_is_out_of_memory(nbytes):
    with pytest.raises(OutOfMemoryError, match=f"{nbytes:,} bytes"):
        allocate((nbytes,), torch.uint8)
    with pytest.raises(OutOfMemoryError, match=f"{nbytes:,} bytes"):
        allocate_resident(nbytes)


@pytest.mark.parametrize(
    ("shape", "dtype", "named"),
    [(1024, torch.uint8, "1024"), ((2.5,), torch.uint8, "2.5"), ((4,), "float32", "'float32'")],
)
def test_a_wrong_kind_of_shape_or_dtype_is_named(shape, dtype, named):
    with pytest.raises(ArgumentTypeError, match=f"not .?{named}"):
        allocate(shape, dtype)


def test_negative_sizes_are_refused():
    with pytest.raises(ArgumentError, match=r"\(-2, -3\)"):
        allocate((-2, -3), torch.uint8)
    with pytest.raises(ArgumentError, match="-1"):
        allocate_resident(-1)
    with pytest.raises(ArgumentError, match="-1"):
        Arena(64).take((-1,), torch.uint8)


def test_resident_pieces_follow_each_other_page_by_page():
    sizes = [1, mmap.PAGESIZE, 300_001, 2 * MIB, 7]
    pieces = [allocate_resident(size) for size in sizes]
    assert [piece.numel() for piece in pieces] == sizes
    assert pieces[0].data_ptr() % HUGE_PAGE == 0
    for low, high in itertools.pairwise(pieces):
        assert high.data_ptr() % mmap.PAGESIZE == 0
        assert 0 <= high.data_ptr() - low.data_ptr() - low.nbytes < mmap.PAGESIZE
    assert allocate_resident(0).numel() == 0


@linux_only
def test_a_models_weights_cost_their_size_and_are_freed():
    before = resident()
    pieces = [allocate_resident(size).fill_(1) for size in [300_000, 900_000, 2_000_000] * 40]
    assert_disjoint(pieces)
    assert resident() - before < sum(piece.nbytes for piece in pieces) + 12 * MIB
    del pieces
    assert resident() - before < 12 * MIB


def test_threads_get_disjoint_pieces():
    with ThreadPoolExecutor(8) as pool:
        assert_disjoint(list(pool.map(allocate_resident, range(100_000, 900_000, 1000))))


def test_an_arena_gives_aligned_disjoint_tensors_and_the_same_again_after_reset():
    arena = Arena(4096)
    wanted = [((3,), torch.int8), ((5, 7), torch.float32), ((), torch.int64), ((9,), torch.half)]
    first = [arena.take(*request) for request in wanted]
    assert [(tensor.shape, tensor.dtype) for tensor in first] == wanted
    assert all(tensor.data_ptr() % 64 == 0 for tensor in first)
    assert_disjoint(first)
    arena.reset()
    assert [arena.take(*request).data_ptr() for request in wanted] == [t.data_ptr() for t in first]


def test_a_full_arena_says_so_and_loses_nothing():
    arena = Arena(130)
    arena.take((1,), torch.uint8)
    with pytest.raises(OutOfMemoryError, match="needs 68 bytes, and 66 of 130 are left"):
        arena.take((17,), torch.float32)
    assert arena.take((66,), torch.uint8).numel() == 66
    assert arena.take((0, 4), torch.float32).shape == (0, 4)


def test_on_several_numa_nodes_weights_do_not_share_huge_pages(monkeypatch):
    monkeypatch.setattr("braze.runtime.memory.processor", lambda: SimpleNamespace(numa_nodes=2))
    first, second = (allocate_resident(5000).fill_(7) for _ in range(2))
    assert abs(second.data_ptr() - first.data_ptr()) >= 2 << 20
    assert first.sum() == second.sum() == 7 * 5000
