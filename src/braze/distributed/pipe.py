"""Passing activations from one stage of a pipeline to the next."""

import torch
import torch.distributed as dist

from braze.errors import RankError


class Pipe:
    """Tensors travel through the memory of `device`, which the group's backend must serve."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self._device = group, device
        self._sending: tuple[dist.Work | None, torch.Tensor] | None = None

    def send(self, tensor: torch.Tensor, rank: int) -> None:
        """Returns once the tensor before has gone, so this stage can start its next batch."""
        try:
            if self._sending is not None and self._sending[0] is not None:
                self._sending[0].wait()
            staged = tensor.to(self._device, copy=True)
            self._sending = dist.isend(staged, rank, self._group), staged
        except RuntimeError as error:
            raise RankError(f"sending to rank {rank} failed: {error}") from error

    def receive(self, tensor: torch.Tensor, rank: int) -> None:
        is_direct = tensor.device == self._device
        staged = tensor if is_direct else torch.empty_like(tensor, device=self._device)
        try:
            dist.recv(staged, rank, self._group)
        except RuntimeError as error:
            raise RankError(f"receiving from rank {rank} failed: {error}") from error
        if not is_direct:
            tensor.copy_(staged)
