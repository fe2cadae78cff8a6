"""`braze trellis`: an image in, a 3D file out."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import braze


def trellis(
    image: Annotated[Path, typer.Argument(help="A picture of one object.")],
    output: Annotated[
        list[Path],
        typer.Option(
            "--output", "-o", help="A .glb for a mesh, or a .ply for Gaussians. Give -o for each."
        ),
    ],
    checkout: Annotated[
        Path | None, typer.Option(help="Your clone of TRELLIS, unless it is on Python's path.")
    ] = None,
    model: Annotated[
        str, typer.Option(help="A name on the Hugging Face hub, or a folder with a pipeline.json.")
    ] = "microsoft/TRELLIS-image-large",
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Chooses the noise.")] = 42,
    steps: Annotated[
        int | None,
        typer.Option(min=1, max=1000, help="Of each flow model. By default, the model's own."),
    ] = None,
    quantization: Annotated[
        str | None,
        typer.Option(
            help="Of the flow models: auto, int8 or none. By default, BRAZE_QUANTIZATION or auto."
        ),
    ] = None,
    simplify: Annotated[float, typer.Option(help="The share of triangles to remove.")] = 0.95,
    texture_size: Annotated[int, typer.Option(help="The texture's side, in pixels.")] = 1024,
    preview: Annotated[bool, typer.Option(help="Draw NAME.preview.png beside NAME.glb.")] = True,
) -> None:
    """Make a 3D model from an image with TRELLIS, on the CPU."""
    from braze.trellis.extra import needs_extra

    with needs_extra():
        from braze.trellis.generate import Request, generate

    request = Request(image, output, checkout, model, seed, steps, simplify, texture_size, preview)
    chosen = {} if quantization is None else {"quantization": quantization}
    with braze.settings.override(**chosen):
        for path in generate(request, _stage):
            print(path)


@contextmanager
def _stage(name: str) -> Iterator[None]:
    print(f"{name}...", file=sys.stderr, flush=True)
    start = time.perf_counter()
    yield
    print(f"  {time.perf_counter() - start:.1f} s", file=sys.stderr, flush=True)
