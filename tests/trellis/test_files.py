"""Photos in, and textured meshes and whole files out."""

import io
import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import trimesh
from PIL import ExifTags, Image, ImageCms

from braze.errors import ArgumentError, MissingFileError, StateError
from braze.trellis import raster, render_preview, to_glb
from braze.trellis.outputs import write_whole
from braze.trellis.photo import cut_out, read_photo


def decoded(shape, colours):
    arrays = {"vertices": shape.vertices, "faces": shape.faces, "vertex_attrs": colours}
    return SimpleNamespace(**{name: torch.tensor(array) for name, array in arrays.items()})


def read_glb(data):
    """The places, normals, texture coordinates and texture, read as glTF defines them."""
    length = int.from_bytes(data[12:16], "little")
    tree, binary = json.loads(data[20 : 20 + length]), data[28 + length :]
    views = [binary[x["byteOffset"] :][: x["byteLength"]] for x in tree["bufferViews"]]
    attributes = tree["meshes"][0]["primitives"][0]["attributes"]
    accessors = [tree["accessors"][attributes[x]] for x in ("POSITION", "NORMAL", "TEXCOORD_0")]
    arrays = [
        np.frombuffer(views[x["bufferView"]], "<f4").reshape(x["count"], -1) for x in accessors
    ]
    return *arrays, np.asarray(Image.open(io.BytesIO(views[tree["images"][0]["bufferView"]])))


@pytest.fixture(scope="module")
def ball():
    """A hollow ball, redder to the right, greener behind and bluer above. Inside it is black."""
    outer, inner = (trimesh.creation.icosphere(4, radius) for radius in (0.4, 0.39))
    inner.invert()
    colours = np.vstack((outer.vertices + 0.5, 0 * inner.vertices))
    return to_glb(decoded(outer + inner, colours), simplify=0.7, texture_size=128)


def test_a_glb_has_the_shape_and_colours_with_y_up(ball):
    places, normals, uvs, texture = read_glb(ball.export(None, "glb"))
    assert len(ball.faces) == pytest.approx(0.3 * 5120, abs=2)
    np.testing.assert_allclose(np.linalg.norm(places, axis=1), 0.4, atol=0.004)
    np.testing.assert_allclose(normals, places / 0.4, atol=0.1)
    columns, rows = (uvs * 128).astype(int).clip(0, 127).T
    x, y, z = places.T
    errors = np.abs(texture[rows, columns] / 255 - (np.column_stack((x, -z, y)) + 0.5))
    assert errors.max() < 0.04


def test_the_preview_shows_each_side(ball):
    views = np.split(np.asarray(render_preview(ball)) / 255, 4, axis=1)
    front, right, back, left = (view[192, 192] / 0.95 for view in views)
    near, far, blue = 0.5 - 0.386, 0.5 + 0.386, 0.5 + 0.104  # seen from 15 degrees above
    expected = [(0.5, near, blue), (far, 0.5, blue), (0.5, far, blue), (near, 0.5, blue)]
    np.testing.assert_allclose([front, right, back, left], expected, atol=0.03)
    assert views[0][92, 192, 2] > views[0][292, 192, 2] + 0.2
    assert views[0][192, 292, 0] > views[0][192, 92, 0] + 0.2
    assert (views[0][10, 10] == 1).all()


def test_a_thin_wall_keeps_the_colour_of_each_side():
    plate = trimesh.creation.icosphere(4, 0.4)
    plate.vertices += np.random.default_rng(0).normal(0, 0.002, plate.vertices.shape)
    colours = np.repeat(plate.vertices[:, 2:] > 0, 3, axis=1).astype(float)
    plate.apply_scale((1, 1, 0.002))
    glb = to_glb(decoded(plate, colours), simplify=0, texture_size=128)
    *_, uvs, texture = read_glb(glb.export(None, "glb"))
    middles = uvs[glb.faces].mean(1)[np.linalg.norm(glb.triangles_center, axis=1) < 0.3]
    is_top = glb.triangles_center[np.linalg.norm(glb.triangles_center, axis=1) < 0.3, 1] > 0
    columns, rows = (middles * 128).astype(int).T
    assert np.abs(texture[rows, columns, 0] / 255 - is_top).mean() < 0.01


def test_triangles_cover_each_pixel_centre_inside_them():
    corners = np.random.default_rng(0).uniform(-0.3, 1.3, (30, 3, 2))
    corners[0], corners[1] = corners[0, 0], corners[1] + 2  # with no area, and out of sight
    with mock.patch.object(raster, "_CANDIDATES", 100):
        pieces = list(raster.rasterize(corners, 13))
    centres = (np.indices((13, 13))[::-1].reshape(2, -1).T + 0.5) / 13
    expected = set()
    for number, triangle in list(enumerate(corners))[1:]:
        weights = np.linalg.solve([*triangle.T, [1, 1, 1]], [*centres.T, np.ones(169)])
        expected |= {(number, pixel) for pixel in np.flatnonzero((weights > 0).all(0))}
    assert {pair for x in pieces for pair in zip(x.triangles, x.pixels, strict=True)} == expected
    for piece in pieces:
        np.testing.assert_allclose(piece.interpolate(corners), centres[piece.pixels])


def test_a_mesh_that_cannot_be_exported_is_refused():
    box, colours = trimesh.creation.box(), np.ones((8, 3))
    with pytest.raises(ArgumentError, match="no triangles"):
        to_glb(decoded(trimesh.Trimesh(), colours[:0]))
    with pytest.raises(ArgumentError, match="not finite"):
        to_glb(decoded(box, colours * np.nan))
    with pytest.raises(ArgumentError, match="gives colours"):
        to_glb(object())


def upright():
    pixels = np.full((32, 48, 3), 200, np.uint8)
    pixels[:16, :16] = 40
    return Image.fromarray(pixels)


def turned(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright().rotate(90, expand=True).save(path, "JPEG", exif=exif)


PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SAVERS = {
    "rotated": turned,
    "palette": lambda path: upright().quantize().save(path, "GIF"),
    "grey": lambda path: upright().convert("L").save(path, "PNG"),
    "16 bits": lambda path: Image.fromarray(np.asarray(upright())[..., 0] * np.uint16(257)).save(
        path, "PNG"
    ),
    "CMYK": lambda path: upright().convert("CMYK").save(path, "JPEG"),
    "profile": lambda path: upright().save(path, "WEBP", icc_profile=PROFILE, lossless=True),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_a_photo_reads_as_it_looks(tmp_path, save):
    save(tmp_path / "photo.png")
    expected = np.asarray(upright().convert("RGBA"), int)
    np.testing.assert_allclose(np.asarray(read_photo(tmp_path / "photo.png")), expected, atol=3)


def test_a_colour_profile_is_applied(tmp_path):
    # With its red and blue primaries exchanged, a profile shows stored red as blue.
    swapped = PROFILE.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    Image.new("RGBA", (4, 4), (255, 0, 0, 99)).save(tmp_path / "a.png", icc_profile=swapped)
    assert read_photo(tmp_path / "a.png").getpixel((0, 0)) == pytest.approx((0, 0, 255, 99), abs=3)


@pytest.mark.parametrize("mode", ["P", "LA", "RGB"])
def test_every_kind_of_transparency_is_a_cutout(tmp_path, mode):
    picture = upright().quantize() if mode == "P" else upright().convert(mode)
    if mode == "LA":
        picture.paste((0, 0), (0, 0, 16, 16))
    key = {} if mode == "LA" else {"transparency": picture.getpixel((0, 0))}
    picture.save(tmp_path / "a.png", **key)
    alpha = np.asarray(cut_out(read_photo(tmp_path / "a.png")))[..., 3]
    assert ((alpha == 0) == (np.asarray(upright())[..., 0] == 40)).all()


def test_a_file_that_is_no_photo_is_named(tmp_path):
    upright().save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:60])
    (tmp_path / "text.png").write_text("<svg/>")
    for name, message in (
        ("cut.png", "cannot be read"),
        ("text.png", "not an image"),
        ("", "read"),
    ):
        with pytest.raises(ArgumentError, match=message):
            read_photo(tmp_path / name)
    with pytest.raises(ArgumentError, match="no object"):
        cut_out(Image.new("RGBA", (9, 9), (1, 2, 3, 100)))


def test_rembg_cuts_out_an_opaque_photo(monkeypatch):
    def remove(photo, session):
        return Image.merge("RGBA", (*photo.split(), photo.convert("L").point(lambda x: 255 - x)))

    photo = upright().resize((3000, 2000), Image.Resampling.NEAREST).convert("RGBA")
    monkeypatch.setitem(sys.modules, "rembg", None)
    with pytest.raises(StateError, match=r"no transparent background.*\[trellis\]"):
        cut_out(photo)
    rembg = sys.modules["rembg"] = SimpleNamespace(remove=remove, new_session=mock.Mock())
    result = cut_out(photo)
    assert (result.size, result.getpixel((0, 0))[3]) == ((1024, 683), 215)
    rembg.new_session.side_effect = ConnectionError("offline")
    with pytest.raises(MissingFileError, match="cannot load its model: offline"):
        cut_out(photo)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_file_is_replaced_whole_or_not_at_all(tmp_path, error):
    def fail(draft):
        draft.write_text("half")
        raise error

    file, link = tmp_path / "old.glb", tmp_path / "link.glb"
    file.write_text("old")
    file.chmod(0o640)
    mode = file.stat().st_mode & 0o777  # Windows keeps less of it.
    link.symlink_to(file)
    with pytest.raises((KeyboardInterrupt, ArgumentError)):
        write_whole(link, fail)
    assert (file.read_text(), set(tmp_path.iterdir())) == ("old", {file, link})
    write_whole(link, lambda draft: draft.write_text("new"))
    assert (file.read_text(), file.stat().st_mode & 0o777, link.is_symlink()) == (
        "new",
        mode,
        True,
    )
