"""Making `trellis.modules.sparse` import this package."""

import importlib
import os
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

from braze.errors import StateError
from braze.sparse.switches import check_variables

_THEIRS = "trellis.modules.sparse"
_OURS = "braze.sparse"


def install() -> None:
    """From now on, `trellis.modules.sparse` is this package. Call it before importing TRELLIS.

    TRELLIS's dense layers need flash-attn unless `ATTN_BACKEND` says otherwise, so where neither
    is present, that variable is set to "sdpa".
    """
    check_variables()
    if sys.modules.get(_THEIRS, sys.modules[_OURS]) is not sys.modules[_OURS]:
        raise StateError(f"{_THEIRS} is already imported; call install() before importing TRELLIS")
    if not any(isinstance(finder, _Redirect) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Redirect())
    if not os.environ.get("ATTN_BACKEND") and not _has_flash_attn():
        os.environ["ATTN_BACKEND"] = "sdpa"


def _has_flash_attn() -> bool:
    return sys.modules.get("flash_attn") is not None or find_spec("flash_attn") is not None


class _Redirect(MetaPathFinder, Loader):
    """Gives our modules themselves, not copies, so that each class exists once."""

    def find_spec(self, fullname: str, *_: object, **__: object) -> ModuleSpec | None:
        is_theirs = f"{fullname}.".startswith(f"{_THEIRS}.")
        return ModuleSpec(fullname, self) if is_theirs and find_spec(_ours(fullname)) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_ours(module.__name__))


def _ours(name: str) -> str:
    return _OURS + name.removeprefix(_THEIRS)
