"""Weight formats: what codes and scales mean. Every backend's matmul core is configured by one."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from itertools import pairwise
from typing import Any, Literal

import torch

from braze.errors import ArgumentError, ArgumentTypeError
from braze.settings.declarations import weight_format_names

BLOCK = 64
"""Rotated formats rotate a row in blocks of this many values, and pad it to a multiple."""

RUN = 32
"""Codes are packed this many at a time, into one int32 for each of their bits."""

GROUPS = (16, 32, 64, 128, 256)
"""How many weights may share a scale."""

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.uint8)
"""A uint8 scale `e` is an exponent, and stands for `2 ** (e - 128)`."""

_COMPANIONS = "table_format", "last_mlp_format"


@dataclass(frozen=True)
class WeightFormat:
    """A weight is `levels[code] * scale`, with a scale for each `group` weights of a row.

    Attributes:
        levels: A `range` of at most 256 integers, or a table of at most 16, all within a signed
            byte; or `torch.float8_e4m3fn`, whose bytes are the codes. None keeps the floats.
        rotated: Whether columns are balanced and rows rotated before rounding, which spreads
            outliers. Inputs are transformed alike, so products stay the same.
        offset: With "minimum", each group adds a number that is stored as its scale is. With
            "zero_point", it subtracts a signed byte from its levels.
        subgroups: This many groups share one float scale and minimum, and each multiplies those
            by integers of `subscale_bits` bits, which are signed if there is no minimum.
        trials: Quantising maps a group's largest weight to each of these times the lowest level,
            and keeps the best fit. With none, it maps it to the highest level.
        balance: The power of its variance by which a column is divided before it is rotated.
        band_gain: That variance is lowered for columns that some band of rows avoids, by at most
            this factor on average over a block. With 1, it is the variance over all rows.
        table_format: The format that a model's embedding and output head take, or its name.
        last_mlp_format: Likewise for the MLP or experts of a model's last layer, if it is another.
        module: The module that registered the format. Other processes import it.
    """

    name: str
    levels: Sequence[int] | torch.dtype | None
    group: int = 32
    _: KW_ONLY
    rotated: bool = True
    scale_dtype: torch.dtype = torch.bfloat16
    offset: Literal["minimum", "zero_point"] | None = None
    subgroups: int = 1
    subscale_bits: int = 0
    trials: Sequence[float] = (0.9, 0.97, 1.04, 1.11, -0.9, -1.0)
    balance: float = 0.5
    band_gain: float = 1.5
    table_format: "str | WeightFormat" = "int8"
    last_mlp_format: "str | WeightFormat | None" = None
    module: str = field(default=__name__, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "trials", tuple(self.trials))
        if not (self.levels is None or isinstance(self.levels, torch.dtype)):
            object.__setattr__(self, "levels", _tidy_levels(self.name, self.levels))
        for holds, rule in self._rules():
            if not holds:
                raise ArgumentError(f"the weight format {self.name!r} is not valid: {rule}")

    def _rules(self) -> list[tuple[bool, str]]:
        is_float = isinstance(self.levels, torch.dtype)
        is_plain = self.offset is None and self.subgroups == 1
        wide_range = torch.bfloat16, torch.float32
        return [
            (
                isinstance(self.name, str) and self.name == self.name.strip().lower() != "",
                "its name must be in lower case, as settings are",
            ),
            (type(self.group) is int and self.group in GROUPS, f"group must be one of {GROUPS}"),
            (
                isinstance(self.band_gain, int | float) and self.band_gain >= 1,
                "band_gain must be at least 1",
            ),
            (self.scale_dtype in SCALE_DTYPES, f"scale_dtype must be one of {SCALE_DTYPES}"),
            (
                self.offset in (None, "zero_point")
                or (self.offset == "minimum" and self.scale_dtype.is_floating_point),
                'offset must be None, "zero_point", or "minimum" with float scales',
            ),
            (
                (self.subgroups, self.subscale_bits) == (1, 0)
                or (
                    self.subgroups in (2, 4, 8, 16)
                    and self.subscale_bits in range(1, 9)
                    and self.group * self.subgroups in GROUPS
                    and self.offset != "zero_point"
                ),
                "subgroups must span at most 256 weights, with 1 to 8 bits and no zero point",
            ),
            (
                not is_float
                or (self.levels == torch.float8_e4m3fn and is_plain and not self.rotated),
                "float codes must be float8_e4m3fn, with no rotation, offset or subgroups",
            ),
            (
                not self.rotated or (self.group in (32, 64) and self.scale_dtype in wide_range),
                "groups of 32 or 64 and bfloat16 or float32 scales are needed unless rotated=False",
            ),
            (
                not self.rotated or self.can_quantize,
                "levels must rise from below zero to above it, with no offset or subgroups",
            ),
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def is_quantized(self) -> bool:
        """Whether weights become codes."""
        return self.levels is not None

    @property
    def integers(self) -> Sequence[int]:
        """The levels if they are integers, and otherwise nothing."""
        return self.levels if isinstance(self.levels, range | tuple) else ()

    @property
    def can_quantize(self) -> bool:
        """Whether Braze can round floats to this format, and not only run codes made elsewhere."""
        levels = self.integers
        return (
            bool(levels)
            and levels[0] < 0 < levels[-1]
            and all(low < high for low, high in pairwise(levels))
            and (self.offset, self.subgroups) == (None, 1)
            and self.scale_dtype.is_floating_point
        )

    @property
    def bits(self) -> int:
        """The size of a code."""
        return (len(self.integers) - 1).bit_length() if self.integers else 8

    @property
    def fields(self) -> list[tuple[int, int]]:
        """A code is cut into fields that divide a byte: the lowest bit and the size of each."""
        sizes = [size for size in (8, 4, 2, 1) if self.bits & size]
        return [(sum(sizes[:index]), size) for index, size in enumerate(sizes)]

    @property
    def scale_span(self) -> int:
        """How many weights share a float scale."""
        return self.group * self.subgroups

    @property
    def subscale_words(self) -> int:
        """How many int32 hold the subscales of one float scale, and then those of its minimum."""
        return (self.subgroups * self.subscale_bits * (1 + (self.offset is not None)) + 31) // 32

    @property
    def column_multiple(self) -> int:
        """A matrix splits at multiples of this many columns with no padding and no new rounding."""
        return max(BLOCK if self.rotated or not self.is_quantized else RUN, self.scale_span)

    @property
    def bits_per_weight(self) -> float | None:
        """The size of a weight with its share of the scales; None if it keeps its own dtype."""
        if not self.is_quantized:
            return None
        scale = self.scale_dtype.itemsize
        offset = {None: 0, "minimum": scale, "zero_point": 1}[self.offset]
        return self.bits + 8 * (scale + offset + 4 * self.subscale_words) / self.scale_span

    def describe(self) -> dict[str, Any]:
        """The format as JSON values, from which `from_description` makes an equal one."""
        facts = {each.name: getattr(self, each.name) for each in fields(self) if each.compare}
        facts |= {name: x.describe() for name, x in facts.items() if isinstance(x, WeightFormat)}
        levels: object = self.levels
        if isinstance(levels, range):
            levels = {"start": levels.start, "stop": levels.stop}
        elif levels is not None:
            levels = list(levels) if isinstance(levels, tuple) else dtype_name(levels)
        scale_dtype = dtype_name(self.scale_dtype)
        return facts | {"levels": levels, "scale_dtype": scale_dtype, "trials": list(self.trials)}

    @staticmethod
    def from_description(facts: Mapping[str, Any]) -> "WeightFormat":
        """The format that `describe` described. It need not be registered."""
        levels = facts["levels"]
        if isinstance(levels, dict):
            levels = range(levels["start"], levels["stop"])
        elif isinstance(levels, str):
            levels = named_dtype(levels)
        values = {"levels": levels, "scale_dtype": named_dtype(facts["scale_dtype"])}
        for name in _COMPANIONS:
            if isinstance(facts.get(name), Mapping):
                values[name] = WeightFormat.from_description(facts[name])
        format = WeightFormat(**{**facts, **values})
        return _registered[format.name] if _registered.get(format.name) == format else format


def _tidy_levels(name: str, levels: Sequence[int]) -> Sequence[int]:
    """Consecutive levels become a range, which kernels need no table for."""
    is_listed = isinstance(levels, Sequence) and 2 <= len(levels) <= 256
    if is_listed and all(type(level) is int and -128 <= level < 128 for level in levels):
        whole = range(levels[0], levels[0] + len(levels))
        if list(levels) == list(whole):
            return whole
        if len(levels) <= 16:
            return tuple(levels)
    raise ArgumentError(
        f"the weight format {name!r} is not valid: levels must be integers from -128 to 127, "
        "either consecutive or a table of 2 to 16"
    )


def dtype_name(dtype: object) -> str:
    """A dtype as a stored description names it."""
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    """The inverse of `dtype_name`."""
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ArgumentError(f"{name!r} is not a dtype")
    return dtype


# The inputs' own rounding matters as much as these weights', and gains from half the balance.
INT8 = WeightFormat("int8", range(-128, 128), 64, trials=(), balance=0.25)
_INT6 = WeightFormat("int6", range(-32, 32), 64, trials=(0.97, 1.0, 1.02))
# Rotated weights are near Gaussian, so the levels crowd at zero. Levels and trials are those with
# the least squared error on such weights.
INT4 = WeightFormat(
    "int4",
    (-45, -35, -28, -22, -17, -12, -8, -4, 0, 4, 8, 13, 17, 23, 29, 38),
    64,
    trials=(0.96, 1.0, 1.04, 1.1, -0.86, -0.94),
    table_format=_INT6,
    last_mlp_format=_INT6,
)
NONE = WeightFormat("none", None, rotated=False, table_format="none")

_registered = {format.name: format for format in (INT8, INT4, NONE)}


def register_format(format: WeightFormat) -> WeightFormat:
    """Let `pack_weight` and the `quantization` setting take a format by its name; return it."""
    if not isinstance(format, WeightFormat):
        raise ArgumentTypeError(f"format must be a WeightFormat, not {type(format).__name__}")
    if _registered.get(format.name, format) != format:
        raise ArgumentError(f"another weight format is already registered as {format.name!r}")
    if format.is_quantized and not format.can_quantize:
        raise ArgumentError(f"floats cannot be rounded to {format}, so it cannot be registered")
    for name in _COMPANIONS:
        if (companion := getattr(format, name)) not in (None, format.name):
            weight_format(companion)
    if format.name not in weight_format_names:
        weight_format_names.append(format.name)
    caller = sys._getframe(1).f_globals.get("__name__", "__main__")
    return _registered.setdefault(format.name, replace(format, module=caller))


def weight_format(name: object) -> WeightFormat:
    """The format that is registered under a name. A format stands for itself."""
    if isinstance(name, WeightFormat):
        return name
    if not isinstance(name, str) or name not in _registered:
        raise ArgumentError(f"format is {name!r}; it must be one of {', '.join(_registered)}")
    return _registered[name]
