"""Elementary functions of float32 vectors, with no call into a maths library."""

import math
from collections.abc import Sequence

import torch

from braze.backends.cpu.language.values import Value, fma, maximum, minimum, unify

LOG2_E = math.log2(math.e)
# Adding this pushes the fraction out of a float32, and leaves the integer in its low bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
# ln 2 in two parts; the first has so few bits that small multiples of it are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Abramowitz and Stegun, formula 7.1.26: erfc to within 1.5e-7.
_ERFC_SLOPE = 0.3275911
_ERFC_TERMS = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The sum of `coefficients[n] * x**n`."""
    result = unify(coefficients[-1], x)[0]
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def nearest_int(x: Value) -> Value:
    """Round to int32, ties to even. `x` must be below 2**22 in size."""
    return (x + _ROUNDER).view(torch.int32) - _ROUNDER_BITS


def copy_sign(size: Value, sign: Value) -> Value:
    """`size`, which is not negative, with the sign of `sign`."""
    return (size.view(torch.int32) | sign.view(torch.int32) & -(2**31)).view(torch.float32)


def _power_of_two(exponent: Value) -> Value:
    """Exact from -126 to 127, and 0 at -127."""
    return (exponent + 127 << 23).view(torch.float32)


def _split_exp(x: Value) -> tuple[Value, Value]:
    """`n` and `q` such that `exp(x) == 2**n * (1 + q)`."""
    shifted = fma(x, LOG2_E, _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    series = polynomial(r, [1 / math.factorial(power) for power in range(2, 8)])
    return shifted.view(torch.int32) - _ROUNDER_BITS, fma(series, r * r, r)


def exp(x: Value) -> Value:
    n, q = _split_exp(minimum(maximum(x, -104.0), 89.0))
    # Two factors reach overflow and the subnormals, which one exponent field cannot.
    return (q + 1.0) * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))


def exp2_nonpositive(x: Value) -> Value:
    """`2**x` for softmax, where `x <= 0`: exactly 1 at 0, and exactly 0 from -127 down."""
    x = maximum(x, -127.0)
    shifted = x + _ROUNDER
    terms = [math.log(2) ** power / math.factorial(power) for power in range(7)]
    return polynomial(x - (shifted - _ROUNDER), terms) * _power_of_two(shifted.view(torch.int32))


def tanh(x: Value) -> Value:
    n, q = _split_exp(2.0 * minimum(abs(x), 10.0))
    power = _power_of_two(n)
    exp_minus_one = fma(power, q, power - 1.0)  # Keeps its precision near 0.
    return copy_sign(exp_minus_one / (exp_minus_one + 2.0), x)


def relu(x: Value) -> Value:
    return maximum(x, 0.0)


def silu(x: Value) -> Value:
    return x / (1.0 + exp(-x))


def gelu(x: Value) -> Value:
    z = abs(x) * math.sqrt(0.5)
    erfc = polynomial(1.0 / fma(z, _ERFC_SLOPE, 1.0), _ERFC_TERMS) * exp(-(z * z))
    return x * (0.5 + copy_sign(abs(fma(erfc, -0.5, 0.5)), x))


def gelu_tanh(x: Value) -> Value:
    slope = -2 * math.sqrt(2 / math.pi)
    return x / (1.0 + exp(x * fma(x * x, 0.044715 * slope, slope)))
