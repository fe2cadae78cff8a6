"""Drawing the next token."""

import math

import torch
from torch import Tensor

from braze.backends.base import calls
from braze.errors import ArgumentError
from braze.ops import checks, dispatch, layout
from braze.runtime.arithmetic import cdiv


def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    uniform: Tensor,
    *,
    allowed: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Draw a token id for each row of `logits`. The other arguments hold one number a row.

    Temperature 0 takes the largest logit. Otherwise `top_k` (0 is off), then `top_p`, then
    `min_p` drop tokens, keeping ties. The draw is the first id at which the running share of the
    remaining probability exceeds `uniform`, so the caller owns the randomness.

    `allowed` is int32, with a row for each of `logits`. Before all else, -inf is added to the logit
    of token `t` if bit `t % 32` of word `t // 32` is clear.

    A row that is no distribution gives -1: one with NaN or +inf in it, or with only -inf.
    """
    checks.floats("logits", logits, ("rows", "vocabulary"))
    rows, vocabulary = logits.shape
    if not vocabulary:
        raise ArgumentError("logits must have at least one column")
    checks.indices("top_k", top_k, (rows,))
    checks.within("top_k", top_k, 0, math.inf)
    for name, values, high in (
        ("temperature", temperature, math.inf),
        ("top_p", top_p, 1),
        ("min_p", min_p, 1),
        ("uniform", uniform, 1),
    ):
        checks.floats(name, values, (rows,))
        checks.within(name, values, 0, high)

    arguments = [logits, temperature, top_k, top_p, min_p, uniform]
    if allowed is not None:
        checks.tensor("allowed", allowed, (torch.int32,), (rows, cdiv(vocabulary, 32)))
        arguments.append(allowed)
    call = calls.Sample(*(layout.dense(argument.detach()) for argument in arguments))
    return dispatch.run(call, [dispatch.Output("out", out, (rows,), torch.int64, (rows,))])[0]
