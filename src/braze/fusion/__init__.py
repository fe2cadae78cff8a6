"""Automatic fusion of eager PyTorch code, and the protocols for builders of your own."""

from braze.fusion.api import fuse
from braze.fusion.frame import Frame
from braze.fusion.layout import Layout
from braze.fusion.operation import Operand, Operation
from braze.fusion.plan.protocol import Builder, Optimization, savings
from braze.fusion.report import Report

__all__ = [
    "Builder",
    "Frame",
    "Layout",
    "Operand",
    "Operation",
    "Optimization",
    "Report",
    "fuse",
    "savings",
]
