"""The two ways to sum over a group: in shared memory, and through `torch.distributed`."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from braze import ops, settings
from braze.distributed import groups, segment, topology
from braze.errors import ArgumentError, RankError, warn_once
from braze.ops import collective, layout
from braze.ops.collective import BLAME, DTYPES, Exchange, Failure, Phase, Word
from braze.ops.scaling import scaled_sum
from braze.runtime.graph import LaunchGraph, is_recording, record, submit_on_host
from braze.runtime.processor import compute_units
from braze.system.memory import HAS_UNNAMED_FILES

_SPINS = 2000  # About 50 microseconds.
# Up to here, copying through a buffer whose launch is recorded beats launching afresh.
_STAGED_BYTES = 128 << 10
_MOST_STAGED = 64
_BYTES_PER_THREAD = 512 << 10


class Finish(NamedTuple):
    """What becomes of a sum: `out = residual + scale * norm(sum)`."""

    out: Tensor
    residual: Tensor | None = None
    norm: ops.RmsNorm | None = None
    scale: float = 1.0


class Reducer(ABC):
    """Sums matrices over a group, in steps that a launch graph can record.

    A matrix is overwritten only if its `Finish` has a residual, or names it as `out`.
    """

    @abstractmethod
    def begin(self, x: Tensor, finish: Finish) -> Callable[[], object]:
        """Start a sum. Call the result to end it, before starting another."""

    def reduce(self, x: Tensor, finish: Finish) -> None:
        self.begin(x, finish)()

    @abstractmethod
    def sum_in_place(self, tensor: Tensor) -> None:
        """Sum a tensor of any shape and dtype, and raise if that failed."""

    @abstractmethod
    def check(self) -> None:
        """Raise if any sum so far has failed."""


def reducer_for(group: dist.ProcessGroup, device: torch.device) -> Reducer:
    """The fastest that the settings and the ranks' places allow. All ranks call this together."""
    current = settings.current()
    if current.host_allreduce:
        return TorchReducer(groups.host_group(group, groups.comm_timeout()), torch.device("cpu"))
    general = TorchReducer(group, device)
    if device.type != "cpu" or group.size() == 1:
        return general
    limit = current.fused_allreduce
    wanted = HAS_UNNAMED_FILES and (limit is None or group.size() <= limit)
    with general.blame():
        views = groups.gather((wanted, topology.locate(device), compute_units()), group)
        wishes, places, threads = zip(*views, strict=True)
        if not all(wishes) or len(topology.linked_groups(topology.links(places))) > 1:
            return general
        try:
            control, slots = segment.share(group, int(current.comm_shm_size))
        except OSError as error:
            warn_once(f"no shared memory for the all-reduce ({error}); using torch.distributed")
            return general
    cpus = len(frozenset().union(*(place.cpus for place in places)))
    spins = _SPINS if len(places) <= cpus else 0
    exchange = Exchange(control, slots, group.rank(), current.comm_timeout, spins)
    # Ranks that each count all cores as their own would only get in each other's way.
    own_threads = compute_units() if sum(threads) <= cpus else max(cpus // len(places), 1)
    return SharedReducer(exchange, general, min(own_threads, compute_units()))


class TorchReducer(Reducer):
    """Sums on `device`, between a graph's native segments."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.ranks: list[int] = dist.get_process_group_ranks(group)
        self._group = weakref.ref(group)  # Its reducer must not keep a destroyed group alive.
        self._on_host = device.type == "cpu"
        self._wide = settings.current().fp32_allreduce
        self._timeout = groups.comm_timeout()

    def begin(self, x: Tensor, finish: Finish) -> Callable[[], object]:
        out, residual, norm, scale = finish
        total = out if residual is None else x
        is_half = x.dtype in (torch.float16, torch.bfloat16)
        dtype = torch.float32 if is_half and self._wide else x.dtype
        device = torch.device("cpu") if self._on_host else x.device
        pending: list[tuple[Tensor, dist.Work]] = []

        def start() -> None:
            staged = x.to(device, dtype, copy=total is not x).contiguous()
            with self.blame():
                pending.append(
                    (staged, dist.all_reduce(staged, group=self._group(), async_op=True))
                )

        def wait() -> None:
            staged, work = pending.pop()
            with self.blame():
                # On a device, a wait without a deadline only orders the streams.
                work.wait(*[self._timeout] * self._on_host)
            if staged is not total:
                total.copy_(staged)

        def end() -> None:
            submit_on_host("all_reduce", wait)
            if norm is not None:
                ops.rms_norm(total, *norm, out=total)
            if residual is not None or scale != 1:
                scaled_sum(total, scale, residual, out=out)

        submit_on_host("all_reduce", start)
        return end

    def sum_in_place(self, tensor: Tensor) -> None:
        _check_writable(tensor)
        with torch.inference_mode(tensor.is_inference()):
            self.reduce(tensor, Finish(tensor))

    def check(self) -> None:
        """A failure has raised already."""

    @contextmanager
    def blame(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            others = ", ".join(str(rank) for rank in self.ranks if rank != dist.get_rank())
            raise RankError(f"the all-reduce with rank {others} failed: {error}") from error


class SharedReducer(Reducer):
    """Sums inside a kernel. `general` takes the dtypes that the kernel does not."""

    def __init__(self, exchange: Exchange, general: TorchReducer, threads: int) -> None:
        self._exchange, self._general, self._threads = exchange, general, threads
        self._settings = settings.current()
        self._failure = memoryview(exchange.control[exchange.rank, Word.FAILURE :].numpy().data)
        self._staged: dict[tuple[torch.Size, torch.dtype], tuple[Tensor, LaunchGraph]] = {}

    def begin(self, x: Tensor, finish: Finish) -> Callable[[], object]:
        if not self._exchange.holds(x):
            return partial(self.reduce, x, finish)
        self._launch(x, Finish(x), "post")
        return partial(self._launch, x, finish, "collect")

    def reduce(self, x: Tensor, finish: Finish) -> None:
        self._launch(x, finish, "both")

    def sum_in_place(self, tensor: Tensor) -> None:
        is_plain = tensor.layout is torch.strided and tensor.is_contiguous() and not is_recording()
        staged = self._staged.get((tensor.shape, tensor.dtype)) if is_plain else None
        if staged is None or (tensor.is_inference() and not torch.is_inference_mode_enabled()):
            self._sum_afresh(tensor, is_plain)
            return
        buffer, graph = staged
        buffer.copy_(tensor)
        graph.replay()
        if self._failure[0]:
            self.check()
        tensor.copy_(buffer)

    def check(self) -> None:
        if not self._failure[0]:
            return
        place, kind = divmod(self._failure[0], BLAME)
        reasons = {
            Failure.SILENT: f"was silent for {self._exchange.timeout:g} s (BRAZE_COMM_TIMEOUT)",
            Failure.GONE: "has ended",
            Failure.MISMATCH: "gave a tensor of another size or dtype",
            Failure.ABORTED: "had its launch graph aborted",
        }
        raise RankError(
            f"rank {self._general.ranks[place]} {reasons[Failure(kind)]}, "
            "so this group can no longer all-reduce"
        )

    def _sum_afresh(self, tensor: Tensor, is_plain: bool) -> None:
        if tensor.dtype not in DTYPES:
            self._general.sum_in_place(tensor)
            return
        _check_writable(tensor)
        threads = min(tensor.nbytes // _BYTES_PER_THREAD + 1, self._threads)
        own = self._settings.model_copy(update={"compute_units": threads})
        with settings.pinned(own):
            if is_plain and tensor.nbytes <= _STAGED_BYTES:
                self._stage(tensor)
                return
            flat = layout.dense(tensor, (1, tensor.numel()))
            self.reduce(flat, Finish(flat))
            submit_on_host("all_reduce", self.check)
            if flat.data_ptr() != tensor.data_ptr():
                with torch.inference_mode(tensor.is_inference()):
                    layout.copy(flat.view(tensor.shape), tensor)

    def _stage(self, tensor: Tensor) -> None:
        with torch.inference_mode(False):  # The buffer serves calls in either mode.
            buffer = tensor.clone()
            flat = buffer.view(1, tensor.numel())
        with record() as graph:
            self.reduce(flat, Finish(flat))
        self.check()
        with torch.inference_mode(tensor.is_inference()):
            tensor.copy_(buffer)
        self._staged[tensor.shape, tensor.dtype] = buffer, graph
        if len(self._staged) > _MOST_STAGED:
            del self._staged[next(iter(self._staged))]

    def _launch(self, x: Tensor, finish: Finish, phase: Phase) -> None:
        wide = self._settings.fp32_allreduce
        collective.all_reduce(x, self._exchange, wide=wide, phase=phase, **finish._asdict())


def _check_writable(tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested or layout.repeats_elements(tensor):
        raise ArgumentError("tensor must be dense, with strides that repeat no element")
