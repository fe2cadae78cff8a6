"""Positions along space-filling curves, for 10 bits an axis."""

from torch import Tensor

AXIS_BITS = 10
SIDE = 1 << AXIS_BITS

# Each step moves the upper half of every run of bits up, until two zeros follow each bit.
_SPREAD = ((16, 0x030000FF), (8, 0x0300F00F), (4, 0x030C30C3), (2, 0x09249249))


def z_order(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    """The axes' bits interleaved, with x highest."""
    return _spread(x) << 2 | _spread(y) << 1 | _spread(z)


def _spread(axis: Tensor) -> Tensor:
    for shift, mask in _SPREAD:
        axis = (axis | axis << shift) & mask
    return axis


def hilbert(x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    """By the method of Skilling, "Programming the Hilbert curve" (2004)."""
    axes = [x, y, z]
    for bit in range(AXIS_BITS - 1, 0, -1):
        below = (1 << bit) - 1
        for i in range(3):
            # A set bit reflects the first axis; a clear one swaps lower bits with it.
            reflect = (axes[i] >> bit & 1) * below
            swap = (axes[0] ^ axes[i]) & (below ^ reflect)
            axes[i] = axes[i] ^ swap
            axes[0] = axes[0] ^ swap ^ reflect
    code = z_order(*axes)
    for shift in (1, 2, 4, 8, 16):  # That is a Gray code; decode it.
        code = code ^ code >> shift
    return code
