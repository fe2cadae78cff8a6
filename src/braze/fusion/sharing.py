"""Memory that may be written behind PyTorch's back, so that reading it cannot be put off."""

from torch import Tensor, nn

# On the storage, which every view shares and whose attributes last as long as its memory.
_LENT = "_braze_is_lent"


def lend(tensor: Tensor) -> None:
    """Note that the program now has another way to the tensor's memory."""
    if type(tensor) is Tensor:
        setattr(tensor.untyped_storage(), _LENT, True)


def is_shared(tensor: Tensor) -> bool:
    """Whether something other than PyTorch may write to the tensor. Parameters are trusted."""
    storage = tensor.untyped_storage()
    if storage.resizable() and not hasattr(storage, _LENT):
        return False
    return type(tensor) is not nn.Parameter and type(tensor._base) is not nn.Parameter
