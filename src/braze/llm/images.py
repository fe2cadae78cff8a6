"""Images in a prompt."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch

from braze.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    import PIL.Image

MAX_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


@dataclass(frozen=True, eq=False)
class ImageGrid:
    """Where an image is in its prompt: it stands in for the tokens from `start` on."""

    start: int
    rows: int
    columns: int

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


@dataclass(frozen=True, eq=False)
class Image(ImageGrid):
    embeddings: torch.Tensor
    digest: bytes  # tells images apart in the prefix cache, where their tokens are all alike


class Vision(Protocol):
    def insert(
        self, token_ids: list[int], sources: Sequence[object], limit: int
    ) -> tuple[list[int], tuple[Image, ...]]:
        """Widen each image's one token to its grid, staying below `limit` tokens in all."""


def open_picture(source: object) -> "PIL.Image.Image":
    """A Pillow image or a data URL, upright and in RGB. Nothing is ever fetched."""
    import PIL.Image
    import PIL.ImageOps

    if not isinstance(source, str | PIL.Image.Image):
        raise ArgumentTypeError(f"an image is a data URL or a Pillow image, not {source!r:.80}")
    file = _decode_url(source) if isinstance(source, str) else source
    try:
        picture = PIL.Image.open(file, formats=_FORMATS) if isinstance(file, io.BytesIO) else file
        if picture.width * picture.height > MAX_PIXELS:
            raise PIL.Image.DecompressionBombError
        upright = PIL.ImageOps.exif_transpose(picture).convert("RGBA")
    except PIL.Image.DecompressionBombError:
        raise ArgumentError(f"an image may have at most {MAX_PIXELS:,} pixels") from None
    except PIL.UnidentifiedImageError:
        raise ArgumentError(f"an image must be one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders has its own errors.
        raise ArgumentError(f"an image is damaged: {error}") from None
    # Dropping the alpha channel instead would turn most transparent backgrounds black.
    white = PIL.Image.new("RGBA", upright.size, "white")
    return PIL.Image.alpha_composite(white, upright).convert("RGB")


def shrunk(source: object, pixels: int) -> "PIL.Image.Image":
    """The picture, scaled down if it has more than `pixels`."""
    picture = open_picture(source)
    scale = (pixels / (picture.width * picture.height)) ** 0.5
    width, height = (max(int(side * scale), 1) for side in picture.size)
    return picture.resize((width, height)) if scale < 1 else picture


def _decode_url(url: str) -> io.BytesIO:
    header, _, data = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise ArgumentError(
            f"an image must be a data URL, such as data:image/png;base64,..., not {url!r:.60}"
        )
    try:
        return io.BytesIO(base64.b64decode(data))
    except ValueError as error:
        raise ArgumentError(f"an image's data URL is not valid base64: {error}") from None
