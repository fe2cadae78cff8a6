"""Each operator in plain PyTorch: the oracle, the gradient path, and the fallback anywhere."""

from braze.backends.reference.backend import ReferenceBackend, compute

__all__ = ["ReferenceBackend", "compute"]
