"""spconv's names for its algorithms."""

from enum import Enum


class ConvAlgo(Enum):
    """Layers accept any of these, and run the same kernel."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2
