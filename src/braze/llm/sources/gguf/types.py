"""GGUF's tensor types. The `gguf` package has these tables too, but takes 0.2 s to import."""

from typing import NamedTuple


class TensorType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int

    @property
    def is_quantized(self) -> bool:
        return self.block_weights > 1

    def nbytes(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes


# By the number in the file: floats, and every type that the `gguf` package can widen.
TENSOR_TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    16: TensorType("IQ2_XXS", 256, 66),
    17: TensorType("IQ2_XS", 256, 74),
    18: TensorType("IQ3_XXS", 256, 98),
    19: TensorType("IQ1_S", 256, 50),
    20: TensorType("IQ4_NL", 32, 18),
    21: TensorType("IQ3_S", 256, 110),
    22: TensorType("IQ2_S", 256, 82),
    23: TensorType("IQ4_XS", 256, 136),
    29: TensorType("IQ1_M", 256, 56),
    30: TensorType("BF16", 1, 2),
    34: TensorType("TQ1_0", 256, 54),
    35: TensorType("TQ2_0", 256, 66),
    39: TensorType("MXFP4", 32, 17),
    40: TensorType("NVFP4", 64, 36),
}
# The values of `general.file_type` that stand for a mix, and are not named after their main type.
MIXES = {
    11: "Q3_K_S",
    12: "Q3_K_M",
    13: "Q3_K_L",
    14: "Q4_K_S",
    15: "Q4_K_M",
    16: "Q5_K_S",
    17: "Q5_K_M",
    21: "Q2_K_S",
    22: "IQ3_XS",
    27: "IQ3_M",
    28: "IQ2_S",
    29: "IQ2_M",
}


def type_name(number: int) -> str:
    """Of any type, for an error."""
    from gguf import GGMLQuantizationType

    return next((each.name for each in GGMLQuantizationType if each == number), f"type {number}")
