"""The format of an integer KV cache, which every backend reads and writes alike.

A head's key or value is rotated by a Hadamard matrix, which spreads its outliers, and is then
rounded to codes under one float32 scale. So an entry depends on its own token alone. One that is
not finite has a scale of NaN.

A head's part of a page is a series of groups of 16 tokens, each of 32-bit words that a dot product
instruction takes as they are. A group's 16 scales follow its codes.

- Keys are int16 or int8, as [words, 16]. A word holds 2 or 4 neighbouring components of one key.
- Values are int8, as [4, size]. A word holds one component of 4 neighbouring tokens.
"""

import math

import torch

GROUP = 16
KEY_DTYPES = (torch.int16, torch.int8)
SMALLEST_SCALE = 1e-30


def scale_room(dtype: torch.dtype) -> int:
    """What a token's scale adds to the head size in a cache's shape."""
    return 0 if dtype.is_floating_point else 4 // dtype.itemsize


def head_size(cache: torch.Tensor, dimension: int) -> int:
    """The size of the keys (`dimension` 2) or values (3) in a cache of any dtype."""
    return cache.shape[dimension] - scale_room(cache.dtype)


def can_hold(*sizes: int) -> bool:
    """Whether heads of these sizes have an integer form."""
    return all(size > 0 and size % GROUP == 0 for size in sizes)


def rotation_block(size: int) -> int:
    """A head is rotated in blocks of this many components."""
    return math.gcd(size, 64)


def largest_code(dtype: torch.dtype, size: int) -> int:
    """The dot product of two heads of such codes fits int32."""
    return min(torch.iinfo(dtype).max, math.isqrt((2**31 - 1) // size))
