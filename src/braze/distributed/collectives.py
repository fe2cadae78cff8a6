"""The public all-reduce."""

import weakref

import torch.distributed as dist
from torch import Tensor

from braze.distributed.groups import world
from braze.distributed.reducers import Reducer, reducer_for
from braze.errors import ArgumentError, ArgumentTypeError

# By whether the tensor is on the CPU. A group's shared memory goes when the group does.
_reducers: dict[bool, weakref.WeakKeyDictionary[dist.ProcessGroup, Reducer]] = {
    on_cpu: weakref.WeakKeyDictionary() for on_cpu in (False, True)
}


def all_reduce(tensor: Tensor, group: dist.ProcessGroup | None = None) -> None:
    """Replace `tensor` by its sum over the ranks of `group`, which by default are all of them.

    Every rank of the group must call this with a tensor of the same size and dtype. CPU tensors
    of float32, float16 and bfloat16 go through shared memory if the ranks are on one host, and
    all else through `torch.distributed`. The first call on a group fixes its settings.
    """
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(f"tensor must be a tensor, not {type(tensor).__name__}")
    if group is None:
        group = world()
    elif not isinstance(group, dist.ProcessGroup):
        raise ArgumentError(f"group must be a process group that holds this rank, not {group!r}")
    known = _reducers[tensor.is_cpu]
    reducer = known.get(group)
    if reducer is None:
        reducer = known[group] = reducer_for(group, tensor.device)
    reducer.sum_in_place(tensor.detach() if tensor.requires_grad else tensor)
