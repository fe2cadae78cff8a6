"""Working memory with a row for each token of a step."""

import torch

from braze.llm.limits import MAX_STEP_TOKENS
from braze.runtime.memory import allocate, allocate_resident


class Buffers:
    """Layers run one at a time, so those that ask for the same buffer by name share it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[tuple[str, tuple[int, int], torch.dtype], torch.Tensor] = {}

    def get(
        self, name: str, width: int, dtype: torch.dtype = torch.float32, rows: int = MAX_STEP_TOKENS
    ) -> torch.Tensor:
        """An uninitialised matrix. A step uses its first rows."""
        key = name, (rows, width), dtype
        if key not in self._buffers:
            size = rows * width * dtype.itemsize
            is_host = self.device.type == "cpu"  # There, small buffers share huge pages.
            memory = (
                allocate_resident(size) if is_host else allocate((size,), torch.uint8, self.device)
            )
            self._buffers[key] = memory.view(dtype).view(rows, width)
        return self._buffers[key]
