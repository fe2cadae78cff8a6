"""Convolution and pooling of images that lie channel by channel. Vectors run along the pixels."""

from collections.abc import Sequence

from torch import Tensor

from braze.backends.base import conv_calls
from braze.backends.base.calls import Launchers
from braze.backends.cpu.kernels.conv import dense, depthwise

# With fewer outputs for each input channel, copying out its patches costs more than it saves.
_LEAST_DENSE_OUTPUTS = 4


def _launch_convolution(call: conv_calls.Convolution, outs: Sequence[Tensor]) -> None:
    is_depthwise = call.groups == call.x.shape[1] and isinstance(call.weight, Tensor)
    has_few_outputs = outs[0].shape[1] < _LEAST_DENSE_OUTPUTS * call.groups
    (depthwise if is_depthwise and has_few_outputs else dense).launch(call, outs)


LAUNCHERS: Launchers = {
    conv_calls.Convolution: _launch_convolution,
    conv_calls.MaxPool: depthwise.launch,
}
