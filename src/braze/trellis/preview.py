"""A picture of a textured mesh."""

from typing import Any

import numpy as np
from PIL import Image

from braze.trellis.raster import Array, rasterize

_SIDE = 384
_PITCH = np.radians(15)


def render_preview(mesh: Any) -> Image.Image:
    """The result of `to_glb` from the front, right, back and left, side by side."""
    vertices = mesh.vertices - mesh.bounds.mean(0)
    vertices = vertices * (0.48 / np.linalg.norm(vertices, axis=1).max())
    views = np.hstack([_view(mesh, vertices, quarter * np.pi / 2) for quarter in range(4)])
    return Image.fromarray(views)


def _view(mesh: Any, vertices: Array, yaw: float) -> Array:
    """An orthographic view, lit from the camera."""
    right = np.array([np.cos(yaw), 0, -np.sin(yaw)])
    back = np.array([np.sin(yaw) * np.cos(_PITCH), np.sin(_PITCH), np.cos(yaw) * np.cos(_PITCH)])
    places = vertices @ np.column_stack((right, np.cross(right, back))) + 0.5
    values = np.column_stack((vertices @ back, mesh.vertex_normals @ back, mesh.visual.uv))
    corner_values = values[mesh.faces]
    texture = np.asarray(mesh.visual.material.baseColorTexture.convert("RGB"))

    picture, nearest = np.full((_SIDE**2, 3), 255, np.uint8), np.full(_SIDE**2, -np.inf)
    for fragments in rasterize(places[mesh.faces], _SIDE):
        found = fragments.interpolate(corner_values)
        np.maximum.at(nearest, fragments.pixels, found[:, 0])
        is_seen = found[:, 0] == nearest[fragments.pixels]
        _, facing, u, v = found[is_seen].T
        rows, columns = (
            (share * length).astype(np.int64).clip(0, length - 1)
            for share, length in zip((1 - v, u), texture.shape, strict=False)
        )
        light = 0.45 + 0.5 * np.abs(facing)  # Below 1, so that white shows against the ground.
        picture[fragments.pixels[is_seen]] = texture[rows, columns] * light[:, None]
    return picture.reshape(_SIDE, _SIDE, 3)
