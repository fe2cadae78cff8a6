"""What launch shapes depend on: the device's figures, and the settings."""

from dataclasses import dataclass
from functools import cache

import torch
import triton

from braze import settings
from braze.runtime.devices import properties

INTERPRETED = bool(triton.knobs.runtime.interpret)
"""Triton reads TRITON_INTERPRET as it defines each kernel, so this holds for the process."""

WIDEST_ROW = 1 << 15
"""A kernel that keeps a whole row in registers takes no wider one."""

_MOST_WARPS = 16


@dataclass(frozen=True)
class Target:
    """`compiler` is Triton's name for its backend, such as "cuda" or "hip".

    The interpreter pays for each operation and hardly for its size, so it has `large_tiles`.
    """

    compiler: str
    capability: tuple[int, int] | None  # NVIDIA's
    compute_units: int
    warp_size: int
    shared_memory: int
    large_tiles: bool
    settings: settings.Settings

    @property
    def has_matrix_units(self) -> bool:
        """Before sm_80 Triton uses none, in any dtype."""
        return self.capability is None or self.capability >= (8, 0)

    @property
    def precision(self) -> str:
        """The fastest float32 product that keeps float32's accuracy, for `common.dot`."""
        if not self.has_matrix_units:
            return "fma"
        return "tf32x3" if self.compiler == "cuda" else "ieee"

    def can_pipeline_chained_dots(self, rows: int) -> bool:
        """Whether a pipelined loop may add several products, one after another, to one total.

        Triton 3.6 to 3.8 miscompile that on tcgen05, which takes tiles of 64 rows or more:
        https://github.com/triton-lang/triton/issues/10821
        """
        return rows < 64 or self.capability is None or self.capability[0] not in (10, 11)

    def warps(self, threads: int) -> int:
        return min(power_of_two(threads // self.warp_size), _MOST_WARPS)

    def row_tile(self, width: int, most_columns: int = WIDEST_ROW) -> "RowTile":
        """The tile for work that is bound by memory."""
        columns = min(power_of_two(width), most_columns)
        rows = min(max((1 << 15 if self.large_tiles else 1 << 11) // columns, 1), 256)
        return RowTile(rows, columns, self.warps(max(rows * columns // 16, 128)))


@dataclass(frozen=True)
class RowTile:
    rows: int
    columns: int
    warps: int

    @property
    def constants(self) -> dict[str, int]:
        return {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": self.warps}


def target_for(device: torch.device) -> Target:
    """A figure that the device does not report is taken to be that of a small GPU."""
    reported, compiler = properties(device), _compiler()
    return Target(
        compiler=compiler,
        capability=reported.capability if compiler == "cuda" else None,
        compute_units=reported.compute_units or 32,
        warp_size=reported.warp_size or 32,
        shared_memory=reported.shared_memory_per_block or 64 << 10,
        large_tiles=INTERPRETED,
        settings=settings.current(),
    )


@cache
def _compiler() -> str:
    if INTERPRETED:
        return "interpreter"
    return str(triton.runtime.driver.active.get_current_target().backend)


def power_of_two(least: int) -> int:
    """The smallest that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)
