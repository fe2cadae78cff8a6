"""How many ranks there are of each kind, and which part of the model each holds."""

import math
from dataclasses import dataclass
from itertools import pairwise

from braze import settings
from braze.errors import ArgumentError
from braze.llm.sources.config import ModelConfig
from braze.runtime.arithmetic import cdiv


def split(size: int, parts: int, unit: int = 1) -> list[range]:
    """Near-equal runs of `range(size)`, which start at multiples of `unit` if there are enough."""
    unit = unit if size >= unit * parts else 1
    units = cdiv(size, unit)
    ends = (min(cdiv(units * part, parts) * unit, size) for part in range(parts + 1))
    return [range(*pair) for pair in pairwise(ends)]


def split_heads(heads: int, keys: int, parts: int) -> list[tuple[range, range]]:
    """Each rank's query heads and key heads. With more ranks than key heads, those are copied."""
    group = heads // keys
    if parts <= keys:
        return [(range(own.start * group, own.stop * group), own) for own in split(keys, parts)]
    return [
        (range(key * group + own.start, key * group + own.stop), range(key, key + 1))
        for key, sharers in enumerate(split(parts, keys))
        for own in split(group, len(sharers))
    ]


@dataclass(frozen=True)
class Layout:
    tensor: int
    pipeline: int
    data: int
    splits_experts: bool

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline * self.data


def plan_layout(
    config: ModelConfig, tensor: int, pipeline: int, data: int, split_experts: bool | None
) -> Layout:
    """Refuse what cannot work. By default, replicas of a mixture share out its experts."""
    experts, width = config.routed_experts
    if split_experts and (not experts or data == 1):
        lack = "a data_parallel_size above 1" if experts else "a mixture of experts"
        raise ArgumentError(f"enable_expert_parallel needs {lack}")
    splits_experts = experts > 0 and data > 1 and split_experts is not False
    narrowest = min(config.intermediate_size, width or math.inf)
    limits = [
        ("tensor", tensor, config.num_attention_heads, "attention heads"),
        ("tensor", tensor, narrowest, "columns in an MLP"),
        ("tensor", tensor, config.vocab_size, "tokens"),
        ("pipeline", pipeline, config.num_hidden_layers, "layers"),
    ]
    if splits_experts:
        limits.append(("data", data, experts, "experts to share out"))
    for kind, size, most, things in limits:
        if size > most:
            raise ArgumentError(
                f"{kind}_parallel_size is {size}, but the model has only {most} {things}"
            )
    current = settings.current()
    if tensor > 1 and multiplies_in_torch() and current.quantization != "none":
        raise ArgumentError(
            'BRAZE_OVERLAP_GEMM=torch needs float weights; pass quantization="none"'
        )
    return Layout(tensor, pipeline, data, splits_experts)


def multiplies_in_torch() -> bool:
    return settings.current().overlap and settings.current().overlap_gemm == "torch"


@dataclass(frozen=True)
class Shard:
    """One rank's position in a layout."""

    layout: Layout
    replica: int
    stage: int
    index: int  # among the ranks that split the stage's tensors

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.layout.pipeline - 1

    @property
    def part_name(self) -> str:
        """Which weights the rank holds. Ranks that hold the same have the same name."""
        layout = self.layout
        places = {
            "tensor rank": (self.index, layout.tensor),
            "stage": (self.stage, layout.pipeline),
            "expert rank": (self.replica, layout.data if layout.splits_experts else 1),
        }
        return ", ".join(
            f"{kind} {place + 1} of {count}" for kind, (place, count) in places.items() if count > 1
        )
