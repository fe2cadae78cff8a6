"""Quantised layers, and swapping them into a model."""

from braze.nn.convert import QuantizationReport, quantization_report, quantize
from braze.nn.linear import Linear
from braze.nn.weight import PackedTensor

__all__ = ["Linear", "PackedTensor", "QuantizationReport", "quantization_report", "quantize"]
