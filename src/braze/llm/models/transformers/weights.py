"""Gives a model its weights, one at a time: matrices packed, and the rest in float32."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Conv1D

from braze import ops
from braze.errors import ModelError, warn_once
from braze.llm.layers.loader import PADDING_ROOM, layer_format
from braze.llm.layers.packed import PackedWeights
from braze.llm.models.transformers.checkpoint import ConvertedCheckpoint
from braze.llm.models.transformers.experts import expert_matrices, pack_experts, routed_share
from braze.nn import PackedTensor

# Layers with no more outputs than this give gates or step sizes: cheap, and sensitive to error.
_FEW_OUTPUTS = 64
_LARGE_SHARE = 0.25


class _Weight(NamedTuple):
    module: str
    name: str
    source: str  # in the checkpoint
    format: ops.WeightFormat | None  # None for one that is not packed
    share: float  # of it, that one token reads


class Weights:
    """Where each weight of `skeleton` comes from, and how it is held."""

    def __init__(
        self, skeleton: Any, checkpoint: ConvertedCheckpoint, format: ops.WeightFormat
    ) -> None:
        self._checkpoint, self._format = checkpoint, format
        self._towers = _towers(skeleton)
        missing, self.unexpected = checkpoint.mismatches()
        self._weights = list(self._plan(skeleton, missing))
        self.count = sum(count for count, _, _ in self._distinct())

    @property
    def bytes_needed(self) -> float:
        """The largest tensor is held while it is converted and packed: three times at most."""
        sizes = list(self._distinct())
        return sum(held for _, _, held in sizes) + 3 * max(stored for _, stored, _ in sizes)

    @property
    def bytes_read(self) -> int:
        """By one decode step."""
        return int(sum(self._sizes(each)[2] * each.share for each in self._weights))

    def warn_of_floats(self) -> None:
        sizes = self._checkpoint.sizes()
        floats = {each.source: sizes[each.source][0] for each in self._weights if not each.format}
        if self._format.is_quantized and sum(floats.values()) > _LARGE_SHARE * self.count:
            warn_once(
                f"{self._checkpoint.path}: {sum(floats.values()) / self.count:.0%} of the weights, "
                f"such as {max(floats, key=floats.__getitem__)}, are in layers that Braze cannot "
                "quantise, and stay in float32"
            )

    def load(
        self,
        model: Any,
        device: torch.device,
        packed: PackedWeights,
        on_read: Callable[[int], None],
    ) -> None:
        """Fill `model`, which is built as the skeleton was."""

        def read(source: str) -> torch.Tensor:
            on_read(self._checkpoint.sizes()[source][0])
            return self._checkpoint.tensor(source).to(device)

        for name in self._towers:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, None)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))

        held: dict[tuple[str, object], torch.Tensor] = {}  # Tied weights stay one.
        stacks: dict[tuple[str, Any], list[Callable[[], torch.Tensor]]] = defaultdict(list)
        for path, name, source, format, _ in self._weights:
            module, key = model.get_submodule(path), (source, format and format.name)
            if name in expert_matrices(module):
                stacks[path, format].append(partial(read, source))
                continue
            old = getattr(module, name)
            if key in held:
                new = held[key]
            elif format is None:
                new = read(source).to(old.dtype)
            else:
                is_transposed = isinstance(module, Conv1D)
                pack = partial(_pack, partial(read, source), format, is_transposed)
                new = PackedTensor(packed.get(key, pack)[0], torch.float32)
                new = new.t() if is_transposed else new
            held[key] = new
            (module._parameters if name in module._parameters else module._buffers)[name] = new
        for (path, format), (up, down) in stacks.items():
            pack_experts(model.get_submodule(path), up, down, format, partial(packed.get, path))

    def _distinct(self) -> Iterator[tuple[int, int, float]]:
        return map(self._sizes, {(x.source, x.format): x for x in self._weights}.values())

    def _sizes(self, weight: _Weight) -> tuple[int, int, float]:
        """Its elements, its bytes in the file, and those in memory."""
        count, stored = self._checkpoint.sizes()[weight.source]
        if weight.format is None:
            return count, stored, 4 * count
        bits = weight.format.bits_per_weight
        return count, stored, stored if bits is None else count * bits / 8 * PADDING_ROOM

    def _plan(self, model: Any, missing: set[str]) -> Iterator[_Weight]:
        aliases = defaultdict(list)
        for name, tensor in model.state_dict(keep_vars=True).items():
            aliases[id(tensor)].append(name)
        towers = tuple(f"{name}." for name in self._towers)
        for path, module in model.named_modules():
            if f"{path}.".startswith(towers):
                continue
            first = expert_matrices(module)
            share = routed_share(module) if first else float(not isinstance(module, nn.Embedding))
            own = dict.fromkeys([*first, *module._parameters, *module._buffers])
            for name in own:
                tensor, whole = getattr(module, name), f"{path}.{name}".lstrip(".")
                names = [whole, *aliases[id(tensor)]]
                if source := next((each for each in names if each in self._checkpoint), None):
                    format = self._format_of(model, module, path, name)
                    yield _Weight(path, name, source, format, share)
                elif tensor is not None and (tensor.is_meta or whole in missing):
                    raise ModelError(f"config.json calls for {whole}, which no weight file holds")

    def _format_of(
        self, model: Any, module: nn.Module, path: str, name: str
    ) -> ops.WeightFormat | None:
        text = model.config.get_text_config(decoder=True)
        format = layer_format(self._format, path, getattr(text, "num_hidden_layers", 0))
        if name in expert_matrices(module):
            return format
        if name != "weight" or not isinstance(module, nn.Linear | nn.Embedding | Conv1D):
            return None
        rows, columns = module.weight.shape
        outputs = columns if isinstance(module, Conv1D) else rows
        if isinstance(module, nn.Embedding) or module is model.get_output_embeddings():
            is_vocabulary = module is model.get_input_embeddings() or rows >= text.vocab_size
            return ops.weight_format(self._format.table_format) if is_vocabulary else None
        counts = [count for field, count in vars(text).items() if field.endswith("experts")]
        is_router = outputs in counts  # A small error there would choose another expert.
        return ops.weight_format("none") if outputs <= _FEW_OUTPUTS or is_router else format


def _pack(
    read: Callable[[], torch.Tensor], format: ops.WeightFormat, is_transposed: bool
) -> list[ops.PackedWeight]:
    return [ops.pack_weight(read().t() if is_transposed else read(), format)]


def _towers(model: Any) -> list[str]:
    """The modules that encode images or sound, which text never reaches."""
    config = model.config
    kinds = tuple(
        type(each)
        for name in ("vision_config", "audio_config")
        if (each := getattr(config, name, None)) is not None
    )
    found: list[str] = []
    for name, module in model.named_modules():
        is_inside = name.startswith(tuple(f"{each}." for each in found))
        if name and not is_inside and type(getattr(module, "config", None)) in kinds:
            found.append(name)
    return found if config.get_text_config(decoder=True) is not config else []
