"""transformers' `Conv1D`, quantised. Import this only once transformers has been imported."""

import torch.nn.functional as F
from torch import Tensor
from transformers import pytorch_utils

from braze.nn.linear import QuantizedLayer
from braze.nn.weight import WeightView


class Conv1D(QuantizedLayer, pytorch_utils.Conv1D):  # type: ignore[misc,unused-ignore]
    """GPT-2's linear layer. Its weight stays [in, out], as checkpoints and adapters expect."""

    is_transposed = True

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        matrix = weight.transposed() if isinstance(weight, WeightView) else weight.t()
        return F.linear(x, matrix, self.bias)

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}{self._describe_format()})"
