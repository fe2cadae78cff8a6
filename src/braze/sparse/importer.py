"""Making imports of other projects' sparse packages give Braze's."""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType

from braze.errors import StateError, warn_once
from braze.sparse.adapting import AdaptingLoader, is_installed
from braze.sparse.switches import check_variables

# Their package, with its submodules: ours, and the project's name. Ours is imported on first use.
_REPLACEMENTS = {
    "spconv": ("braze.sparse.spconv", "spconv"),
    "cumm": ("braze.sparse.spconv.cumm", "spconv"),
    "trellis.modules.sparse": ("braze.sparse", "TRELLIS"),
    **{
        f"trellis2.modules.sparse.{shared}": (f"braze.sparse.{shared}", "TRELLIS.2")
        for shared in ("linear", "nonlinearity", "norm")
    },
    "trellis2.modules.sparse": ("braze.sparse.trellis2", "TRELLIS.2"),
}
# Projects whose own source runs, each with the module that holds its `ADAPTATION`.
_ADAPTED = {
    "trellis2": "braze.sparse.trellis2.checkout",
    "trellis": "braze.trellis.adaptation",
}


def install() -> None:
    """From now on, the packages that Braze replaces are Braze's. Call it before importing them.

    TRELLIS's dense layers need flash-attn unless `ATTN_BACKEND` says otherwise, so where neither
    is present, that variable is set to "sdpa".
    """
    check_variables()
    for project, package in _imported_originals().items():
        problem = f"{package} is already imported; call install() before importing {project}"
        if project != "spconv":
            raise StateError(problem)
        # Many libraries import it, and a program may want only TRELLIS's layers replaced.
        warn_once(f"spconv is not replaced, because {problem}")
    if not any(isinstance(finder, _Redirect) for finder in sys.meta_path):
        sys.meta_path[:0] = _Redirect(), _Adapt()
    if not os.environ.get("ATTN_BACKEND") and not is_installed("flash_attn"):
        os.environ["ATTN_BACKEND"] = "sdpa"


def _imported_originals() -> dict[str, str]:
    """The projects whose own packages are in use, each with one of those."""
    return {
        project: theirs
        for theirs, (ours, project) in _REPLACEMENTS.items()
        if sys.modules.get(theirs) not in (None, sys.modules.get(ours))
    }


class _Redirect(MetaPathFinder, Loader):
    """Gives our modules themselves, not copies, so that each class exists once."""

    def find_spec(self, fullname: str, *_: object, **__: object) -> ModuleSpec | None:
        for theirs, (ours, project) in _REPLACEMENTS.items():
            if f"{fullname}.".startswith(f"{theirs}.") and project not in _imported_originals():
                name = ours + fullname.removeprefix(theirs)
                return ModuleSpec(fullname, self, loader_state=name) if find_spec(name) else None
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


class _Adapt(MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        home = _ADAPTED.get(fullname.partition(".")[0])
        spec = PathFinder.find_spec(fullname, path, target) if home else None
        if home and spec and isinstance(spec.loader, SourceFileLoader):
            adaptation = importlib.import_module(home).ADAPTATION
            spec.loader = AdaptingLoader(fullname, spec.loader.path, adaptation)
            return spec
        return None
