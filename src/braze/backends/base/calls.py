"""One record per operator: the arguments of a call, checked and in regular form.

A backend may rely on these: all tensors are on one device; each has a dense last dimension
(a linear's plain weight may instead have a dense first one); indices were in range when the call
was made; and an output shares no memory with an input, except exactly where a record allows it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from braze.backends.base.weights import PackedWeight
from braze.expr import Expr


@dataclass(frozen=True)
class Call:
    """The base of all operator calls."""

    def tensors(self) -> Iterator[Tensor]:
        """Every tensor among the arguments."""
        for value in vars(self).values():
            if isinstance(value, Tensor):
                yield value
            elif isinstance(value, tuple):
                yield from value

    def packed_weights(self) -> list[PackedWeight]:
        """Every packed weight among the arguments."""
        # Much faster than isinstance, which an abstract class answers in Python.
        return [each for each in vars(self).values() if PackedWeight in type(each).__mro__]


Launchers = dict[type[Call], Callable[[Any, Sequence[Tensor]], None]]
"""A tuned backend's table: for each kind of call, what launches it with its outputs."""

References = dict[type[Call], Callable[[Any], Tensor | tuple[Tensor, ...]]]
"""The reference's table: for each kind of call, what computes its results."""


@dataclass(frozen=True)
class Linear(Call):
    """`epilogue` of the product of `x` [rows, in], RMS-normalised if there is a gain, and `weight`.

    The epilogue's inputs are the product (when gated, its two halves) and then `operands`, which
    are shaped like the output. The output may be an operand.
    """

    x: Tensor
    weight: Tensor | PackedWeight
    gated: bool
    norm_gain: Tensor | None
    norm_eps: float
    epilogue: Expr
    operands: tuple[Tensor, ...]


@dataclass(frozen=True)
class Embedding(Call):
    """The rows `ids` [count] of `table`."""

    ids: Tensor
    table: Tensor | PackedWeight


@dataclass(frozen=True)
class Norm(Call):
    """RMSNorm of `x` [rows, width] plus `residual`, or LayerNorm if `centred`.

    With a residual, the second output is the sum. Either output may be `x` or `residual`.
    """

    x: Tensor
    residual: Tensor | None
    gain: Tensor | None
    bias: Tensor | None
    eps: float
    centred: bool


@dataclass(frozen=True)
class Rotary(Call):
    """Pairs of `x` [tokens, heads, size] turned by each token's angles. The output may be `x`."""

    x: Tensor
    positions: Tensor
    cos: Tensor
    sin: Tensor
    interleaved: bool


@dataclass(frozen=True)
class WriteKv(Call):
    """Store keys and values in their slots of the caches. It has no other output.

    Caches of integers are in the format of `kv_codes`, here and in `PagedAttention`.
    """

    key: Tensor
    value: Tensor
    key_cache: Tensor
    value_cache: Tensor
    slots: Tensor


@dataclass(frozen=True)
class Scoring:
    """How attention scores keys. The last query of a sequence lines up with its last key."""

    scale: float
    causal: bool
    window: int | None
    soft_cap: float | None


@dataclass(frozen=True)
class PagedAttention(Call):
    """Attention of packed queries over each sequence's pages of the caches.

    With no `value_cache`, a value is the first `value_size` components of its key. `sinks` holds
    one more score for each query head, which joins the softmax unscaled and has no value.
    """

    query: Tensor
    key_cache: Tensor
    value_cache: Tensor | None
    page_table: Tensor
    query_starts: Tensor
    context_lengths: Tensor
    scoring: Scoring
    value_size: int
    sinks: Tensor | None


@dataclass(frozen=True)
class VarlenAttention(Call):
    """Attention of packed queries over packed keys and values. `sinks` are as when paged.

    With `low_precision`, a backend may round as it does with an integer cache of int16 keys.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    query_starts: Tensor
    key_starts: Tensor
    scoring: Scoring
    sinks: Tensor | None
    low_precision: bool = False


@dataclass(frozen=True)
class Sample(Call):
    """One token id for each row of `logits`; the other tensors hold one number a row."""

    logits: Tensor
    temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    uniform: Tensor
    allowed: Tensor | None = None  # int32 [rows, words], with a bit for each token
