"""Small layers on many cores: the work is counted, since two cores cannot time it."""

from dataclasses import replace

import pytest
import torch

from braze import ops, settings
from braze.backends.base.formats import INT4, INT8
from braze.backends.cpu import team
from braze.backends.cpu.kernels.matmul import core, linear
from braze.backends.cpu.kernels.matmul.rotated import RotatedScheme
from braze.backends.cpu.language import constant
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.target import TARGETS
from braze.conformance import quantized
from braze.conformance.data import Data

WIDE = TARGETS["avx512-vnni"]
SCHEME = RotatedScheme(WIDE, 576, INT8, 576, False)
OWN_FORMATS = {"int6": INT4.last_mlp_format, "int4 in groups of 32": replace(INT4, group=32)}


@kernel
def list_pieces(k, rows, panels, threads, pieces):
    """One thread draws, in order, all the pieces that a team of `threads` would share."""
    with k.when(k.thread == 0):
        k.threads = threads
        with core.pieces(k, SCHEME, rows, panels, constant(False, torch.bool)) as piece:
            index = pieces.fetch_add(0, 0) + 1
            for field, value in enumerate(piece):
                pieces[index, field] = value


def occupancy(rows, columns, halves, threads):
    """The mean of the threads' work over the busiest one's, before any stealing."""
    panels = columns * halves // SCHEME.width
    panels *= core.strips(SCHEME, rows, panels, halves, threads)
    table = torch.zeros(4096, 4, dtype=torch.int64)
    list_pieces(rows, panels, threads, table)
    pieces, covered = table[1 : 1 + table[0, 0]].tolist(), torch.zeros(rows, panels)
    for top, height, first, width in pieces:
        covered[top : top + height, first : first + width] += 1
    assert (covered == 1).all()
    work, count = [height * width for _, height, _, width in pieces], len(pieces)
    shares = [work[count * n // threads : count * (n + 1) // threads] for n in range(threads)]
    return rows * panels / threads / max(map(sum, shares))


@pytest.mark.parametrize("rows", [1, 8, 32, 64, 256])
@pytest.mark.parametrize(
    ("columns", "halves", "threads", "least"),
    [
        # SmolLM2-1.7B's layers, and then the 135M's, whose narrowest has 9 panels.
        (6144, 1, 64, 0.85),
        (2048, 1, 64, 0.65),
        (8192, 2, 64, 0.95),
        *((*layer, 64, 0.5) for layer in ((960, 1), (576, 1), (1536, 2))),
        (2048, 1, 48, 0.75),
    ],
)
def test_every_core_gets_its_share(rows, columns, halves, threads, least):
    assert occupancy(rows, columns, halves, threads) >= least


@pytest.mark.parametrize(
    ("format", "gated"),
    [
        ("int8", False),
        ("int4", True),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in ("Q4_K", "Q6_K", "MXFP4")),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in ("awq", *OWN_FORMATS)),
    ],
)
def test_strips_change_no_bit(monkeypatch, format, gated):
    monkeypatch.setattr(
        "braze.backends.cpu.target._named", lambda _: WIDE if WIDE.runs_here() else WIDE.emulated()
    )
    data = Data(0, torch.device("cpu"), "dense")
    if format.startswith("int"):
        weight = ops.pack_weight(
            data.normal(150, 512), OWN_FORMATS.get(format, format), gated=gated
        )
    else:
        weight = ops.pack_weight(quantized.random_matrix(data, format, 150, 512))
    x, seen = data.normal(9, 512), []

    def spy(*values, kernel=linear.linear, **constants):
        seen.append(constants["scheme"].strips)
        kernel(*values, **constants)

    monkeypatch.setattr(linear, "linear", spy)
    with settings.override(gemv_threshold=1):
        expected = ops.linear(x, weight, gated=gated)
        monkeypatch.setattr(team, "team_size", lambda _: 12)
        monkeypatch.setattr(linear, "compute_units", lambda: 12)
        assert ops.linear(x, weight, gated=gated).equal(expected)
        assert ops.linear(x[:1], weight, gated=gated).equal(expected[:1])
    assert seen[1:] == [2 if gated else 4] * 2
