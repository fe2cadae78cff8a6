"""From an image file to 3D files, stage by stage."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from braze import settings
from braze.errors import ArgumentError, ModelError, OutOfMemoryError
from braze.runtime.devices import free_bytes
from braze.trellis import export
from braze.trellis.checkout import import_trellis, load_pipeline
from braze.trellis.outputs import check_writable, write_whole
from braze.trellis.photo import cut_out, read_photo
from braze.trellis.preview import render_preview

Stage = Callable[[str], AbstractContextManager[object]]

_FOR_SAMPLING = ("sparse_structure_flow_model", "sparse_structure_decoder", "slat_flow_model")
_DECODERS = {".ply": "slat_decoder_gs", ".glb": "slat_decoder_mesh"}
# The mesh decoder's peak, for each voxel and each of its channels.
_MESH_BYTES = 200


@dataclass(frozen=True)
class Request:
    """The arguments of `braze trellis`."""

    image: Path
    outputs: Sequence[Path]
    checkout: Path | None
    model: str
    seed: int
    steps: int | None
    simplify: float
    texture_size: int
    preview: bool


@torch.no_grad()
def generate(request: Request, stage: Stage) -> list[Path]:
    """Write the request's files, and return their paths. Each stage runs within `stage(name)`."""
    export.check_options(request.simplify, request.texture_size)
    photo = read_photo(request.image)
    files = _files(request)
    with settings.override(device="cpu"):
        with stage("Importing TRELLIS"):
            trellis = import_trellis(request.checkout)
        with stage("Finding the object"):
            photo = cut_out(photo)
        with stage("Loading the models"):
            decoders = [name for suffix, name in _DECODERS.items() if suffix in files]
            # The mesh decoder first, since its constructor briefly takes 2 GB.
            pipeline = load_pipeline(trellis, request.model, [*decoders[::-1], *_FOR_SAMPLING])
        latents = _sample(pipeline, photo, request, stage)
        if ".ply" in files:
            with stage("Decoding the Gaussians"):
                [gaussians] = pipeline.models.pop(_DECODERS[".ply"])(latents)
                write_whole(files[".ply"], lambda path: gaussians.save_ply(str(path)))
        if ".glb" in files:
            with stage("Decoding the mesh"):
                [mesh] = pipeline.models.pop(_DECODERS[".glb"])(latents)
            with stage("Simplifying and texturing"):
                glb = export.to_glb(
                    mesh, simplify=request.simplify, texture_size=request.texture_size
                )
                write_whole(files[".glb"], lambda path: glb.export(path, "glb"))
        if ".png" in files:
            with stage("Drawing the preview"):
                write_whole(files[".png"], lambda path: render_preview(glb).save(path, "PNG"))
    return list(files.values())


def _files(request: Request) -> dict[str, Path]:
    """What is to be written, by suffix."""
    files: dict[str, Path] = {}
    for path in request.outputs:
        suffix = path.suffix.lower()
        if suffix not in _DECODERS:
            raise ArgumentError(f"the output {path} must end in .glb (a mesh) or .ply (Gaussians)")
        if suffix in files:
            raise ArgumentError(f"{files[suffix]} and {path} would be the same; give one {suffix}")
        files[suffix] = path
    if request.preview and ".glb" in files:
        files[".png"] = files[".glb"].with_suffix(".preview.png")
    for path in files.values():
        check_writable(path, request.image)
    return files


def _sample(pipeline: Any, photo: Any, request: Request, stage: Stage) -> Any:
    """The latents of `pipeline.run`. Each model is dropped once it has done its part."""
    params = {} if request.steps is None else {"steps": request.steps}
    with stage("Encoding the image"):
        condition = pipeline.get_cond([pipeline.preprocess_image(photo)])
        del pipeline.models["image_cond_model"]
    torch.manual_seed(request.seed)
    with stage("Sampling the structure"):
        coords = pipeline.sample_sparse_structure(condition, 1, params)
        del pipeline.models[_FOR_SAMPLING[0]], pipeline.models[_FOR_SAMPLING[1]]
    _check_voxels(len(coords), pipeline.models.get(_DECODERS[".glb"]))
    with stage(f"Sampling the latents of {len(coords):,} voxels"):
        latents = pipeline.sample_slat(condition, coords, params)
        del pipeline.models[_FOR_SAMPLING[2]]
    if not latents.feats.isfinite().all():
        raise ModelError(f"{request.model} gave latents that are not finite")
    return latents


def _check_voxels(count: int, mesh_decoder: Any) -> None:
    if not count:
        raise ArgumentError("the model found no shape in this image; try another seed or image")
    needed = 0 if mesh_decoder is None else count * mesh_decoder.model_channels * _MESH_BYTES
    if needed > (free := free_bytes(torch.device("cpu"))):
        raise OutOfMemoryError(
            f"the mesh of this shape's {count:,} voxels needs about {needed / 1e9:.1f} GB, and "
            f"{free / 1e9:.1f} GB are free; a .ply needs far less"
        )
