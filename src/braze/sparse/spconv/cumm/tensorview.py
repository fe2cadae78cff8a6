"""PyTorch's tensors serve as cumm's: both come `from_numpy`, and go back by `numpy()`."""

from torch import Tensor, from_numpy

__all__ = ["Tensor", "from_numpy"]
