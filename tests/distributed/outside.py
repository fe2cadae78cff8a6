"""A family with a recurrent mixer, and a weight format, as another package would add them."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch

from braze import ops
from braze.llm.cache.spec import CacheSpec
from braze.llm.layers.buffers import Buffers
from braze.llm.layers.projection import Output, Projection
from braze.llm.models import register_family
from braze.llm.models.decoder import Decoder
from braze.runtime.graph import submit_on_host

ops.register_format(ops.WeightFormat("int6", levels=range(-32, 32), group=32))


@dataclass(frozen=True)
class MovingAverage:
    """`state = decay * state + input`, with a decay for each channel."""

    norm: ops.RmsNorm
    input: Projection
    decay: torch.Tensor
    output: Output
    buffers: Buffers

    @property
    def cache_spec(self):
        return CacheSpec.recurrent(tuple(self.decay.shape))

    @property
    def weight_bytes(self):
        return self.input.nbytes + self.output.projection.nbytes

    def mix(self, hidden, batch, cache):
        mixed = self.buffers.get("average", len(self.decay))[: len(hidden)]
        self.input(hidden, mixed, norm=self.norm)
        submit_on_host("scan", partial(self.scan, mixed, batch.query_starts, cache))
        return mixed

    def scan(self, x, starts, cache):
        [states] = cache.tensors
        spans = pairwise(starts.tolist())
        for span, source, target in zip(spans, cache.sources, cache.targets, strict=True):
            state = states[source] if source >= 0 else 0
            for row in range(*span):
                x[row] += self.decay * state
                state = x[row]
            states[target] = state


class Hybrid(Decoder):
    """Every other layer has the moving average in place of attention."""

    architectures = ("HybridForCausalLM",)

    def load_mixer(self, weights, index):
        if index % 2:
            return self.load_attention(weights, index)
        layer, hidden = f"model.layers.{index}", self.config.hidden_size
        channels = weights.columns(2 * hidden)
        return MovingAverage(
            norm=self.load_norm(weights, f"{layer}.input_layernorm"),
            input=weights.projection({f"{layer}.average.gather": channels}, hidden),
            decay=weights.read(f"{layer}.average.decay", channels),
            output=weights.output(f"{layer}.average.spread", hidden, channels, bias=True),
            buffers=weights.buffers,
        )


register_family("hybrid", Hybrid)
