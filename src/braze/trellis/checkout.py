"""Importing the user's checkout of TRELLIS, and loading its image pipeline."""

import importlib
import io
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from braze.errors import BrazeError, MissingFileError, ModelError
from braze.sparse import install
from braze.trellis.adaptation import load_model
from braze.trellis.extra import needs_extra
from braze.trellis.files import find_file, read_config

_CLONE = "git clone --recurse-submodules https://github.com/microsoft/TRELLIS"
_PIPELINE = "TrellisImageTo3DPipeline"


def import_trellis(checkout: Path | None) -> Any:
    """The `trellis` package of this folder. By default, the one on Python's path."""
    package = _find_package(checkout)
    if not (package / "representations/mesh/flexicubes/flexicubes.py").is_file():
        raise MissingFileError(
            f"{package.parent} lacks its FlexiCubes submodule; in it, run "
            "git submodule update --init"
        )
    install()
    sys.path.insert(0, str(package.parent))
    try:
        importlib.invalidate_caches()
        with needs_extra():
            return importlib.import_module("trellis")
    finally:
        sys.path.remove(str(package.parent))


def _find_package(checkout: Path | None) -> Path:
    if checkout is not None:
        folder = checkout.expanduser().absolute()
        candidates = [folder / "trellis", *[folder] * (folder.name == "trellis")]
    else:
        spec = find_spec("trellis")
        candidates = [*map(Path, (spec and spec.submodule_search_locations) or ())]
    for package in candidates:
        if (package / "pipelines/trellis_image_to_3d.py").is_file():
            return package
    problem = (
        "TRELLIS is not on Python's path" if checkout is None else f"{checkout} is not TRELLIS"
    )
    raise MissingFileError(f"{problem}. Give --checkout the folder that this makes: {_CLONE}")


def load_pipeline(trellis: Any, model: str, names: Iterable[str]) -> Any:
    """The pipeline of a folder or a repository on the hub, with only these of its models.

    TRELLIS's own loader takes all six, and answers any error with a request to the hub.
    """
    config = read_config(model, "pipeline.json")
    try:
        if config["name"] != _PIPELINE:
            raise ModelError(f"{model} is a {config['name']}, and this needs a {_PIPELINE}")
        args = config["args"]
        stems = {name: _checkpoint(model, args["models"][name]) for name in names}
        kinds = {name: args[name] for name in ("sparse_structure_sampler", "slat_sampler")}
        samplers = {
            name: getattr(trellis.pipelines.samplers, kind["name"])(**kind["args"])
            for name, kind in kinds.items()
        }
        params = {f"{name}_params": kind["params"] for name, kind in kinds.items()}
        shared = {name: args[name] for name in ("slat_normalization", "image_cond_model")}
    except (AttributeError, KeyError, TypeError) as error:
        raise ModelError(f"the pipeline.json of {model} is not valid: {error!r}") from None
    models = {name: _load(trellis, stem) for name, stem in stems.items()}
    pipeline = getattr(trellis.pipelines, _PIPELINE)(models, **samplers, **shared)
    vars(pipeline).update(params)
    return pipeline


def _checkpoint(model: str, stem: str) -> str:
    """The path of a model's two files, less their suffixes. `stem` may name another repository."""
    try:
        find_file(model, f"{stem}.json")
    except MissingFileError:
        if stem.count("/") < 2:
            raise
        owner, repository, stem = stem.split("/", 2)
        model = f"{owner}/{repository}"
        find_file(model, f"{stem}.json")
    return str(find_file(model, f"{stem}.safetensors").with_suffix(""))


def _load(trellis: Any, stem: str) -> Any:
    try:
        with needs_extra(), redirect_stdout(io.StringIO()):  # It announces an idle backend.
            return load_model(trellis.models, stem)
    except BrazeError:
        raise
    except Exception as error:  # from JSON, safetensors, a constructor or the state dict
        raise ModelError(f"the checkpoint {stem} cannot be loaded: {error!s:.500}") from None
