from trellis.modules import sparse, transformer

__all__ = ["sparse", "transformer"]
