"""Kernels for mixtures of experts."""

from braze.backends.base import expert_calls
from braze.backends.base.calls import Launchers
from braze.backends.cpu.kernels.moe import experts, heads, routing, scaling

LAUNCHERS: Launchers = {
    expert_calls.Route: routing.launch,
    expert_calls.Moe: experts.launch,
    expert_calls.HeadLinear: heads.launch,
    expert_calls.ScaledSum: scaling.launch,
}
