"""The device runtime on the CPU. tests/devices has it on a vendor's devices."""

import pytest
import torch

from braze import runtime, settings
from braze.errors import ArgumentError, ArgumentTypeError, DeviceError


@pytest.mark.parametrize("alignment", [1, 64, 4096, 1 << 22])
@pytest.mark.parametrize("shape", [(), (0, 3), (7, 5), (3, 1 << 20)])
def test_an_allocation_is_aligned_and_can_be_filled(shape, alignment):
    tensor = runtime.allocate(shape, torch.float16, "cpu", alignment=alignment)
    runtime.fill(tensor, 2.5)
    assert tensor.data_ptr() % alignment == 0
    assert torch.equal(tensor, torch.full(shape, 2.5, dtype=torch.float16))


def test_usage_follows_what_is_touched():
    before = runtime.memory_usage("cpu")
    tensor = runtime.allocate((64 << 20,), torch.uint8, "cpu")
    runtime.fill(tensor, 1)
    assert runtime.memory_usage("cpu").used - before.used > 32 << 20
    assert 0 < before.free <= before.total


def test_a_copy_takes_any_strides_but_never_broadcasts_or_casts():
    source, destination = torch.randn(3, 4), torch.zeros(4, 3)
    runtime.copy(source.T, destination)
    assert torch.equal(destination, source.T)
    for wrong in (source[0, :3], source.T.double()):
        with pytest.raises(ArgumentError, match=r"destination is \[4, 3\] of torch.float32"):
            runtime.copy(wrong, destination)


def test_a_seed_gives_the_draws_of_pytorchs():
    runtime.seed(3, "cpu")
    assert torch.equal(torch.rand(5), torch.rand(5, generator=torch.Generator().manual_seed(3)))


def test_a_cpu_grid_has_a_block_for_each_thread():
    with settings.override(compute_units=1):
        assert [runtime.grid(items, "cpu") for items in (0, 1000)] == [(0, 1), (1, 1)]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: runtime.allocate((1,), torch.int8, alignment=48), ArgumentError, "power of two"),
        (lambda: runtime.fill([0], 1), ArgumentTypeError, "not list"),
        (lambda: runtime.fill(torch.zeros(1, dtype=torch.int8), 999), DeviceError, "overflow"),
        (lambda: runtime.seed(-1), ArgumentError, "not -1"),
        (lambda: runtime.grid(-1), ArgumentError, "at least 0"),
        (lambda: runtime.synchronize("cuda:99"), DeviceError, "Present: cpu"),
        (lambda: runtime.properties(torch.device("cuda:99")), DeviceError, "Present: cpu"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
