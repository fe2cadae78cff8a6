"""What `braze.sparse` is compared with: spconv's CPU build, and plain PyTorch.

Each takes one item's features and coordinates, and works out its maps or windows itself.
"""

import itertools
import warnings
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

Convolution = Callable[[Tensor, Tensor], Tensor]


def _sum_over_taps(
    product: Callable[[Tensor, int], Tensor], feats: Tensor, coords: Tensor
) -> Tensor:
    """A 3x3x3 submanifold convolution. Neighbours come from a dense grid, the fastest way."""
    side = int(coords.max()) + 3
    places = ((coords[:, 1] + 1) * side + coords[:, 2] + 1) * side + coords[:, 3] + 1
    grid = torch.full((side**3,), -1)
    grid[places] = torch.arange(len(places))
    out = product(feats, 13)
    # Opposite taps have the same links, turned round.
    for tap, (x, y, z) in zip(range(13), itertools.product((-1, 0, 1), repeat=3), strict=False):
        found = grid.index_select(0, places + ((x * side + y) * side + z))
        sites = (found >= 0).nonzero()[:, 0]
        rows = found.index_select(0, sites)
        out.index_add_(0, sites, product(feats.index_select(0, rows), tap))
        out.index_add_(0, rows, product(feats.index_select(0, sites), 26 - tap))
    return out


def gather_mm_scatter(weight: Tensor, bias: Tensor) -> Convolution:
    """With `torch.mm`, in the weight's dtype."""
    taps = weight.flatten(1, 3).permute(1, 2, 0).contiguous()
    return lambda *inputs: _sum_over_taps(lambda x, tap: x @ taps[tap], *inputs).add_(bias)


def gather_onednn_scatter(weight: Tensor, bias: Tensor) -> Convolution:
    """With oneDNN's product on weights packed ahead, which on AMD is much faster than MKL's."""
    onednn = torch.ops.mkldnn
    taps = [onednn._reorder_linear_weight(x.contiguous()) for x in weight.flatten(1, 3).unbind(1)]

    def product(x: Tensor, tap: int) -> Tensor:
        return onednn._linear_pointwise(x, taps[tap], None, "none", [], "")

    return lambda *inputs: _sum_over_taps(product, *inputs).add_(bias)


def gather_int8_scatter(weight: Tensor, bias: Tensor) -> Convolution:
    """With one scale for the input and one for each output, so that all sums stay in int32."""
    scales = weight.flatten(1).abs().amax(1) / 127
    taps = (weight.flatten(1, 3).permute(1, 2, 0) / scales).round().to(torch.int8).contiguous()

    def convolve(feats: Tensor, coords: Tensor) -> Tensor:
        low, high = feats.aminmax()
        scale = torch.maximum(-low, high) / 127
        codes = (feats / scale).round_().to(torch.int8)
        sums = _sum_over_taps(lambda x, tap: torch._int_mm(x, taps[tap]), codes, coords)
        return torch.addcmul(bias, sums.float(), scales * scale)

    return convolve


def spconv(weight: Tensor, bias: Tensor) -> Convolution:
    """The same by spconv, whose CPU build takes no bias in inference."""
    with warnings.catch_warnings(action="ignore"):
        import spconv.pytorch as library

    layer = library.SubMConv3d(weight.shape[-1], len(weight), 3, bias=False).eval()
    layer.weight.data = weight

    def convolve(feats: Tensor, coords: Tensor) -> Tensor:
        x = library.SparseConvTensor(feats, coords, [int(coords.max()) + 1] * 3, 1)
        return layer(x).features.add_(bias)

    return convolve


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """SDPA over [rows, heads, size]."""
    batch = (each.transpose(0, 1)[None] for each in (q, k, v))
    return F.scaled_dot_product_attention(*batch)[0].transpose(0, 1)


def plain_loop(qkv: Tensor, coords: Tensor, window: int) -> Tensor:
    """Windowed attention as one would first write it."""
    cubes = (coords // window).unique(dim=0, return_inverse=True)[1]
    out = torch.empty_like(qkv[:, 0])
    for rows in cubes.argsort().split(cubes.bincount().tolist()):
        out[rows] = attend(*qkv[rows].unbind(1))
    return out


def tuned_loop(qkv: Tensor, coords: Tensor, window: int) -> Tensor:
    """The same, with PyTorch's fastest ways to group, gather and scatter rows."""
    x, y, z = (coords[:, 1:] // window).unbind(1)
    keys, order = (x << 20 | y << 10 | z).sort()
    out = torch.empty_like(qkv[:, 0])
    for rows in order.split(keys.unique_consecutive(return_counts=True)[1].tolist()):
        out.index_copy_(0, rows, attend(*qkv.index_select(0, rows).unbind(1)))
    return out


def cross_block(
    state: Mapping[str, Tensor], heads: int, x: Tensor, mod: Tensor, context: Tensor
) -> Tensor:
    """`ModulatedSparseTransformerCrossBlock` with `qk_rms_norm`, from its state dict."""

    def linear(name: str, rows: Tensor) -> Tensor:
        return F.linear(rows, state[f"{name}.weight"], state[f"{name}.bias"])

    def norm(rows: Tensor, *affine: Tensor) -> Tensor:
        return F.layer_norm(rows.float(), rows.shape[1:], *affine, eps=1e-6).to(rows.dtype)

    def head_norm(name: str, rows: Tensor) -> Tensor:
        gain = state[f"self_attn.{name}_rms_norm.gamma"] * rows.shape[-1] ** 0.5
        return (F.normalize(rows.float(), dim=-1) * gain).to(rows.dtype)

    def split(rows: Tensor, parts: int) -> tuple[Tensor, ...]:
        return rows.unflatten(1, (parts, heads, -1)).unbind(1)

    modulation = linear("adaLN_modulation.1", F.silu(mod))
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.chunk(6, 1)
    q, k, v = split(linear("self_attn.to_qkv", torch.addcmul(shift, norm(x), 1 + scale)), 3)
    h = attend(head_norm("q", q), head_norm("k", k), v)
    x = torch.addcmul(x, linear("self_attn.to_out", h.flatten(1)), gate)
    q = split(linear("cross_attn.to_q", norm(x, state["norm2.weight"], state["norm2.bias"])), 1)
    h = attend(*q, *split(linear("cross_attn.to_kv", context[0]), 2))
    x = x + linear("cross_attn.to_out", h.flatten(1))
    h = linear("mlp.mlp.0", torch.addcmul(mlp_shift, norm(x), 1 + mlp_scale))
    return torch.addcmul(x, linear("mlp.mlp.2", F.gelu(h, approximate="tanh")), mlp_gate)
