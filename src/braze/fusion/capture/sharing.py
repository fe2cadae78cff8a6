"""Memory that something other than PyTorch can write to, so that reading it cannot be deferred."""

from torch import Tensor, UntypedStorage, nn

from braze.system.memory import is_in_private_file

# Attributes of the storage, which every view shares and which lasts as long as its memory.
_IS_EXPORTED = "_braze_is_exported"
_IS_MAPPED = "_braze_is_mapped"


def mark_exported(tensor: Tensor) -> None:
    """Note that the program has taken the tensor's pointer, storage or DLPack capsule."""
    if type(tensor) in (Tensor, nn.Parameter):
        setattr(tensor.untyped_storage(), _IS_EXPORTED, True)


def is_parameter(tensor: Tensor) -> bool:
    """Whether it is a parameter, or a view of one."""
    return type(tensor) is nn.Parameter or type(tensor._base) is nn.Parameter


def is_shared(tensor: Tensor, storage: UntypedStorage) -> bool:
    """Whether NumPy, another process or the holder of a pointer may write to the tensor."""
    if hasattr(storage, _IS_EXPORTED) or (tensor.is_cpu and storage.is_shared()):
        return True
    # A storage is not resizable if it is borrowed, or has been given to NumPy. Weights that were
    # mapped from a checkpoint are borrowed too, but from nothing that writes.
    return not storage.resizable() and (not is_parameter(tensor) or _is_mapped(storage) is False)


def has_unknown_owner(storage: UntypedStorage) -> bool:
    """Whether it is borrowed, and the system does not say if from a checkpoint or from NumPy."""
    return not storage.resizable() and _is_mapped(storage) is None


def _is_mapped(storage: UntypedStorage) -> bool | None:
    """Whether the memory is a private mapping of a file. Only Linux can tell."""
    if not hasattr(storage, _IS_MAPPED):
        setattr(storage, _IS_MAPPED, is_in_private_file(storage.data_ptr()))
    answer: bool | None = getattr(storage, _IS_MAPPED)
    return answer
