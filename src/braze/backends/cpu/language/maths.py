"""Elementary functions of float32 vectors, with no call into a maths library."""

import math
import operator
from collections.abc import Sequence

import torch

from braze.backends.cpu.language.arrays import Var
from braze.backends.cpu.language.tracing import builder
from braze.backends.cpu.language.values import (
    Value,
    fma,
    intrinsic,
    mangled,
    maximum,
    minimum,
    unify,
    where,
)

LOG2_E = math.log2(math.e)
# Adding this pushes the fraction out of a float32, and leaves the integer in its low bits.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000
# ln 2 in two parts; the first has so few bits that small multiples of it are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# The best fit to 2**x between -0.5 and 0.5 that is exact at 0: within 1e-7.
_EXP2_TERMS = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272)
# Abramowitz and Stegun, formula 7.1.26: erfc to within 1.5e-7.
_ERFC_SLOPE = 0.3275911
_ERFC_TERMS = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_SQRT_HALF_BITS = 0x3F3504F3
# The first 168 bits of 1 / pi after the point.
_INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E
# Up to here, one product in float64 finds the place of a float32 in its period.
_SMALL_ANGLE = 2.0**17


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
    # A product that underflows takes Intel's cores a hundred times as long, so masked scores get
    # their zero as a factor.
    fraction = where(x < -104.0, 0.0, q + 1.0)
    # Two factors reach overflow and the subnormals, which one exponent field cannot.
    return fraction * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))


def exp2_nonpositive(x: Value) -> Value:
    """`2**x` for softmax, where `x <= 0`: exactly 1 at 0, and exactly 0 from -127 down."""
    x = maximum(x, -127.0)
    shifted = x + _ROUNDER
    fraction = polynomial(x - (shifted - _ROUNDER), _EXP2_TERMS)
    return fraction * _power_of_two(shifted.view(torch.int32))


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
    erfc = polynomial(1.0 / fma(z, _ERFC_SLOPE, 1.0), _ERFC_TERMS) * exp2_nonpositive(
        x * x * (-0.5 * LOG2_E)
    )
    return x * (0.5 + copy_sign(abs(fma(erfc, -0.5, 0.5)), x))


def gelu_tanh(x: Value) -> Value:
    slope = -2 * math.sqrt(2 / math.pi)
    return x / (1.0 + exp(x * fma(x * x, 0.044715 * slope, slope)))


def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + exp(-x))


def expm1(x: Value) -> Value:
    n, q = _split_exp(minimum(maximum(x, -20.0), 89.0))
    low, high = _power_of_two(n >> 1), _power_of_two(n - (n >> 1))
    return where(n == 0, copy_sign(abs(q), x), (q + 1.0) * low * high - 1.0)


def log(x: Value) -> Value:
    is_subnormal = x < 2.0**-126
    bits = where(is_subnormal, x * 2.0**24, x).view(torch.int32)
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    f = (bits - (exponent << 23)).view(torch.float32) - 1.0
    n = exponent.to(torch.float32) - where(is_subnormal, 24.0, 0.0)
    # log(1 + f) is 2 atanh(s), and 2 s is f - s f, which keeps the leading term exact.
    s = f / (f + 2.0)
    rest = s * s * polynomial(s * s, [2 / power for power in (3, 5, 7, 9)])
    result = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, fma(s, rest - f, f)))
    unusual = where(x == 0.0, -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), result, unusual)


def log1p(x: Value) -> Value:
    """The quotient undoes the rounding of `1 + x`."""
    total = x + 1.0
    return where((total == 1.0) | (x == math.inf), x, log(total) * (x / (total - 1.0)))


def erf(x: Value) -> Value:
    z = abs(x)
    terms = [(-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(9)]
    erfc = polynomial(1.0 / fma(z, _ERFC_SLOPE, 1.0), _ERFC_TERMS) * exp(-(z * z))
    return copy_sign(where(z < 0.8, z * polynomial(z * z, terms), 1.0 - erfc), x)


def whole(x: Value, direction: str) -> Value:
    """Round by "floor", "ceil", "trunc" or "rint" (to the nearest, ties to even)."""
    return intrinsic(f"llvm.{direction}.{mangled(x)}", x.dtype, x.lanes, x)


def sin(x: Value) -> Value:
    return _sin_of_half_turns(_half_turns(x))


def cos(x: Value) -> Value:
    return _sin_of_half_turns(_half_turns(x) + 0.5)


def _half_turns(x: Value) -> Value:
    """`x / pi` in float64, give or take an even number."""
    wide = x.to(torch.float64)
    turns = Var(wide * (1 / math.pi))
    is_large = abs(x) > _SMALL_ANGLE
    with builder().if_then((is_large.fold(operator.or_, x.lanes)[0] if x.lanes else is_large).ir):
        # A float32 times 28 bits is exact, so each product can drop its even part.
        parts = (wide * ((_INVERSE_PI >> 168 - end) % 2**28 / 2**end) for end in range(28, 169, 28))
        first, *others = (part - 2.0 * whole(part * 0.5, "rint") for part in parts)
        turns.value = where(is_large, sum(others, first), turns.value)
    return turns.value


def _sin_of_half_turns(turns: Value) -> Value:
    nearest = whole(turns, "rint")
    angle = where(nearest == 0.0, turns, turns - nearest) * math.pi
    r = angle.to(torch.float32)
    terms = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
    result = r * polynomial(r * r, terms)
    is_odd = whole(nearest * 0.5, "rint") * 2.0 != nearest
    return where(is_odd, -result, result)
