"""The functions of `expr` programs that Triton's portable library lacks."""

import triton
import triton.language as tl


@triton.jit
def copysign(magnitude, x):
    return tl.where(x.to(tl.int32, bitcast=True) < 0, -1.0 * magnitude, magnitude)


@triton.jit
def divide(a, b):
    """Correctly rounded. `div_rn` takes only float32, and `/` is approximate only there."""
    if a.dtype == tl.float64:
        return a / b
    else:
        return tl.div_rn(a, b)


@triton.jit
def sqrt(x):
    """Correctly rounded, as `divide` is."""
    if x.dtype == tl.float64:
        return tl.sqrt(x)
    else:
        return tl.sqrt_rn(x)


@triton.jit
def trunc(x):
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


@triton.jit
def rint(x):
    """Adding 2^23 leaves no bits for a fraction, so it rounds, with ties to even."""
    size = tl.abs(x)
    return copysign(tl.where(size < 8388608.0, size + 8388608.0 - 8388608.0, size), x)


@triton.jit
def expm1(x):
    series = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040 + x * (1 / 40320))))
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * series)))
    return tl.where(tl.abs(x) < 0.5, series, tl.exp(x) - 1)


@triton.jit
def log1p(x):
    """The quotient undoes the rounding of `1 + x`."""
    total = 1 + x
    return tl.where((total == 1) | (x == float("inf")), x, tl.log(total) * (x / (total - 1)))


@triton.jit
def tanh(x):
    decay = expm1(-2 * tl.abs(x))
    return copysign(tl.abs(decay) / (decay + 2), x)


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp(-x))


@triton.jit
def gelu(x):
    return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))


@triton.jit
def gelu_tanh(x):
    return x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@triton.jit
def fma(a, b, c):
    a, b = tl.broadcast(a, b)
    b, c = tl.broadcast(b, c)
    a, c = tl.broadcast(a, c)
    return tl.fma(a, b, c)


@triton.jit
def accumulator(x):
    """Floats as float64, so that the error of a running sum does not grow with its length."""
    if x.dtype.is_floating():
        return x.to(tl.float64)
    else:
        return x


@triton.jit
def row_sum(x, mask):
    return tl.sum(tl.where(mask, x, 0), 1, keep_dims=True).to(x.dtype)


@triton.jit
def row_amax(x, mask):
    """Triton's own skips NaN, and PyTorch's does not."""
    if x.dtype.is_floating():
        largest = tl.max(tl.where(mask & (x == x), x, -float("inf")), 1, keep_dims=True)
        return tl.where(row_sum((x != x).to(tl.int32), mask) > 0, float("nan"), largest)
    else:
        lowest = tl.full((), x.dtype.get_int_min_value(), x.dtype)
        return tl.max(tl.where(mask, x, lowest), 1, keep_dims=True).to(x.dtype)


@triton.jit
def row_amin(x, mask):
    if x.dtype.is_floating():
        return -1.0 * row_amax(-1.0 * x, mask)
    else:
        highest = tl.full((), x.dtype.get_int_max_value(), x.dtype)
        return tl.min(tl.where(mask, x, highest), 1, keep_dims=True).to(x.dtype)
