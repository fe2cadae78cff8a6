"""Operators for sparse voxels."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from braze import expr
from braze.backends.base import sparse_calls as calls
from braze.backends.base.calls import References
from braze.backends.reference.fused import EXPR_OPERATORS, loaded
from braze.backends.reference.layers import widen


def neighbour_map(call: calls.NeighbourMap) -> Tensor:
    """Search the sorted voxels, a tap at a time."""
    sites = call.sites.long()
    found = sites.new_full((len(call.offsets), len(sites)), -1, dtype=torch.int32)
    if not len(call.coords):
        return found
    keys, rows = calls.voxel_keys(call.coords, call.axis_bits).sort(stable=True)
    for tap, offset in enumerate(F.pad(call.offsets, (1, 0))):
        places = sites + offset
        inside = (places[:, 1:] >> call.axis_bits == 0).all(1)
        wanted = calls.voxel_keys(places, call.axis_bits)
        nearest = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
        found[tap] = torch.where(inside & (keys[nearest] == wanted), rows[nearest], -1)
    return found


def sparse_conv(call: calls.SparseConv) -> Tensor:
    """Gather, multiply and scatter, a tap at a time. The input is never quantised."""
    x, (taps, site_count), weights = widen(call.x), call.neighbours.shape, call.weight
    if not isinstance(weights, Tensor):
        stacked = torch.unflatten(weights.unpack(), 0, (taps, -1))
        weights = stacked[:, : call.out_channels].transpose(0, 1)
    out = x.new_zeros(site_count, call.out_channels)
    for rows, weight in zip(call.neighbours, weights.to(x.dtype).unbind(1), strict=True):
        sites = (rows >= 0).nonzero()[:, 0]
        product = F.linear(x.index_select(0, rows[sites]), weight)
        out.index_add_(0, sites, product.to(out.dtype))  # Autocast may have narrowed it.
    return expr.evaluate(call.epilogue, [out, *map(loaded, call.operands)], EXPR_OPERATORS)


def indexed_attention(call: calls.IndexedAttention) -> Tensor:
    """Windows of about one size are padded into one batch, so there are few calls."""
    query = widen(call.query)
    key, value = call.key.to(query.dtype), call.value.to(query.dtype)
    out = query.new_zeros(*query.shape[:2], value.shape[2])
    key_counts = call.key_starts.diff()
    in_use = (key_counts > 0) & (call.query_starts.diff() > 0)
    size_classes = key_counts.float().log2().ceil()
    for size_class in torch.unique(size_classes[in_use]):
        windows = (in_use & (size_classes == size_class)).nonzero()[:, 0]
        queries, is_query = _padded(call.query_rows, call.query_starts, windows)
        keys, is_key = _padded(call.key_rows, call.key_starts, windows)
        batch = _gather(query, queries), _gather(key, keys), _gather(value, keys)
        result = F.scaled_dot_product_attention(*batch, is_key[:, None, None])
        out[queries[is_query]] = result.transpose(1, 2)[is_query].to(out.dtype)
    # With no window at all, the result must still take part in a backward pass.
    return out if in_use.any() else out + (query[:0].sum() + key[:0].sum() + value[:0].sum())


def _padded(rows: Tensor, starts: Tensor, windows: Tensor) -> tuple[Tensor, Tensor]:
    """[windows, longest] rows, each window repeating its last, and which are not repeats."""
    first, stop = starts[windows, None], starts[windows + 1, None]
    positions = first + torch.arange(int((stop - first).max()), device=rows.device)
    return rows[torch.minimum(positions, stop - 1)], positions < stop


def _gather(x: Tensor, rows: Tensor) -> Tensor:
    """[windows, heads, longest, size]."""
    return x.index_select(0, rows.flatten()).view(*rows.shape, *x.shape[1:]).transpose(1, 2)


def group_norm(call: calls.GroupNorm) -> Tensor:
    """Normalise one span at a time."""
    x = torch.unflatten(widen(call.x), 1, (call.groups, call.x.shape[1] // call.groups))
    parts = [x[:0]]
    if x.numel():
        for item in torch.split(
            x, [stop - first for first, stop in pairwise(call.starts.tolist())]
        ):
            centred = item - _group_means(item)
            variance = _group_means(centred.square())
            parts.append(centred * torch.rsqrt(variance + call.eps))
    out = (torch.cat(parts) if x.numel() else x).flatten(1)
    if call.gain is not None:
        out = out * call.gain
    return out if call.bias is None else out + call.bias


def _group_means(item: Tensor) -> Tensor:
    """One dimension at a time: PyTorch sums over two at once far less accurately."""
    return item.mean(0).mean(1, keepdim=True)


def head_norm(call: calls.HeadNorm) -> Tensor:
    """Scale each head to unit length, and then by its gain."""
    unit = F.normalize(widen(call.x), dim=-1, eps=calls.SMALLEST_NORM)
    return unit * call.gain * float(call.x.shape[2] ** 0.5)


def activate(call: calls.Activate) -> Tensor:
    """PyTorch's own function."""
    return EXPR_OPERATORS[call.activation](widen(call.x))


OPERATORS: References = {
    calls.NeighbourMap: neighbour_map,
    calls.SparseConv: sparse_conv,
    calls.IndexedAttention: indexed_attention,
    calls.GroupNorm: group_norm,
    calls.HeadNorm: head_norm,
    calls.Activate: activate,
}
