"""Sampling, by sorting the vocabulary."""

import torch
from torch import Tensor

from braze.backends.base import calls
from braze.backends.reference.layers import widen


def sample(call: calls.Sample) -> Tensor:
    """Each filter sets a floor under the weights, so tied tokens stay or go together."""
    logits = widen(call.logits)
    vocabulary = logits.shape[1]
    if call.allowed is not None:
        ids = torch.arange(vocabulary, device=logits.device)
        is_allowed = (call.allowed[:, ids // 32] >> ids % 32 & 1).bool()
        logits = logits.where(is_allowed, logits - torch.inf)
    greedy, best = call.temperature == 0, logits.amax(-1, keepdim=True)
    temperature = call.temperature.masked_fill(greedy, 1)[:, None]
    weights = ((logits - best) / temperature).exp()

    ranked = weights.sort(descending=True).values
    top_k = call.top_k.long().masked_fill(call.top_k == 0, vocabulary).clamp(max=vocabulary)
    floor = ranked.gather(1, top_k[:, None] - 1)
    mass = (ranked * (ranked >= floor)).cumsum(-1)
    nucleus = (mass < call.top_p[:, None] * mass[:, -1:]).sum(-1, keepdim=True)
    nucleus_floor = ranked.gather(1, nucleus) * (call.top_p[:, None] < 1)
    floor = floor.maximum(nucleus_floor).maximum(call.min_p[:, None])

    running = (weights * (weights >= floor)).cumsum(-1)
    total = running[:, -1:]
    drawn = ((running <= call.uniform[:, None] * total) & (running < total)).sum(-1)
    return torch.where(greedy, logits.argmax(-1), drawn).where(best[:, 0].isfinite(), -1)
