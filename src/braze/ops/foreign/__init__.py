"""Codes and scales that other tools made, each as a `QuantizedMatrix` of the same values."""

from braze.ops.foreign.gguf import GGUF_FORMATS, matrix_from_gguf
from braze.ops.foreign.plain import matrix_from_codes, matrix_from_fp8, matrix_from_mxfp4

__all__ = [
    "GGUF_FORMATS",
    "matrix_from_codes",
    "matrix_from_fp8",
    "matrix_from_gguf",
    "matrix_from_mxfp4",
]
