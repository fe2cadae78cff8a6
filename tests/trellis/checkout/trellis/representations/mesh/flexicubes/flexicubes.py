import torch
from kaolin.utils.testing import check_tensor

CORNERS = torch.ones(2, 2, 2).nonzero().flip(1)
EDGES = torch.tensor([(n, n | bit) for bit in (1, 2, 4) for n in range(8) if not n & bit])


class FlexiCubes:
    """Surface nets behind FlexiCubes's call: a vertex a crossed cube, and a quad a crossed edge."""

    def _get_case_id(self, inside, is_crossed, res):
        return (inside.view(res**3, 8)[is_crossed] << torch.arange(8)).sum(1)

    def __call__(
        self,
        voxelgrid_vertices,
        scalar_field,
        cube_idx,
        resolution,
        beta,
        alpha,
        gamma_f,
        voxelgrid_colors,
    ):
        assert check_tensor(cube_idx, (None, 8), throw=False)
        assert not check_tensor(beta, (len(cube_idx), 8), throw=False)
        inside = scalar_field[cube_idx] < 0
        is_crossed = inside.any(1) & ~inside.all(1)
        cubes, cases = cube_idx[is_crossed], self._get_case_id(inside, is_crossed, resolution)
        pull = (alpha * beta[:, :8] * gamma_f[:, None])[is_crossed].tanh() + cases[:, None] / 256
        shares = (0.1 * pull - scalar_field[cubes].abs()).softmax(1)[:, None]
        vertices = (shares @ voxelgrid_vertices[cubes])[:, 0]
        colours = (shares @ voxelgrid_colors[cubes].sigmoid())[:, 0]

        edges, numbers, counts = torch.unique(
            cubes[:, EDGES].flatten(0, 1), dim=0, return_inverse=True, return_counts=True
        )
        has_quad = ((scalar_field[edges] < 0).sum(1) == 1) & (counts == 4)
        order = numbers.argsort(stable=True)
        quads = (order[has_quad[numbers[order]]] // len(EDGES)).view(-1, 4)[:, [0, 1, 3, 2]]
        low, high = edges[has_quad].unbind(1)
        is_along_y = EDGES[order[has_quad[numbers[order]]][::4] % len(EDGES)].diff()[:, 0] == 2
        is_reversed = (scalar_field[low] > scalar_field[high]) ^ is_along_y
        quads = torch.where(is_reversed[:, None], quads, quads.flip(1))
        return vertices, quads[:, [0, 1, 2, 0, 2, 3]].view(-1, 3), None, colours
