"""An operation of the queue, as builders see it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from braze.expr import Expr
from braze.fusion.layout import Layout

Kind = Literal["elementwise", "cat", "reduction", "matmul", "convolution", "attention", "opaque"]


@dataclass(frozen=True, eq=False)
class Form:
    """What a call does, apart from its tensors' and scalars' values. Equal forms are one object.

    The inputs of `expression` are the operands, and then the scalars. `dims` are those reduced,
    or the one that `cat` joins along. `is_large` says whether fusing would repay its overhead.
    """

    name: str
    kind: Kind
    layouts: tuple[Layout, ...]
    result: Layout
    expression: Expr | None
    scalar_count: int
    dims: tuple[int, ...]
    options: Mapping[str, Hashable]
    is_large: bool


class Operand(NamedTuple):
    """A view of the result of the operation whose id is `source`, or of an input if negative."""

    source: int
    layout: Layout


@dataclass(frozen=True, eq=False)
class Operation(Form):
    """A queued call: `name`, `operands`, and the layout of its `result`.

    Ids rise along the queue. `last_use` is that of the last operation to read the result, or
    None if the program still holds it.
    """

    id: int
    operands: tuple[Operand, ...]
    last_use: int | None

    def outlives(self, other: "Operation") -> bool:
        """Whether the result is still needed once `other` has run."""
        return self.last_use is None or self.last_use > other.id
