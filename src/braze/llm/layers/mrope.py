"""M-RoPE: a token has a time, a row and a column, and each pair turns by one of the three."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

from braze import ops
from braze.llm.layers.batch import Batch, Span
from braze.llm.layers.rope import amplitude, frequencies
from braze.llm.limits import MAX_STEP_TOKENS
from braze.llm.sources.config import RopeConfig


def pair_axes(rope: RopeConfig) -> list[int]:
    """For each pair, the axis that turns it: in three sections, or taking turns."""
    sections = rope.mrope_section
    if not rope.mrope_interleaved:
        return [axis for axis, count in enumerate(sections) for _ in range(count)]
    return [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(sum(sections))]


def positions(span: Span) -> npt.NDArray[np.int64]:
    """[tokens, 3]. Text advances all axes together, and an image by its longer side."""
    places = np.arange(span.start, span.end, dtype=np.int64)
    result = np.repeat(places[:, None], 3, axis=1)
    for image in span.images:
        if span.start < image.end:
            inside = (image.start <= places) & (places < image.end)
            offsets = places[inside] - image.start
            grid = np.stack((0 * offsets, *np.divmod(offsets, image.columns)), axis=1)
            result[inside] += grid - offsets[:, None]
        result[places >= image.end] -= image.rows * image.columns - max(image.rows, image.columns)
    return result


class MRope:
    """Its tables are made for each step, with a row for each token."""

    def __init__(self, rope: RopeConfig, head_dim: int, device: torch.device) -> None:
        self._frequencies, self._amplitude = frequencies(rope, head_dim), amplitude(rope)
        self._axes = np.array(pair_axes(rope))
        shape = 2, MAX_STEP_TOKENS, head_dim // 2
        self._cos, self._sin = torch.empty(shape, dtype=torch.float32, device=device)
        self._rows = torch.arange(MAX_STEP_TOKENS, dtype=torch.int32, device=device)

    def prepare(self, spans: Sequence[Span]) -> None:
        by_pair = np.concatenate([positions(span) for span in spans]).take(self._axes, axis=1)
        angles = torch.from_numpy(by_pair) * self._frequencies
        self._cos[: len(angles)] = angles.cos() * self._amplitude
        self._sin[: len(angles)] = angles.sin() * self._amplitude

    def rotate(self, heads: torch.Tensor, batch: Batch) -> None:
        ops.rotary(heads, self._rows[: len(heads)], self._cos, self._sin, out=heads)
