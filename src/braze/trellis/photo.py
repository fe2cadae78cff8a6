"""Reading a photo as its owner sees it, and cutting the object out of it."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from braze.errors import ArgumentError, MissingFileError, StateError, warn_once
from braze.sparse.adapting import is_installed
from braze.trellis.extra import INSTALL

_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
_OPAQUE = 204  # TRELLIS crops to the pixels above this alpha.
_LARGEST_FOR_REMBG = 1024  # as in TRELLIS


def read_photo(path: Path) -> Image.Image:
    """Upright, in sRGB with 8 bits, and with an alpha channel."""
    try:
        with Image.open(path, formats=_FORMATS) as stored:
            return _to_rgba(ImageOps.exif_transpose(stored))
    except FileNotFoundError:
        raise MissingFileError(f"there is no image at {path}") from None
    except UnidentifiedImageError:
        raise ArgumentError(f"{path} is not an image in {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders has its own errors.
        raise ArgumentError(f"the image {path} cannot be read: {error}") from None


def _to_rgba(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):  # Pillow would clip these at 255.
        levels = np.asarray(picture)
        alpha = np.where(levels == picture.info.get("transparency", -1), 0, 255)
        picture = Image.fromarray(np.dstack((levels >> 8, alpha)).astype(np.uint8))
    elif picture.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no agreed range; save it with 8 or 16 bits")
    result = picture.convert("RGBA")
    if profile := picture.info.get("icc_profile"):
        colours = picture.convert(
            "CMYK" if picture.mode == "CMYK" else "L" if picture.mode[0] in "1L" else "RGB"
        )
        try:
            converted = ImageCms.profileToProfile(
                colours, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
        except ImageCms.PyCMSError as error:
            warn_once(f"the image's colour profile is ignored: {error}")
        else:
            assert converted is not None
            result = Image.merge("RGBA", (*converted.split(), result.getchannel("A")))
    return result


def cut_out(photo: Image.Image) -> Image.Image:
    """`photo` if it has any transparency, and otherwise with its background made transparent."""
    if np.asarray(photo.getchannel("A")).min() == 255:
        photo = _remove_background(photo.convert("RGB"))
    box = photo.getchannel("A").point(lambda alpha: alpha > _OPAQUE).getbbox()
    if box is None or max(box[2] - box[0], box[3] - box[1]) < 3:
        raise ArgumentError("no object stands out from the image's background")
    return photo


def _remove_background(photo: Image.Image) -> Image.Image:
    advice = "the image has no transparent background, and rembg, which would remove it,"
    if not is_installed("rembg"):
        raise StateError(f"{advice} is not installed: {INSTALL}")
    import rembg

    try:
        session = rembg.new_session("u2net")
    except Exception as error:  # from the download, its checksum or ONNX Runtime
        raise MissingFileError(f"{advice} cannot load its model: {error}") from None
    photo.thumbnail((_LARGEST_FOR_REMBG,) * 2, Image.Resampling.LANCZOS)
    result: Image.Image = rembg.remove(photo, session=session)
    return result
