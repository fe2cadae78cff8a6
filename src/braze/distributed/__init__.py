"""A fast path for `torch.distributed` inside one host."""

from braze.distributed.collectives import all_reduce

__all__ = ["all_reduce"]
