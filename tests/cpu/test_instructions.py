"""The multiplying instructions: run where the host has them, and else emulated and compiled."""

import pytest
import torch

from braze.backends.cpu.language import Lanes
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.target import TARGETS


@kernel
def bfloat16_products(k, x, y, start, sums, packed):
    dot, i = k.target.bfloat16_dot, Lanes(0, k.lanes)
    packed[i] = dot.pack(x[Lanes(0, 2 * k.lanes)])
    sums[i] = dot.step(start[i], packed[i], dot.pair(y[0, i], y[1, i]))


@pytest.mark.parametrize(
    ("name", "mnemonics"),
    [("avx512-bf16", ("vdpbf16ps", "ps2bf16")), ("neon-i8mm", ("bfdot", "bfcvtn"))],
)
def test_bfloat16_pairs(name, mnemonics):
    real, lanes = TARGETS[name], TARGETS[name].lanes
    torch.manual_seed(0)
    x, y, start = torch.randn(2 * lanes), torch.randn(2, lanes), torch.randn(lanes)
    packed = torch.empty(lanes, dtype=torch.int32)
    expected = start + (x.bfloat16().float().view(-1, 2).T * y.bfloat16().float()).sum(0)
    for target in [real.emulated(), *[real] * real.runs_here()]:
        sums = torch.empty(lanes)
        bfloat16_products(x, y, start, sums, packed, target=target)
        assert packed.view(torch.bfloat16).equal(x.bfloat16())
        torch.testing.assert_close(sums, expected)
    listing = bfloat16_products.assembly(x, y, start, sums, packed, target=real)
    assert all(mnemonic in listing for mnemonic in mnemonics)
