"""What a layer asks of the cache."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from braze import ops, settings
from braze.backends.base import kv_codes
from braze.errors import warn_once
from braze.llm.limits import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS
from braze.ops.attention import fast_key_codes
from braze.runtime.arithmetic import cdiv

PAGE_SIZE = 32  # tokens
# Keys of 8 bits add about a third to the KL divergence of 8-bit weights. By default only models
# narrower than this pay that, since the narrower a model, the more of its time is attention.
_WIDE = 1024


class CacheSize(NamedTuple):
    tokens: int  # in whole pages; one sequence of this length always fits
    states: int  # of recurrent layers: those of running sequences, and snapshots


@dataclass(frozen=True)
class Retention:
    """Which pages of a sequence a layer needs. Layers that agree share a pool and a page table.

    Page `i` stands for the tokens from `i * PAGE_SIZE` on. A recurrent layer's page holds the
    state after the last of them that has been computed, so a full page is a snapshot.
    """

    window: int | None = None
    is_recurrent: bool = False

    @property
    def keeps_all(self) -> bool:
        return self.window is None and not self.is_recurrent

    def reads(self, position: int) -> range:
        """The pages in which the token at `position` finds what came before it."""
        lookback = 1 if self.is_recurrent else position if self.window is None else self.window - 1
        return range(max(position - lookback, 0) // PAGE_SIZE, cdiv(position, PAGE_SIZE))

    def writes(self, start: int, end: int) -> range:
        """The pages that a step over the tokens `start:end` writes."""
        return range((end - 1 if self.is_recurrent else start) // PAGE_SIZE, cdiv(end, PAGE_SIZE))

    def pool_size(self, size: CacheSize) -> int:
        if self.is_recurrent:
            return size.states
        tokens = size.tokens
        if self.window is not None:
            tokens = min(
                tokens, MAX_STEP_SEQUENCES * (self.window + 2 * PAGE_SIZE) + MAX_STEP_TOKENS
            )
        return cdiv(tokens, PAGE_SIZE)


@dataclass(frozen=True)
class CacheSpec:
    """The tensors that one page holds for one layer, and how long the layer needs a page."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]
    retention: Retention

    @classmethod
    def paged(cls, *shapes: tuple[int, ...], window: int | None = None) -> Self:
        """Tensors with an entry for each of `PAGE_SIZE` tokens: keys and values, or latents."""
        if settings.current().kv_cache_dtype == "int8":
            warn_once(
                "kv_cache_dtype is int8, but this model's cache keeps floats: latents, a model's "
                f"own cache, and heads that are no multiple of {kv_codes.GROUP} cannot be integers"
            )
        return cls(shapes, (torch.float16,) * len(shapes), _paged_retention(window))

    @classmethod
    def attention(
        cls,
        heads: int,
        sizes: tuple[int, int],
        device: torch.device,
        *,
        window: int | None,
        hidden_size: int = _WIDE,
        has_plain_keys: bool = False,
    ) -> Self:
        """Keys and values of `sizes`, in the format that `kv_cache_dtype` asks for.

        Plain keys have neither a bias nor a norm's gain. Either can make a few channels hundreds
        of times the size of the rest, so other keys never get as few as 8 bits.
        """
        has_codes = kv_codes.can_hold(*sizes)
        codes = _key_codes(device, hidden_size, has_plain_keys) if has_codes else None
        dtypes = (codes, torch.int8) if codes else (torch.float16, torch.float16)
        key, value = (n + kv_codes.scale_room(each) for n, each in zip(sizes, dtypes, strict=True))
        shapes = (heads, key, PAGE_SIZE), (heads, PAGE_SIZE, value)
        if not has_codes:
            return cls.paged(*shapes, window=window)
        return cls(shapes, dtypes, _paged_retention(window))

    @classmethod
    def recurrent(cls, *shapes: tuple[int, ...]) -> Self:
        """A state whose size does not grow with the sequence."""
        return cls(shapes, (torch.float32,) * len(shapes), Retention(is_recurrent=True))

    @property
    def tensors(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        return list(zip(self.shapes, self.dtypes, strict=True))


def _paged_retention(window: int | None) -> Retention:
    """With paging off, a sequence keeps one block from start to end."""
    return Retention(window if settings.current().paged_kv else None)


def _key_codes(device: torch.device, hidden_size: int, has_plain_keys: bool) -> torch.dtype | None:
    """The dtype of an integer cache's keys, or None for a cache of floats."""
    current = settings.current()
    if current.kv_cache_dtype == "float16":
        return None
    if current.kv_cache_dtype == "int8":
        return torch.int8 if has_plain_keys else torch.int16
    if current.quantization != "auto" and not ops.weight_format(current.quantization).is_quantized:
        return None
    allowed = [torch.int16] + [torch.int8] * (has_plain_keys and hidden_size < _WIDE)
    return next((each for each in fast_key_codes(device) if each in allowed), None)
