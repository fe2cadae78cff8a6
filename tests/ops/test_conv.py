"""Convolution and pooling against PyTorch, and what their kernels promise."""

import pytest
import torch
import torch.nn.functional as F

from braze import BrazeError, settings
from braze.backends.base.conv_calls import Axis
from braze.backends.cpu.target import TARGETS
from braze.conformance import Case, run_case
from braze.conformance import conv as cases
from braze.conformance.data import Data
from braze.ops import conv


def random_windows(generator):
    def pair(low, high):
        return tuple(torch.randint(low, high + 1, (2,), generator=generator).tolist())

    taps, dilation = pair(1, 5), pair(1, 2)
    size = tuple(n + (a - 1) * b for n, a, b in zip(pair(1, 40), taps, dilation, strict=True))
    steps = {"stride": pair(1, 3), "padding": pair(0, 3), "dilation": dilation}
    return {"size": size, "taps": taps} | steps


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (cases.convolution, {"channels": (29, 13), "groups": 2}),
        (cases.convolution, {"channels": (1, 2), "groups": 5}),
        (cases.convolution, {"channels": (29, 13), "int8": True}),
        (cases.max_pool, {}),
    ],
)
def test_random_windows(make, sizes):
    generator = torch.Generator().manual_seed(0)
    for seed in range(40):
        windows = random_windows(generator)
        if make is cases.max_pool:  # A window of padding alone is infinite, which has no error.
            windows["padding"] = tuple(n // 2 for n in windows["taps"])
            windows["dilation"] = 1, 1
        case = Case(make, sizes | windows, ("dense", "padded")[seed % 2], seed)
        assert run_case(case, "cpu").passed, case


@pytest.mark.parametrize("groups", [1, 64])
def test_bits_depend_on_neither_batch_nor_threads(groups):
    data, axis = Data(0, torch.device("cpu"), "dense"), Axis(13, 3, 1, 1)
    x, weight = data.normal(3, 64, 13, 13), data.normal(128, 64 // groups * 9)
    together = conv.convolution(x, weight, axis, axis, groups)
    expected = F.conv2d(x, weight.view(128, -1, 3, 3), padding=1, groups=groups)
    torch.testing.assert_close(together, expected.flatten(2), atol=2e-4, rtol=0)
    for threads in (1, 2):
        with settings.override(compute_units=threads):
            alone = conv.convolution(x[1:2], weight, axis, axis, groups)
        assert torch.equal(alone, together[1:2])


def test_int8_rounds_each_window_by_itself():
    data, axis = Data(0, torch.device("cpu"), "dense"), Axis(13, 3, 1, 1)
    x, weight = data.normal(2, 64, 13, 13), conv.pack_filters(data.normal(40, 576))
    clean = conv.convolution(x[1:], weight, axis, axis).view(40, 13, 13)
    x[1, 3, 0, 0], x[1, 5, 0, 12], x[1, 60, 12, 12] = 1e9, torch.nan, torch.inf
    spoiled = conv.convolution(x, weight, axis, axis)[1].view(40, 13, 13)
    assert spoiled[:, :2, :2].isfinite().all()
    assert spoiled[:, :2, 11:].isnan().all()
    assert not spoiled[:, 11:, 11:].isfinite().any()
    assert torch.equal(spoiled[:, 2:11], clean[:, 2:11])
    assert not conv.convolution(torch.zeros_like(x), weight, axis, axis).any()


@pytest.mark.parametrize(
    "target", ["generic", pytest.param("avx2", marks=pytest.mark.slow)]
)  # One has no masked loads.
def test_narrower_targets(target):
    if not TARGETS[target].runs_here():
        pytest.skip("this processor lacks it")
    with settings.override(cpu_target=target):
        assert [str(case) for case in cases.CASES if not run_case(case, "cpu").passed] == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.ones(6, 35)}, "weight has shape"),
        ({"weight": torch.ones(5, 18), "groups": 2}, "do not divide"),
        ({"groups": 0}, "groups is 0"),
        ({"rows": Axis(3, 3, 0)}, "rows.stride"),
        ({"columns": Axis(3, 3, 1, -1)}, "columns.padding"),
        ({"columns": Axis(3, 3, 2**31)}, "at most"),
        ({"operands": [torch.ones(1, 6, 8)]}, "an operand has shape"),
        ({"x": torch.ones(1, 4, 0, 5)}, "only its batch"),
    ],
)
def test_bad_arguments(change, message):
    arguments = {"x": torch.ones(1, 4, 5, 5), "weight": torch.ones(6, 36)}
    with pytest.raises(BrazeError, match=message):
        conv.convolution(**arguments | {"rows": Axis(3, 3), "columns": Axis(3, 3)} | change)
