from pymeshfix import _meshfix


def to_glb(gaussians, mesh):
    return _meshfix.clean_from_arrays(mesh.vertices, mesh.faces)
