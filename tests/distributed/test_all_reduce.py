"""`braze.distributed.all_reduce` on real processes, against sums made in one."""

import contextlib
import gc
import os
import signal
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from braze import errors, ops, runtime, settings
from braze.conformance import collective, run_case
from braze.distributed import all_reduce
from braze.distributed.reducers import Finish, reducer_for
from tests.distributed.crew import Crew

SHAPES = [(), (0,), (1,), (512,), (3, 77), (40_001,), (5, 7, 9001)]


def part(rank, shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(100 * seed + rank)
    return (torch.randn(shape, generator=generator) * 10**rank).to(dtype)


def total(shape, dtype=torch.float32, seed=0, ranks=None, through=torch.float32):
    """In the order of the ranks."""
    ranks = ranks or range(dist.get_world_size())
    return sum(part(rank, shape, dtype, seed).to(through) for rank in ranks).to(dtype)


@contextlib.contextmanager
def fresh_group(**values):
    """A group with these settings, and a spy on `torch.distributed.all_reduce`."""
    group = dist.new_group()
    with settings.override(**values), mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce):
        yield group
    dist.destroy_process_group(group)


def summed(shape, group=None, dtype=torch.float32, seed=0):
    tensor = part(dist.get_rank(), shape, dtype, seed)
    all_reduce(tensor, group)
    return tensor


@pytest.mark.parametrize("case", collective.CASES, ids=str)
def test_the_kernel_matches_the_reference(case):
    assert run_case(case, "cpu").passed


def sums_are_exact(values):
    with fresh_group(**values) as group:
        for seed in range(3):  # The later ones replay.
            for shape in SHAPES:
                for dtype in (torch.float32, torch.bfloat16, torch.float16):
                    assert summed(shape, group, dtype, seed).equal(total(shape, dtype, seed))
        assert not dist.all_reduce.called


@pytest.mark.parametrize(
    ("size", "values"),
    [(2, {}), (4, {}), (2, {"comm_shm_size": "9KiB"}), (2, {"backend": "reference"})],
)
def test_every_rank_gets_the_same_bits(on_ranks, size, values):
    on_ranks(size, sums_are_exact, values)


def any_tensor_is_summed():
    rank, shape = dist.get_rank(), (6, 50)
    for _ in range(2):
        for view in (lambda x: x.T, lambda x: x[:, ::2], lambda x: x[1:4, 3:20]):
            tensor, expected = part(rank, shape), part(rank, shape)
            all_reduce(view(tensor))
            view(expected).copy_(view(total(shape)))
            assert tensor.equal(expected)
        with torch.inference_mode():
            inside, outside = summed((33,)), part(rank, (33,))
        all_reduce(outside)
        parameter = torch.nn.Parameter(part(rank, (33,)))
        all_reduce(parameter)
        assert all(each.equal(total((33,))) for each in (inside, outside, parameter))
    for dtype in (torch.int64, torch.float64):
        assert summed(shape, dtype=dtype).equal(total(shape, dtype, through=dtype))
    with pytest.raises(errors.ArgumentError, match="repeat"):
        all_reduce(torch.ones(1).expand(33))


def test_strides_modes_and_other_dtypes(on_ranks):
    on_ranks(2, any_tensor_is_summed)


def subgroups_are_apart():
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    own = dist.get_rank() % 2
    assert summed((99,), groups[own]).equal(total((99,), ranks=[own, own + 2]))
    with pytest.raises(errors.ArgumentError, match="holds this rank"):
        summed((99,), groups[1 - own])


def test_subgroups(on_ranks):
    on_ranks(4, subgroups_are_apart)


def test_without_a_process_group():
    with pytest.raises(errors.StateError, match="init_process_group"):
        all_reduce(torch.ones(3))
    with pytest.raises(errors.ArgumentTypeError, match="list"):
        all_reduce([1.0])


def fused_sums_replay(values, in_kernel):
    rank, shape = dist.get_rank(), (9, 131)
    norm = ops.RmsNorm(part(0, (131,)), 1e-3)
    with fresh_group(**values) as group, torch.inference_mode():
        reducer = reducer_for(group, torch.device("cpu"))
        x, hidden = torch.zeros(2, *shape)
        with runtime.record() as graph:
            reducer.begin(x[:4], Finish(hidden[:4], hidden[:4], norm, 0.5))()
            reducer.reduce(x[4:], Finish(hidden[4:], hidden[4:], norm, 0.5))
        assert (len(graph._segments) == 1) == in_kernel
        for seed in range(3):
            x.copy_(part(rank, shape, seed=seed))
            expected = hidden + torch.rms_norm(total(shape, seed=seed), (131,), *norm) / 2
            graph.replay()
            assert hidden.allclose(expected, atol=1e-5)
        reducer.check()


@pytest.mark.parametrize(("values", "in_kernel"), [({}, True), ({"fused_allreduce": 0}, False)])
def test_residual_and_norm_in_a_graph(on_ranks, values, in_kernel):
    on_ranks(2, fused_sums_replay, values, in_kernel)


def uses_torch(values):
    with fresh_group(**values) as group:
        assert summed((70,), group).allclose(total((70,)), atol=1e-3)
        return dist.all_reduce.called


@pytest.mark.parametrize(
    ("size", "values", "expected"),
    [
        (2, {"fused_allreduce": 1}, True),
        (2, {"fused_allreduce": 2}, False),
        (4, {"fused_allreduce": 2}, True),
        (2, {"host_allreduce": True}, True),
    ],
)
def test_settings_choose_the_path(on_ranks, size, values, expected):
    assert on_ranks(size, uses_torch, values) == [expected] * size


def on_two_hosts():
    with mock.patch("braze.system.host.identity", return_value=str(dist.get_rank())):
        return uses_torch({})


def test_ranks_on_different_hosts_share_no_memory(on_ranks):
    assert on_ranks(2, on_two_hosts) == [True, True]


def half_sums(values):
    with fresh_group(**values) as group:
        tensor = torch.full((40,), 1.0 if dist.get_rank() else 256.0, dtype=torch.bfloat16)
        all_reduce(tensor, group)
        sent = dist.all_reduce.call_args.args[0].dtype if dist.all_reduce.called else None
        return tensor[0].item(), sent


def test_half_precision_is_summed_in_fp32_unless_switched_off(on_ranks):
    """In bfloat16, 256 + 1 is 256; the true sum of 259 rounds to 260."""
    assert on_ranks(4, half_sums, {}) == [(260, None)] * 4
    assert on_ranks(4, half_sums, {"fp32_allreduce": False}) == [(256, None)] * 4
    assert on_ranks(4, half_sums, {"host_allreduce": True}) == [(260, torch.float32)] * 4
    narrow = on_ranks(4, half_sums, {"host_allreduce": True, "fp32_allreduce": False})
    assert {sent for _, sent in narrow} == {torch.bfloat16}


def shared_bytes():
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "/dev/shm/#" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def segment_is_sized_and_freed():
    gc.collect()
    before, names = shared_bytes(), set(Path("/dev/shm").iterdir())
    with fresh_group(comm_shm_size="1MiB") as group:
        summed((9,), group)
        assert 1 <= (shared_bytes() - before) / 2**20 < 1.01
        assert set(Path("/dev/shm").iterdir()) <= names
    del group
    gc.collect()
    assert shared_bytes() == before


def test_the_segment_has_no_name_and_goes_with_its_group(on_ranks):
    on_ranks(2, segment_is_sized_and_freed)


def falls_back():
    full = OSError(28, "No space left on device")
    with (
        mock.patch.object(os, "posix_fallocate", side_effect=full),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        assert uses_torch({})
        assert uses_torch({})
    return [str(each.message) for each in caught]


def test_a_full_dev_shm_falls_back_with_one_warning(on_ranks):
    for [warning] in on_ranks(2, falls_back):
        assert "No space left" in warning


def sizes_differ():
    with fresh_group() as group:
        for _ in range(2):
            with pytest.raises(errors.RankError, match=f"rank {1 - dist.get_rank()} gave a tensor"):
                summed((10 + dist.get_rank(),), group)


def test_different_sizes_are_an_error(on_ranks):
    on_ranks(2, sizes_differ)


def abort_ends_the_wait():
    with fresh_group() as group:
        tensor = torch.ones(5)
        with runtime.record() as graph:
            all_reduce(tensor, group)
        if dist.get_rank() == 0:
            threading.Timer(0.1, graph.abort).start()
            with pytest.raises(errors.StateError, match="aborted"):
                graph.replay()
        dist.barrier()
        if dist.get_rank() == 1:
            all_reduce(tensor, group)  # Rank 0 had posted its part of this one.
        with pytest.raises(errors.RankError, match="rank 0 had its launch graph aborted"):
            all_reduce(tensor, group)


def test_an_aborted_graph_stops_waiting(on_ranks):
    on_ranks(2, abort_ends_the_wait)


def lose_last_rank(number, values):
    with settings.override(**values):
        summed((9,))
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), number)
    start = time.monotonic()
    with pytest.raises(errors.RankError) as caught:
        summed((9,))
    return str(caught.value), time.monotonic() - start


@pytest.mark.parametrize(
    ("number", "values", "message"),
    [
        (signal.SIGKILL, {}, "rank 1 has ended"),
        (signal.SIGSTOP, {"comm_timeout": 2}, "rank 1 was silent for 2 s"),
        (signal.SIGSTOP, {"comm_timeout": 2, "host_allreduce": True}, "with rank 1 failed"),
    ],
)
def test_a_lost_rank_is_named(number, values, message):
    with Crew(2) as crew:
        crew.start(lose_last_rank, number, values)
        error, seconds = crew.result(0)
    assert message in error
    assert seconds < 10


def sums_replay(values):
    with fresh_group(**values) as group:
        tensor = torch.zeros(9, 131)
        with runtime.record() as graph:
            all_reduce(tensor, group)
        for seed in range(3):
            tensor.copy_(part(dist.get_rank(), tensor.shape, seed=seed))
            graph.replay()
            assert tensor.equal(total(tensor.shape, seed=seed))
        return dist.all_reduce.call_count


@pytest.mark.parametrize(("values", "torch_sums"), [({}, 0), ({"fused_allreduce": 0}, 4)])
def test_a_launch_graph_replays_it(on_ranks, values, torch_sums):
    assert on_ranks(2, sums_replay, values) == [torch_sums] * 2


def hops_to_gloo():
    dist.Backend.register_backend("relay", dist.ProcessGroupGloo, devices=["cpu"])
    group = dist.new_group(backend="relay")  # As a vendor's would be.
    with fresh_group(host_allreduce=True):
        assert summed((70,), group).equal(total((70,)))
        return dist.get_backend(dist.all_reduce.call_args.kwargs["group"])


def test_the_host_path_takes_gloo_whatever_the_group_has():
    with Crew(2) as crew:
        assert crew.run(hops_to_gloo) == ["gloo"] * 2
