"""Adding sparse tensors whose indices differ."""

import torch

from braze.errors import ArgumentError
from braze.sparse.spconv.pytorch.core import SparseConvTensor, sparse_input
from braze.sparse.spconv.sites import Sites, indices_of, keys_of

__all__ = ["sparse_add", "sparse_add_hash_based"]


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum, on every site that any of the tensors has.

    If one of them has all those sites, the result takes its rows and its `indice_dict`, so that an
    inverse convolution can follow. Otherwise rows are sorted.
    """
    sites = [sparse_input(each).sites() for each in tens]
    shapes = {(own.shape, x.features.shape[1]) for own, x in zip(sites, tens, strict=True)}
    if len(shapes) != 1:
        raise ArgumentError("give tensors of one batch size, spatial shape and number of channels")
    ((shape, channels),) = shapes
    keys = keys_of(torch.cat([each.indices for each in sites]), shape)
    distinct, places = torch.unique(keys, return_inverse=True)
    features = torch.cat([each.features for each in tens])
    total = features.new_zeros(len(distinct), channels).index_add_(0, places, features)
    for x, own in zip(tens, places.split([len(each) for each in sites]), strict=True):
        if len(own) == len(distinct) == len(own.unique()):
            return x.replace_feature(total[own])
    result = tens[0].on_sites(total, Sites(indices_of(distinct, shape), shape))
    result.indice_dict = {}
    return result


sparse_add_hash_based = sparse_add
