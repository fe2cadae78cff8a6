"""Folding the batch norm and ReLU that follow a convolution into its kernel, for inference."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.modules import module as every_module

from braze.backends.reference.layers import widen


class Epilogue(NamedTuple):
    """These arguments of `sparse_conv`."""

    bias: Tensor | None
    scale: Tensor | None = None
    activation: str | None = None
    residual: Tensor | None = None


def is_unobserved(module: nn.Module) -> bool:
    """Whether a call of `module` runs its class's `forward` and nothing else."""
    own = module._forward_hooks, module._forward_pre_hooks, "forward" in vars(module)
    return not any(
        (*own, every_module._global_forward_hooks, every_module._global_forward_pre_hooks)
    )


def take_epilogue(bias: Tensor | None, channels: int, following: list[nn.Module]) -> Epilogue:
    """Add `bias`, and do the work of the modules that this takes off the front of `following`."""
    scale = activation = None
    if following and type(norm := following[0]) is nn.BatchNorm1d and is_unobserved(norm):
        mean, variance = norm.running_mean, norm.running_var
        if (
            not norm.training
            and mean is not None
            and variance is not None
            and len(mean) == channels
        ):
            scale = (widen(variance) + norm.eps).rsqrt()
            scale = scale if norm.weight is None else scale * norm.weight
            bias = (-mean if bias is None else widen(bias) - mean) * scale
            bias = bias if norm.bias is None else bias + norm.bias
            del following[0]
    if following and type(following[0]) is nn.ReLU and is_unobserved(following[0]):
        activation = "relu"
        del following[0]
    return Epilogue(bias, scale, activation)
