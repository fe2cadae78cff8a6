"""TRELLIS's image-to-3D pipeline on the CPU, and an export that needs no CUDA renderer.

Each name loads on first use: importing TRELLIS must not need the export's packages.
"""

import importlib
from typing import TYPE_CHECKING

from braze.trellis.extra import needs_extra

__all__ = ["accelerate", "render_preview", "to_glb"]

_HOMES = {"accelerate": "models", "render_preview": "preview", "to_glb": "export"}

if TYPE_CHECKING:
    from braze.trellis.export import to_glb
    from braze.trellis.models import accelerate
    from braze.trellis.preview import render_preview
else:  # Hidden from type checkers, which would otherwise accept any name.

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'braze.trellis' has no attribute {name!r}")
        with needs_extra():
            return getattr(importlib.import_module(f"braze.trellis.{_HOMES[name]}"), name)
