"""Sorting a call's (token, expert) pairs by expert, inside the kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from braze.backends.cpu.arguments import Workspace
from braze.backends.cpu.kernels.matmul.core import BLOCK_ROWS
from braze.backends.cpu.language import Array, Int, Kernel, Value, Var


class Run(NamedTuple):
    """Consecutive sorted pairs of one expert: few enough for one pass over its weights."""

    expert: Value
    first: Value
    rows: Value


class Held(NamedTuple):
    """Which experts a call holds, as `expert_calls.Moe` describes them."""

    shared: Int
    first_expert: Int
    highest_id: Int


class Plan(NamedTuple):
    """Its memory depends on the shapes alone, so a replay can follow any routing."""

    tokens: Array  # of each sorted pair
    weights: Array  # of each sorted pair
    cursors: Array  # of each expert, while sorting
    run_experts: Array
    run_starts: Array  # The entry after the last run's is the number of pairs.
    pairs: Array  # One number: how many of the call's pairs these experts serve.

    @classmethod
    def workspace(cls, pairs: int, experts: int) -> tuple[Workspace, ...]:
        """What to pass at the launch, in the order of the fields."""
        runs = Workspace(torch.int64, (experts + pairs // BLOCK_ROWS + 1,))
        tokens, cursors = Workspace(torch.int64, (pairs,)), Workspace(torch.int64, (experts,))
        return (
            tokens,
            Workspace(torch.float32, (pairs,)),
            cursors,
            runs,
            runs,
            Workspace(torch.int64, (1,)),
        )

    def fill(self, k: Kernel, ids: Array, weights: Array, held: Held) -> None:
        """A counting sort, by one thread. It is stable, which fixes the order of a token's sum."""
        experts = self.cursors.size(0)
        routed, pairs = experts - held.shared, self.tokens.size(0)

        def for_each_pair(visit: Callable[[Value, Value, Value | float], None]) -> None:
            with k.loop(ids.size(0)) as token:
                with k.loop(ids.size(1)) as slot:
                    expert = k.checked(ids[token, slot], -1, held.highest_id) - held.first_expert
                    with k.when((expert >= 0) & (expert < routed)):
                        visit(token, expert, weights[token, slot])
                with k.loop(routed, experts) as expert:
                    visit(token, expert, 1.0)

        def count(_token: Value, expert: Value, _weight: Value | float) -> None:
            self.cursors[expert] += 1

        def place(token: Value, expert: Value, weight: Value | float) -> None:
            # Another thread of the caller's could change `ids` between the two passes.
            pair = k.checked(self.cursors[expert], 0, pairs - 1)
            self.tokens[pair], self.weights[pair], self.cursors[expert] = token, weight, pair + 1

        for array in (self.cursors, self.tokens):
            with k.loop(array.size(0)) as index:
                array[index] = 0
        for_each_pair(count)
        start, runs = Var(0), Var(0)
        with k.loop(experts) as expert:
            stop = start.value + self.cursors[expert]
            with k.loop(start.value, stop, BLOCK_ROWS) as first:
                self.run_experts[runs.value], self.run_starts[runs.value] = expert, first
                runs.value += 1
            self.cursors[expert], start.value = start.value, stop
        self.run_starts[runs.value] = self.pairs[0] = start.value
        for_each_pair(place)

    def run(self, index: Value) -> Run:
        first = self.run_starts[index]
        return Run(self.run_experts[index], first, self.run_starts[index + 1] - first)

    @contextmanager
    def waves(self, k: Kernel, capacity: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over ranges of runs with at most `capacity` pairs, which must hold any one run."""
        pairs, first, stop = self.pairs[0], Var(0), Var(0)

        def has_room() -> Value:
            exists = self.run_starts[stop.value] < pairs
            end = self.run_starts[stop.value + exists]
            return exists & (end - self.run_starts[first.value] <= capacity)

        with k.repeat(lambda: self.run_starts[first.value] < pairs):
            with k.repeat(has_room):
                stop.value += 1
            yield first.value, stop.value
            first.value = stop.value
