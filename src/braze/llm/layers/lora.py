"""LoRA adapters on the device, beside the base weights, which they never touch.

Each loaded adapter has a number, and each row of a step names one. Number 0 is no adapter.
"""

from collections.abc import Collection, Mapping, Sequence

import torch

from braze import ops
from braze.llm.limits import MAX_STEP_TOKENS
from braze.llm.sources.adapter import Factors
from braze.ops.lora import LoraStack, lora_update
from braze.runtime.memory import allocate


class _Bank:
    """All adapters' factors for one named weight, cut to the outputs and inputs held here."""

    def __init__(self, outputs: Sequence[range], inputs: range, device: torch.device) -> None:
        self._outputs, self._inputs, self._device = outputs, inputs, device
        self.width = sum(map(len, outputs))
        self.spans: dict[int, tuple[int, int]] = {}  # by number: the first row, and the rank
        self.stack: LoraStack  # There is none until `change`.

    def change(
        self,
        kept: Collection[int],
        added: Mapping[int, tuple[torch.Tensor, torch.Tensor]],
        count: int,
    ) -> None:
        """Numbers are below `count`. With nothing `kept`, no earlier state is trusted."""
        spans = {number: span for number, span in self.spans.items() if number in kept}
        held = _end(spans)
        for number, (factor, _) in added.items():
            spans[number] = _first_gap(spans, len(factor)), len(factor)
        if held and _end(spans) <= len(self.stack.a) <= 2 * _end(spans):
            a, b = self.stack.a, self.stack.b
        else:  # Room to spare, so that loading many adapters copies each only a few times.
            rows = _end(spans) + held // 2
            a, b = (
                allocate((rows, width), torch.float32, self._device)
                for width in (len(self._inputs), self.width)
            )
            if held:
                a[:held], b[:held] = self.stack.a[:held], self.stack.b[:held]
        for number, (whole_a, whole_b) in added.items():
            first, rank = spans[number]
            a[first : first + rank] = whole_a[:, self._inputs.start : self._inputs.stop]
            runs = [whole_b[:, run.start : run.stop] for run in self._outputs]
            b[first : first + rank] = torch.cat(runs, dim=1)
        table = [spans.get(number, (0, 0)) for number in range(count)]
        max_rank = max(rank for _, rank in table)
        self.stack = LoraStack(
            a, b, torch.tensor(table, dtype=torch.int32, device=self._device), max_rank
        )
        self.spans = spans


def _end(spans: Mapping[int, tuple[int, int]]) -> int:
    return max(map(sum, spans.values()), default=0)


def _first_gap(spans: Mapping[int, tuple[int, int]], size: int) -> int:
    start = 0
    for first, rank in sorted(spans.values()):
        if first - start >= size:
            break
        start = first + rank
    return start


class Adapters:
    """A model's loaded adapters, and which of them each row of the step at hand uses."""

    def __init__(self) -> None:
        self._layers: list[LoraLayer] = []
        self.ids: dict[int, torch.Tensor] = {}  # by their length
        self._buffers: dict[int, torch.Tensor] = {}  # by their width

    def add_layer(
        self, outputs: Mapping[str, Sequence[range]], inputs: range, device: torch.device
    ) -> "LoraLayer":
        banks = {name: _Bank(rows, inputs, device) for name, rows in outputs.items()}
        self._layers.append(LoraLayer(self, banks))
        return self._layers[-1]

    def change(self, kept: Collection[int], added: Mapping[int, Factors]) -> None:
        """Drop all but `kept`, and load `added`. Graphs that use adapters are void afterwards."""
        count, kept = max(0, *kept, *added) + 1, set(kept)
        for layer in self._layers:
            for name, bank in layer.banks.items():
                own = {number: each[name] for number, each in added.items() if name in each}
                bank.change(kept, own, count)

    def use(self, *ids: torch.Tensor) -> None:
        """Give the adapters' numbers for the step's tokens and for its outputs, or else nothing.

        The end of the last layer gets only the outputs' rows, so a layer tells the two by length.
        """
        self.ids = {len(each): each for each in ids}

    def buffer(self, width: int, device: torch.device) -> torch.Tensor:
        if width not in self._buffers:
            self._buffers[width] = allocate((MAX_STEP_TOKENS, width), torch.float32, device)
        return self._buffers[width]


class LoraLayer:
    """The adapters of one projection, whose outputs are those of `banks` side by side."""

    def __init__(self, adapters: Adapters, banks: dict[str, _Bank]) -> None:
        self._adapters, self.banks = adapters, banks

    def updates(
        self, x: torch.Tensor, bias: torch.Tensor | None, norm: ops.RmsNorm | None = None
    ) -> torch.Tensor | None:
        """For each row, `bias` plus its adapter's update. None if no row has one."""
        ids, banks = self._adapters.ids.get(len(x)), self.banks.values()
        if ids is None or not any(bank.spans for bank in banks):
            return None
        width = sum(bank.width for bank in banks)
        updates, end = self._adapters.buffer(width, x.device)[: len(x)], 0
        for bank in banks:
            columns = slice(end, end := end + bank.width)
            own_bias = None if bias is None else bias[columns]
            lora_update(x, bank.stack, ids, own_bias, norm=norm, out=updates[:, columns])
        return updates
