"""All that differs between Linux, macOS and Windows. Nothing here imports PyTorch.

Outside this package, ruff refuses the names that ask which system this is, or that one of them
lacks. pyproject.toml lists those.
"""

import sys

NAME = sys.platform
"""For keys and reports. Code that would branch on it belongs in this package."""
