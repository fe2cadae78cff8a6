"""Integer arithmetic for sizes."""


def cdiv(a: int, b: int) -> int:
    """Divide, rounding up."""
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    """Return the least multiple of `multiple` that is at least `a`."""
    return cdiv(a, multiple) * multiple
