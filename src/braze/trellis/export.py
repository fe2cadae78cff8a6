"""From a decoded mesh to a textured one: clean, simplify, unwrap and bake."""

from typing import Any

import fast_simplification
import numpy as np
import trimesh
import xatlas
from PIL import Image
from scipy import ndimage, sparse
from scipy.spatial import KDTree
from trimesh.visual import TextureVisuals
from trimesh.visual.material import PBRMaterial

from braze.errors import ArgumentError
from braze.trellis.raster import Array, Fragments, rasterize

_Z_UP_TO_Y_UP = np.array([(1, 0, 0), (0, 0, -1), (0, 1, 0)])
_FEWEST_FACES = 1000  # Fewer are not worth a worse shape.
_NEIGHBOURS = 4
TEXTURE_SIZES = range(64, 8193)


def check_options(simplify: float, texture_size: int) -> None:
    if not 0 <= simplify < 1:
        raise ArgumentError(f"simplify is {simplify}; it must be at least 0, and below 1")
    if not isinstance(texture_size, int) or texture_size not in TEXTURE_SIZES:
        raise ArgumentError(
            f"the texture size is {texture_size}; it must be a whole number from "
            f"{TEXTURE_SIZES[0]} to {TEXTURE_SIZES[-1]}"
        )


def to_glb(mesh: Any, *, simplify: float = 0.95, texture_size: int = 1024) -> trimesh.Trimesh:
    """One of a pipeline's `outputs["mesh"]`, with y up and a texture, ready for `.export(path)`.

    `simplify` is the share of triangles to remove. The colours are those of the mesh's vertices.
    """
    check_options(simplify, texture_size)
    if getattr(mesh, "vertex_attrs", None) is None:
        raise ArgumentError("to_glb takes a mesh from a decoder that gives colours (use_color)")
    vertices, faces, colours = (
        each.detach().cpu().numpy() for each in (mesh.vertices, mesh.faces, mesh.vertex_attrs)
    )
    if not len(faces):
        raise ArgumentError("the mesh has no triangles; try another seed or image")
    if not (np.isfinite(vertices).all() and np.isfinite(colours).all()):
        raise ArgumentError("the mesh has vertices or colours that are not finite")
    vertices = vertices.astype(np.float64) @ _Z_UP_TO_Y_UP
    faces = _without_cavities(vertices, faces)
    palette = _Palette(vertices, faces, colours[:, :3])

    kept = max(round(len(faces) * (1 - simplify)), _FEWEST_FACES)
    if kept < len(faces):
        # Its thresholds are absolute. At unit size, the first would let nearly any edge collapse.
        vertices, faces = fast_simplification.simplify(vertices * 256, faces, target_count=kept)
        vertices = vertices / 256
    normals = _vertex_normals(vertices, faces)
    sources, faces, uvs = _unwrap(vertices, faces, texture_size)
    vertices, normals = vertices[sources], normals[sources]

    texture = _bake(uvs[faces], np.hstack((vertices, normals))[faces], palette, texture_size)
    material = PBRMaterial(  # type: ignore[no-untyped-call]
        baseColorTexture=texture, metallicFactor=0.0, roughnessFactor=1.0, doubleSided=True
    )
    # trimesh counts v from the bottom of the picture.
    flipped = np.column_stack((uvs[:, 0], 1 - uvs[:, 1]))
    visual = TextureVisuals(uv=flipped, material=material)  # type: ignore[no-untyped-call]
    return trimesh.Trimesh(vertices, faces, vertex_normals=normals, visual=visual, process=False)


def _without_cavities(vertices: Array, faces: Array) -> Array:
    """Drop the closed parts that face inwards, which nobody can see.

    Only a shell of voxels is decoded, so a solid comes with a second surface inside it.
    """
    starts, ends = faces.ravel(), np.roll(faces, 1, axis=1).ravel()
    edges = sparse.csr_array((np.ones(len(starts)), (starts, ends)), (len(vertices),) * 2)
    count, parts = sparse.csgraph.connected_components(edges, directed=False)
    is_open = np.bincount(parts[(edges - edges.T).nonzero()[0]], minlength=count) > 0
    face_parts = parts[faces[:, 0]]
    cones = np.einsum("nx,nx->n", vertices[faces[:, 0]], _area_normals(vertices, faces))
    volumes = np.bincount(face_parts, cones, count)
    is_cavity = ~is_open & (volumes < 0)
    visible: Array = faces[~is_cavity[face_parts]]
    return visible if len(visible) else faces


def _area_normals(vertices: Array, faces: Array) -> Array:
    first = vertices[faces[:, 0]]
    return np.cross(vertices[faces[:, 1]] - first, vertices[faces[:, 2]] - first)


def _vertex_normals(vertices: Array, faces: Array) -> Array:
    """All of length 1, as glTF demands, even where the triangles around a vertex cancel."""
    by_face = _area_normals(vertices, faces).repeat(3, axis=0)
    sums = np.column_stack([np.bincount(faces.ravel(), axis, len(vertices)) for axis in by_face.T])
    lengths = np.linalg.norm(sums, axis=1, keepdims=True)
    normals: Array = np.zeros_like(sums) + np.eye(3)[1]
    np.divide(sums, lengths, out=normals, where=lengths > 0)
    return normals


def _unwrap(vertices: Array, faces: Array, size: int) -> tuple[Array, Array, Array]:
    """For each new vertex its old one, the new triangles, and texture coordinates in 0..1."""
    atlas, packing = xatlas.Atlas(), xatlas.PackOptions()
    # xatlas leaves out triangles below a fixed area, so the mesh is measured in texels.
    atlas.add_mesh((vertices * size).astype(np.float32), faces.astype(np.uint32))
    packing.resolution, packing.padding = size, 1
    atlas.generate(pack_options=packing)
    sources, new_faces, uvs = atlas[0]
    return sources, new_faces.astype(np.int64), uvs.astype(np.float64)


class _Palette:
    """The colours of the full mesh, to be looked up from points near it."""

    def __init__(self, vertices: Array, faces: Array, colours: Array) -> None:
        used = np.bincount(faces.ravel(), minlength=len(vertices)) > 0
        self._tree = KDTree(vertices[used], balanced_tree=False)
        self._normals, self._colours = _vertex_normals(vertices, faces)[used], colours[used]

    def at(self, places: Array, normals: Array) -> Array:
        """Near vertices count most, and those on the far side of a thin wall hardly at all."""
        distances, nearest = self._tree.query(places, k=min(_NEIGHBOURS, self._tree.n))
        facing = np.einsum("nkx,nx->nk", self._normals[nearest], normals)
        weights = np.maximum(facing, 1e-4) / np.maximum(distances, 1e-9) ** 2
        weights /= weights.sum(1, keepdims=True)
        colours: Array = np.einsum("nk,nkc->nc", weights, self._colours[nearest])
        return colours


def _bake(uvs: Array, surface: Array, palette: _Palette, size: int) -> Image.Image:
    """`uvs` and `surface` hold each triangle's corners, the latter as place and normal."""
    texels = np.zeros((size * size, 3), np.uint8)
    is_empty = np.ones(size * size, bool)

    def paint(fragments: Fragments) -> None:
        colours = palette.at(*np.hsplit(fragments.interpolate(surface), 2))
        texels[fragments.pixels] = (colours.clip(0, 1) * 255).round()
        is_empty[fragments.pixels] = False

    # A triangle may be too small to hold any texel's centre.
    centres = (uvs.mean(1) * size).astype(np.int64).clip(0, size - 1) @ (1, size)
    paint(Fragments(centres, np.arange(len(uvs)), np.full((len(uvs), 3), 1 / 3)))
    for fragments in rasterize(uvs, size):
        paint(fragments)
    # Filtering reads past the edge of a chart, so empty texels copy the nearest painted one.
    rows, columns = ndimage.distance_transform_edt(
        is_empty.reshape(size, size), return_distances=False, return_indices=True
    )
    return Image.fromarray(texels.reshape(size, size, 3)[rows, columns])
