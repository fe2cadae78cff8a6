"""Plans, found by the relative form of a queue in a trie, and kept in the kernel cache."""

import hashlib
import inspect
import json
import marshal
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from braze.errors import ArgumentError, warn_once
from braze.fusion.layout import Layout, indices, same_places
from braze.fusion.operation import Operand, Operation
from braze.fusion.plan.protocol import Builder, Optimization
from braze.fusion.plan.trie import PrefixTrie
from braze.runtime.cache import kernel_cache

_END = "end"
_MOST_PLANS = 4096
# Plans that start with the same operation share an entry of the cache.
_MOST_IN_ENTRY = 256


class Plan(NamedTuple):
    """What runs the first `length` operations. With no builder, PyTorch runs the first.

    The choice was made on `seen` words of the relative form.
    """

    builder: Builder | None
    optimization: Optimization | None
    length: int
    seen: int


def _order(layout: Layout) -> list[int]:
    """Each stride's rank, doubled, and plus 1 if there is a gap below it."""
    dims = [
        (step, size) for step, size in zip(layout.strides, layout.shape, strict=True) if size > 1
    ]
    steps, reaches = sorted({0, *(step for step, _ in dims)}), {0, 1, *(a * b for a, b in dims)}
    return [2 * steps.index(step) + (step not in reaches) for step, _ in dims]


def relative_form(operations: Sequence[Operation]) -> Iterator[str]:
    """A word for each operation: tensors renumbered, sizes as symbols, and no scalars' values."""
    places = {operation.id: place for place, operation in enumerate(operations)}
    sizes, outsiders = {1: 1}, dict[int, int]()

    def form(layout: Layout) -> object:
        symbols = [sizes.setdefault(size, len(sizes) + 1) for size in layout.shape]
        return layout.dtype, symbols, _order(layout)

    def source(operand: Operand) -> object:
        if operand.source not in places:
            return ~outsiders.setdefault(operand.source, len(outsiders))
        result = operations[places[operand.source]].result
        is_whole = same_places(operand.layout, result)
        return (
            places[operand.source],
            is_whole or indices(operand.layout, result) is not None,
            is_whole,
        )

    for each in operations:
        operands = [(source(operand), form(operand.layout)) for operand in each.operands]
        lifetime = None if each.last_use is None else places[each.last_use]
        facts = each.name, each.expression, each.dims, each.options, each.is_large, lifetime
        yield _digest(repr((facts, operands, form(each.result))).encode())
    yield _END


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=12).hexdigest()


@cache
def _own_source() -> str:
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return _digest(b"".join(path.read_bytes() for path in paths))


def _code(kind: type) -> bytes:
    try:
        return Path(inspect.getfile(kind)).read_bytes()
    except (OSError, TypeError):
        members = (getattr(each, "fget", each) for each in vars(kind).values())
        return marshal.dumps([x.__code__ for x in members if inspect.isfunction(x)], 2)


def _plain(value: object) -> str:
    """Plain data, written alike in every process. Of anything else, only the name."""
    if isinstance(value, int | float | str | torch.dtype):
        return repr(value)
    if isinstance(value, dict):
        return _plain(list(value.items()))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_plain, value))}]"
    if isinstance(value, set | frozenset):
        return _plain(sorted(map(_plain, value)))
    return getattr(value, "__qualname__", type(value).__qualname__)


def _identity(builder: Builder) -> str:
    """Changes with a builder's code or plain attributes, so that its old plans are not used."""
    kinds = [kind for kind in type(builder).__mro__ if kind not in Builder.__mro__]
    code = _digest(b"".join(map(_code, kinds)))
    return f"{builder.name} {type(builder).__qualname__} {_plain(vars(builder))} {code}"


class PlanStore:
    """A plan hangs where the last builder closed, so it serves whatever follows that point."""

    def __init__(self, scope: str, builders: Sequence[Builder]) -> None:
        self._builders = builders
        self._scope = "\n".join(("fusion plans", scope, _own_source(), *map(_identity, builders)))
        self._trie: PrefixTrie[Plan] = PrefixTrie(_MOST_PLANS)

    def plan(self, operations: Sequence[Operation]) -> tuple[Plan, bool]:
        """The plan for the start of `operations`, and whether the builders had to run for it."""
        words = relative_form(operations)
        if not self._trie.has_branch(first := next(words)):
            self._load(first)
        if (plan := self._trie.find(chain([first], words))) is not None:
            return plan, False
        plan = self._explore(operations)
        deciding = list(islice(relative_form(operations), plan.seen))
        self._trie.insert(deciding, plan)
        self._save(deciding, plan)
        return plan, True

    def _explore(self, operations: Sequence[Operation]) -> Plan:
        for builder in self._builders:
            builder.reset()
        seen = 0
        while seen <= len(operations) and (takers := [x for x in self._builders if x.is_open]):
            for builder in takers if seen < len(operations) else ():
                builder.add(operations[seen])
            seen += 1
        ready = [builder for builder in self._builders if builder.is_ready]
        if not ready:
            return Plan(None, None, 1, seen)
        best = max(reversed(ready), key=lambda builder: builder.score)  # A tie goes to the user's.
        if not 0 < len(best) <= min(seen, len(operations)):
            raise ArgumentError(f"builder {best.name} is ready, but its length is {len(best)}")
        return Plan(best, best.build(), len(best), seen)

    def _entries(self, first: str) -> list[Any]:
        stored = kernel_cache().get(f"{self._scope}\n{first}")
        return [] if stored is None else list(json.loads(stored))

    def _load(self, first: str) -> None:
        for words, number, length, state in self._entries(first):
            builder = None if number is None else self._builders[number]
            optimization = None if builder is None else builder.restore(state)
            self._trie.insert(words, Plan(builder, optimization, length, len(words)))

    def _save(self, words: Sequence[str], plan: Plan) -> None:
        number = next((n for n, x in enumerate(self._builders) if x is plan.builder), None)
        state = None if plan.optimization is None else plan.optimization.state()
        entries = [*self._entries(words[0]), [words, number, plan.length, state]]
        try:
            content = json.dumps(entries[-_MOST_IN_ENTRY:])
        except (TypeError, ValueError):
            warn_once(
                f"a {type(plan.optimization).__name__}'s state is not JSON, so it is not kept"
            )
        else:
            kernel_cache().put(f"{self._scope}\n{words[0]}", content.encode(), "plan")
