"""What every backend shares: the protocol, the operator calls and the packed-weight types."""

from braze.backends.base.backend import Backend
from braze.backends.base.formats import WeightFormat
from braze.backends.base.quantized import QuantizedMatrix
from braze.backends.base.weights import PackedWeight, StoredWeight

__all__ = ["Backend", "PackedWeight", "QuantizedMatrix", "StoredWeight", "WeightFormat"]
