"""The metadata keys under an architecture's name. Each is obeyed, harmless, or refused."""

from typing import Any

import numpy as np

from braze.errors import ModelError
from braze.llm.sources.gguf.architectures import layer_count
from braze.llm.sources.gguf.header import Header, Value, describe
from braze.llm.sources.gguf.tensors import as_floats, read_rows

# How keys start that have no bearing on the logits of text.
_HARMLESS = (
    "attention.layer_norm_epsilon",
    "classifier.",
    "mm.",
    "nextn_predict_layers",  # Those layers only draft.
    "pooling_type",
    "rope.dimension_sections",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_beta_",
    "rope.scaling.yarn_truncate",
    "tensor_data_layout",
    "vision.",
    "vocab_size",  # The embedding says it.
)
# The values with which a key that a family does not read changes nothing.
_NEUTRAL: dict[str, tuple[int, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.rope_pattern": (True,),
    "attention.scale": (0,),
    "attention.sliding_window": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_count": (0,),
    "expert_gating_func": (1,),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_used_count": (0,),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
}
_ROTATED_WEIGHTS = "prism.hadamard.version"  # It changes the arithmetic of any architecture.
_MAX_COUNT = 1 << 24  # The largest is the context, whose length no tensor bears out.


class Keys:
    """The keys under the architecture's name, and which of them nothing has read."""

    def __init__(self, header: Header) -> None:
        self.header, self.prefix = header, header.get("general.architecture", str) + "."
        self._unread = {key for key in header.metadata if key.startswith(self.prefix)}
        self._blocks, self.layers = self.count("block_count"), range(layer_count(header))

    def get(self, key: str, kind: type[Value], *default: Value) -> Value:
        self._unread.discard(self.prefix + key)
        return self.header.get(self.prefix + key, kind, *default)

    def count(self, key: str, *default: int) -> int:
        if not 1 <= (value := self.get(key, int, *default)) <= _MAX_COUNT:
            raise self.header.error(f"{self.prefix}{key} is {value}, not from 1 to {_MAX_COUNT:,}")
        return value

    def count_or_zero(self, key: str) -> int:
        return self.count(key) if self.get(key, int, 0) else 0

    def expect(self, key: str, value: int, meaning: str, *default: int) -> None:
        if (given := self.get(key, int, *(default or (value,)))) != value:
            raise self.header.error(f"{self.prefix}{key} is {given}; Braze needs {meaning}")

    def ignore(self, start: str) -> None:
        self._unread = {key for key in self._unread if not key.startswith(self.prefix + start)}

    def per_layer(self, key: str) -> list[Any] | None:
        """None unless the key is an array."""
        if not isinstance(self.header.metadata.get(self.prefix + key), np.ndarray):
            return None
        self._unread.discard(self.prefix + key)
        return (self.header.numbers(self.prefix + key, self._blocks) or [])[: len(self.layers)]

    def counts(self, key: str, *default: int) -> list[int]:
        """One for each layer. In an array, 0 is a layer that has no such thing."""
        values = self.per_layer(key) or [self.count(key, *default)] * len(self.layers)
        if not any(values) or not all(type(n) is int and 0 <= n <= _MAX_COUNT for n in values):
            raise self.refusal(key)
        return values

    def pattern(self, key: str, period: int) -> list[bool]:
        """An array, or a period in which only the last layer is false."""
        if (listed := self.per_layer(key)) is not None:
            return list(map(bool, listed))
        period = self.count(key, period)
        return [(layer + 1) % period != 0 for layer in self.layers]

    def check_head_size(self, size: int) -> None:
        """Buffers are sized by it before any tensor is read."""
        heads, tensors = self.count("attention.head_count"), self.header.tensors
        widths = {x.shape[-1] for name, x in tensors.items() if name.endswith("attn_output.weight")}
        if heads * size not in widths:
            raise self.header.error(
                f"no attn_output.weight has columns for {heads} heads of {size}"
            )

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.header.tensors)

    def floats(self, name: str, count: int) -> list[float]:
        """The values of a tensor that is really a setting."""
        if (tensor := self.header.tensors.get(name)) is None:
            raise self.header.error(f"the tensor {name} is missing")
        if tensor.shape != (count,):
            raise self.header.error(
                f"{name} has shape {list(tensor.shape)}, but heads turn {count} pairs"
            )
        return as_floats(tensor, read_rows(tensor, []))[0].tolist()

    def refusal(self, key: str) -> ModelError:
        value = describe(self.header.metadata.get(self.prefix + key))
        return self.header.error(
            f"{self.prefix}{key:.80} is {value}, a setting that Braze cannot obey"
        )

    def refuse_unread(self) -> None:
        if _ROTATED_WEIGHTS in self.header.metadata:
            raise self.header.error(f"Braze cannot undo the transform in {_ROTATED_WEIGHTS}")
        for key in sorted(self._unread):
            name, value = key.removeprefix(self.prefix), self.header.metadata[key]
            is_number = not isinstance(value, str | list)
            is_neutral = is_number and name in _NEUTRAL and np.isin(value, _NEUTRAL[name]).all()
            if not is_neutral and not name.startswith(_HARMLESS):
                raise self.refusal(name)
