"""The multiplying instructions: run where the host has them, and else emulated and compiled."""

from dataclasses import replace

import pytest
import torch

from braze import ops, settings
from braze.backends.cpu import matrix_units, tuning
from braze.backends.cpu import target as targets
from braze.backends.cpu.kernels.matmul import linear, unit_check
from braze.backends.cpu.language import Lanes
from braze.backends.cpu.launch import kernel
from braze.backends.cpu.target import TARGETS
from braze.conformance import Case, quantized, run_case, trials
from braze.conformance.data import Data

SLOW = pytest.mark.slow


def use(monkeypatch, target):
    monkeypatch.setattr(targets, "_named", lambda name: target)


def runnable(name):
    return TARGETS[name] if TARGETS[name].runs_here() else TARGETS[name].emulated()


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


@pytest.mark.parametrize("source", ["plain", "packed", pytest.param("transposed", marks=SLOW)])
@pytest.mark.parametrize("name", ["avx512-bf16", pytest.param("neon-i8mm", marks=SLOW)])
def test_bfloat16_layers_lose_nothing_to_the_pairs(monkeypatch, name, source):
    use(monkeypatch, runnable(name))
    torch.manual_seed(0)
    x, matrix = torch.randn(31, 421).bfloat16(), torch.randn(75, 421).bfloat16()
    weight = {"plain": matrix, "transposed": matrix.T.contiguous().T}.get(source)
    weight = ops.pack_weight(matrix, "none") if weight is None else weight
    exact = x.double() @ matrix.double().T
    with settings.override(gemv_threshold=1):
        actual = ops.linear(x, weight)
        assert all(ops.linear(x[:n], weight).equal(actual[:n]) for n in (1, 3, 11))
    # Only sums that lie at a tie may round the other way.
    assert (actual != exact.bfloat16()).float().mean() < 0.005
    torch.testing.assert_close(actual.double(), exact, atol=1e-4, rtol=2**-8)


def test_an_odd_depth_is_paired_within_its_rows(monkeypatch):
    """NaN lies between the rows."""
    use(monkeypatch, runnable("avx512-bf16"))
    dtypes = {"dtype": torch.bfloat16, "weight_dtype": torch.bfloat16}
    with settings.override(gemv_threshold=1):
        case = Case(trials.linear, {"rows": 3, "depth": 421, "columns": 75, **dtypes}, "padded")
        assert run_case(case, "cpu").passed


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("amx", "int4"),
        ("neon-i8mm", "int8"),
        *(pytest.param("amx", each, marks=SLOW) for each in ("int8", "Q4_K", "Q6_K", "Q8_0")),
        *(pytest.param("neon-i8mm", each, marks=SLOW) for each in ("int4", "Q6_K", "Q8_0")),
    ],
)
def test_a_matrix_unit_gives_the_bits_of_the_dot_product(monkeypatch, name, format):
    """Many rows go through the unit, and few do not."""
    use(monkeypatch, runnable(name))
    data = Data(0, torch.device("cpu"), "dense")
    x = data.normal(53, 512)
    if format.startswith("int"):
        weight = ops.pack_weight(data.normal(75, 512), format)
    else:
        weight = ops.pack_weight(quantized.random_matrix(data, format, 75, 512))
    with settings.override(gemv_threshold=1):
        actual, exact = ops.linear(x, weight), x @ weight.unpack().T
        assert actual.equal(torch.cat([ops.linear(rows, weight) for rows in x.split(20)]))
        assert (actual - exact).norm() / exact.norm() < 0.012

        listings = []
        native = replace(weight, scheme=replace(weight.scheme, target=TARGETS[name]))
        assembly = linear.linear.assembly
        monkeypatch.setattr(linear, "linear", lambda *a, **c: listings.append(assembly(*a, **c)))
        ops.linear(x, native)
    mnemonics = ("ldtilecfg", "tdpbsud", "tilerelease") if name == "amx" else ("smmla",)
    assert all(mnemonic in listings[0] for mnemonic in mnemonics)


def test_amx_is_configured_as_its_manual_says():
    """A palette, 15 zeros, then 16 words of bytes in a row, and 16 bytes of rows."""
    block = matrix_units.Amx().configuration(words=8)
    assert list(block[:16]) == [1] + [0] * 15
    assert list(block[16:48:2]) == [64, 64, 64, 64, 32, 64, 64] + [0] * 9
    assert not any(block[17:48:2])
    assert list(block[48:]) == [16, 16, 16, 16, 16, 8, 8] + [0] * 9


def test_amx_is_not_chosen_without_the_systems_permission(monkeypatch):
    here = replace(targets.probed_target(), matrix_unit=matrix_units.Amx())
    for answer in (False, True):
        monkeypatch.setattr(matrix_units, "request_amx", lambda answer=answer: answer)
        assert here.runs_here() == answer


class Emulated(matrix_units.Smmla):
    """Passes for the real instruction."""

    def _step(self, sums, left, right):
        return matrix_units.Smmla(is_native=False)._step(sums, left, right)


class Faulty(Emulated):
    def _step(self, sums, left, right):
        return super()._step(sums, right, left)


@pytest.mark.parametrize("unit", [Faulty, pytest.param(Emulated, marks=SLOW)])
def test_a_faulty_matrix_unit_is_found_and_left_out(monkeypatch, unit):
    target = replace(runnable("neon"), name=unit.__name__, matrix_unit=unit())
    use(monkeypatch, target)
    monkeypatch.setattr(tuning, "tuned", lambda name, measure: measure())
    monkeypatch.setattr(unit_check, "_PANELS", 1)
    warnings = []
    monkeypatch.setattr(unit_check, "warn_once", warnings.append)
    scheme = ops.pack_weight(torch.randn(75, 512), "int8").scheme
    assert len(warnings) == (unit is Faulty)
    assert unit is Emulated or scheme.target.matrix_unit is None
