"""From `expr` to Triton. Triton compiles source text, so this writes some."""

import hashlib
import linecache
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from braze import expr
from braze.backends.triton.kernels import common, maths

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*"}
_BITWISE = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_INFIX = (
    _ARITHMETIC | _BITWISE | {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
)
_IN_TRITON = ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "sin")
_IN_MATHS = ("expm1", "gelu", "gelu_tanh", "log1p", "sigmoid", "sqrt", "tanh", "trunc")
_TEMPLATES = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()},
    **{name: f"tl.{name}({{0}})" for name in _IN_TRITON},
    **{name: f"maths.{name}({{0}})" for name in _IN_MATHS},
    "neg": "-{0}",
    "bitwise_not": "~{0}",
    "div": "maths.divide({0}, {1})",
    "round": "maths.rint({0})",
    "fma": "maths.fma({0}, {1}, {2})",
    "where": "tl.where({0}, {1}, {2})",
    "maximum": "tl.where(({1} > {0}) | ({1} != {1}), {1}, {0})",
    "minimum": "tl.where(({1} < {0}) | ({1} != {1}), {1}, {0})",
    "relu": "tl.where({0} < 0, 0, {0})",
    "silu": "{0} * maths.sigmoid({0})",
}


class Source:
    """A function being written. Values are the names of its variables."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self.depth = 1
        self._operators: dict[str, Callable[..., str]] = {
            **{name: self._applying(template) for name, template in _TEMPLATES.items()},
            "constant": lambda value: self.let(_constant(value)),
            "cast": lambda value, dtype: self.let(_cast(value, dtype)),
        }

    def line(self, text: str) -> None:
        self._lines.append("    " * self.depth + text)

    def let(self, code: str) -> str:
        name = f"v{len(self._lines)}"
        self.line(f"{name} = {code}")
        return name

    def lower(self, node: expr.Expr, inputs: Any, steps: Any = ()) -> str:
        """Write the code of `node`, which has no reduction."""
        name: str = expr.evaluate(node, inputs, self._operators, steps)
        return name

    def function(self, name: str, parameters: Sequence[str]) -> Callable[..., Any]:
        """Define the function, where `inspect` can find its text."""
        rest = "\n".join([f"({', '.join(parameters)}):", *self._lines, ""])
        name = f"{name}_{hashlib.sha256(rest.encode()).hexdigest()[:16]}"
        text, path = f"def {name}{rest}", f"<braze {name}>"
        linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
        scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "common": common, "maths": maths}
        exec(compile(text, path, "exec"), scope)
        function: Callable[..., Any] = scope[name]
        return function

    def _applying(self, template: str) -> Callable[..., str]:
        return lambda *operands: self.let(template.format(*operands))


def _constant(value: float) -> str:
    """By its bits, which keeps NaN, infinity and the sign of zero."""
    bits = int(torch.tensor(value, dtype=torch.float32, device="cpu").view(torch.int32))
    return f"tl.full((1, 1), {bits}, tl.int32).to(tl.float32, bitcast=True)"


def _cast(value: str, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return f"{value} != 0"
    name = str(dtype).replace("torch", "tl")
    if dtype in (torch.float16, torch.bfloat16):
        return f"common.narrow({value}.to(tl.float32), {name}).to(tl.float32)"
    # As in PyTorch, a float wraps around on its way to a narrow integer.
    return f"{value}.to(tl.int64).to({name})" if dtype.itemsize < 4 else f"{value}.to({name})"


@cache
def device_function(node: expr.Expr, inputs: int) -> Any:
    """`node` as a function of a tuple of tiles."""
    source = Source()
    result = source.lower(node, [f"inputs[{number}]" for number in range(inputs)])
    source.line(f"return {result}")
    return triton.jit(source.function("epilogue", ["inputs"]))
