"""A drop-in for the `spconv` package. Its layers are in `pytorch`."""

from braze.sparse.spconv import constants
from braze.sparse.spconv.core import ConvAlgo

__all__ = ["SPCONV_VERSION_NUMBERS", "ConvAlgo", "constants"]

# The release whose interface this is. Libraries choose their code paths by it.
__version__ = "2.3.8"
SPCONV_VERSION_NUMBERS = [int(part) for part in __version__.split(".")]
