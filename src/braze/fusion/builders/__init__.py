"""Braze's own builders. They know operations and `expr`, and nothing of any one backend."""

from braze.fusion.builders.attention import AttentionBuilder
from braze.fusion.builders.chains import ElementwiseBuilder, ReductionBuilder
from braze.fusion.builders.matmul import MatmulBuilder
from braze.fusion.protocol import Builder


def standard_builders() -> list[Builder]:
    return [ElementwiseBuilder(), ReductionBuilder(), MatmulBuilder(), AttentionBuilder()]
