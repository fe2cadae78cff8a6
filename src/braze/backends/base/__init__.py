"""What every backend shares: the protocol, the operator calls and the packed-weight types."""

from braze.backends.base.backend import Backend
from braze.backends.base.weights import PackedWeight, WeightFormat

__all__ = ["Backend", "PackedWeight", "WeightFormat"]
