"""A small pipeline written for these tests, with TRELLIS's layout, layer names and habits.

Like TRELLIS it asks for CUDA and imports packages that are absent. It holds none of its code.
"""

from trellis import models, modules, pipelines

__all__ = ["models", "modules", "pipelines"]
