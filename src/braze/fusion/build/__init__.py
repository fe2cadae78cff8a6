"""Build: Braze's own builders. They know operations and `expr`, and nothing of any one backend."""

from braze.fusion.build.attention import AttentionBuilder
from braze.fusion.build.chains import ElementwiseBuilder, ReductionBuilder
from braze.fusion.build.convolution import ConvolutionBuilder
from braze.fusion.build.matmul import MatmulBuilder
from braze.fusion.plan.protocol import Builder


def standard_builders() -> list[Builder]:
    return [
        ElementwiseBuilder(),
        ReductionBuilder(),
        MatmulBuilder(),
        AttentionBuilder(),
        ConvolutionBuilder(),
    ]
