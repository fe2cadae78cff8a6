"""Where llama.cpp's converter moves rows and columns to."""

from typing import Any

import torch

_ROTATED = ("q_proj.weight", "q_proj.bias", "k_proj.weight", "k_proj.bias")
_BY_HEAD = ("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias")
_BY_VALUE = ("in_proj_qkv.weight", "in_proj_z.weight", "conv1d.weight")  # Values come last.
_OUTPUT, _TILED_OUTPUT = "linear_attn.out_proj.weight", "linear_attn.tiled_out_proj.weight"


class Ordering:
    """Qwen3.5's value heads are stored in tiles: the first head of each key, then the second.

    Rows are put back. A block of codes may span the columns of two heads, so the output's columns
    stay in tiles, under a name that tells the family to order its activations to match.
    """

    def __init__(self, interleaves_rope: bool, fields: dict[str, Any]) -> None:
        self._interleaves_rope, self._head_dim = interleaves_rope, fields["head_dim"]
        self._keys = fields.get("linear_num_key_heads", 1)
        self._tiles = fields.get("linear_num_value_heads", 1) // self._keys
        self._value_size = int(fields.get("linear_value_head_dim", 1))

    def renamed(self, name: str) -> str:
        return name.replace(_OUTPUT, _TILED_OUTPUT) if self._tiles > 1 else name

    def rows(self, name: str, count: int) -> torch.Tensor | None:
        """Where each of transformers' rows is stored. None if in its own place."""
        if self._interleaves_rope and name.endswith(_ROTATED):
            return torch.arange(count).view(-1, self._head_dim // 2, 2).mT.flatten()
        if self._tiles == 1 or not name.endswith(_BY_HEAD + _BY_VALUE):
            return None
        size = self._value_size if name.endswith(_BY_VALUE) else 1
        first = count - self._tiles * self._keys * size
        values = torch.arange(first, count).view(self._tiles, self._keys, size).transpose(0, 1)
        return torch.cat((torch.arange(first), values.flatten()))

    def columns(self, name: str, run: range, count: int) -> list[range]:
        """Where a run of columns is stored. For tiles, it must be all heads of some keys."""
        if not name.endswith(_TILED_OUTPUT) or len(run) == count:
            return [run]
        start, stop = run.start // self._tiles, run.stop // self._tiles
        return [range(at + start, at + stop) for at in range(0, count, count // self._tiles)]
