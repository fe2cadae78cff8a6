"""One use of each rule, on two tensors of any dtype."""

import platform

import torch
import torch.nn.functional as F

IS_ARM = platform.machine() in ("aarch64", "arm64")


def cut_at_zero(result):
    """On Arm, PyTorch gives -0.0 either sign here, by its place in the tensor."""
    return result + 0 if IS_ARM else result


EXACT = {
    "add": lambda x, y: x + y,
    "add number": lambda x, y: x + 0.1234567,
    "add int": lambda x, y: 3 + x,
    "add alpha": lambda x, y: torch.add(x, y, alpha=2),
    "sub": lambda x, y: x - y,
    "sub number": lambda x, y: x - 0.1234567,
    "rsub": lambda x, y: 0.1234567 - x,
    "mul": lambda x, y: x * y,
    "mul number": lambda x, y: x * 0.1234567,
    "mul point": lambda x, y: x * torch.tensor(0.1234567),
    "point mul": lambda x, y: torch.tensor(0.1234567) * x,
    "add point": lambda x, y: x + torch.tensor(0.1234567),
    "mul long point": lambda x, y: x * torch.tensor(1001),
    "div": lambda x, y: x / y,
    "div number": lambda x, y: x / 0.1234567,
    "div point": lambda x, y: x / torch.tensor(0.1234567),
    "rdiv": lambda x, y: 0.1234567 / x,
    "reciprocal": lambda x, y: x.reciprocal(),
    "neg": lambda x, y: -x,
    "abs": lambda x, y: abs(x),
    "sign": lambda x, y: x.sign(),
    "square": lambda x, y: x.square(),
    "cube": lambda x, y: x**3,
    "pow -1": lambda x, y: x**-1.0,
    "floor": lambda x, y: x.floor(),
    "ceil": lambda x, y: x.ceil(),
    "round": lambda x, y: x.round(),
    "trunc": lambda x, y: x.trunc(),
    "maximum": lambda x, y: torch.maximum(x, y) + 0,
    "min": lambda x, y: torch.min(x, y) + 0,
    "clamp": lambda x, y: x.clamp(-0.1234567, 2),
    "clamp crossed": lambda x, y: x.clamp(3, 1),
    "clamp zero": lambda x, y: cut_at_zero(x.clamp(min=0)),
    "clamp tensor": lambda x, y: x.clamp_max(y) + 0,
    "relu": lambda x, y: cut_at_zero(x.relu()),
    "relu6": lambda x, y: cut_at_zero(F.relu6(x)),
    "hardtanh": lambda x, y: F.hardtanh(x, -0.3, 0.7),
    "leaky_relu": lambda x, y: F.leaky_relu(x, 0.1234567),
    "eq": lambda x, y: x == y,
    "ne number": lambda x, y: x != 0.1,
    "lt": lambda x, y: x < y,
    "le number": lambda x, y: x <= 0.1,
    "gt int": lambda x, y: x > 1,
    "ge point": lambda x, y: x >= torch.tensor(0.1),
    "isnan": lambda x, y: x.isnan(),
    "bits": lambda x, y: (~x & y) ^ (x | y),
    "logical": lambda x, y: torch.logical_xor(x.logical_and(y), x.logical_not().logical_or(y)),
    "where": lambda x, y: torch.where(x > y, x, 0.1234567),
    "where method": lambda x, y: x.where(x > 1, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 1.7),
    "cat": lambda x, y: torch.cat((x[:20], y[20:].half())),
    "to bool": lambda x, y: x.bool(),
    "to half": lambda x, y: x.half(),
    "to bfloat16": lambda x, y: x.to(dtype=torch.bfloat16),
    "to int8": lambda x, y: torch.where(x.abs() < 100, x, 1).to(torch.int8),
    "to long": lambda x, y: torch.where(x.abs() < 100, x, 1).long(),
}

CLOSE = {
    **{
        name: lambda x, y, name=name: getattr(torch, name)(x)
        for name in "exp expm1 log log1p sin cos tanh sigmoid erf sqrt rsqrt".split()  # noqa: SIM905
    },
    **{
        name: lambda x, y, name=name: getattr(F, name)(x)
        for name in ("silu", "elu", "softplus", "mish", "hardsigmoid", "hardswish")
    },
    "gelu": lambda x, y: F.gelu(x.clamp(max=1e4)),
    # On Arm, PyTorch's vector loop overflows above this, though its scalar loop does not.
    "gelu tanh": lambda x, y: F.gelu(x.clamp(max=1e38) if IS_ARM else x, approximate="tanh"),
    "pow 0.5": lambda x, y: x**0.5,
    "pow -0.5": lambda x, y: x**-0.5,
    "pow -2": lambda x, y: x**-2.0,
}

SPECIAL = [float("nan"), float("inf"), 0.0, 1e-42, 1e-20, 0.1, 0.5, 1, 2.5, 88.5, 6e4, 1e9, 3e38]


def samples(dtype, seed):
    """Special values first, where PyTorch's vector loop meets them."""
    generator = torch.Generator().manual_seed(seed)
    if not dtype.is_floating_point:
        values = torch.randint(-300, 300, (1031,), generator=generator)
        return values > 0 if dtype == torch.bool else values.to(dtype)
    special = torch.tensor(SPECIAL)
    spread = torch.randn(1005, generator=generator) * torch.logspace(-3, 2, 1005)
    return torch.cat((torch.cat((special, -special)).roll(seed), spread)).to(dtype)
