"""Every instruction set: compiled for, emulated here, and run natively where the host allows."""

import re
from dataclasses import replace

import pytest
import torch

from braze import BrazeError, ops, settings
from braze.backends.base.rotation import rotate
from braze.backends.cpu import matrix_units
from braze.backends.cpu import target as targets
from braze.backends.cpu.launch import KernelFunction
from braze.backends.cpu.target import TARGETS, current_target
from braze.conformance import CASES, Case, quantized, run_case, trials
from braze.conformance.data import Data

DOT_INSTRUCTIONS = {
    "avx2": ("vpmaddubsw", "ymm"),
    "avx2-vnni": ("vpdpbusd", "ymm"),
    "avx512": ("vpmaddubsw", "zmm"),
    "avx512-vnni": ("vpdpbusd", "zmm"),
    "neon": ("sdot", ".4s"),
}
HEADS = {"lengths": ((1, 300), (21, 40)), "key_heads": 2, "group": 3, "size": 24}
PRODUCT = {"rows": 29, "depth": 131, "columns": 75}
# What a target's lanes, tile shape and dot product reach.
SHAPED_BY_TARGET = [
    Case(trials.linear, PRODUCT | {"weights": "int8"}),
    Case(trials.linear, PRODUCT | {"weights": "int4", "gated": True, "norm": True}),
    Case(trials.linear, PRODUCT | {"weight_dtype": torch.float16, "gated": True}),
    Case(trials.linear, PRODUCT | {"weight_dtype": torch.bfloat16, "weights": "none"}),
    Case(trials.pack_weight, {"rows": 75, "depth": 131, "format": "int8"}),
    Case(trials.pack_weight, {"rows": 75, "depth": 131, "format": "int4", "gated": True}),
    Case(trials.pack_weight, {"rows": 75, "depth": 131, "format": "none"}),
    Case(trials.paged_attention, HEADS),
    Case(trials.varlen_attention, HEADS),
]


def use(monkeypatch, target):
    monkeypatch.setattr(targets, "_named", lambda name: target)


RUNNABLE = [target if target.runs_here() else target.emulated() for target in TARGETS.values()]
# Targets that only add to another are left to `make test-slow` and to test_instructions.py.
DISTINCT = [
    pytest.param(
        each, marks=pytest.mark.slow if name in ("amx", "avx512-vnni", "neon-i8mm") else ()
    )
    for name, each in zip(TARGETS, RUNNABLE, strict=True)
]


@pytest.mark.parametrize("target", DISTINCT, ids=lambda target: target.name)
def test_layouts_and_tiles_give_right_results(monkeypatch, target):
    use(monkeypatch, target)
    assert [str(case) for case in SHAPED_BY_TARGET if not run_case(case, "cpu").passed] == []

    # The cases must allow for the worst element. On average, rounding is far smaller.
    torch.manual_seed(0)
    x, matrix = torch.randn(29, 131), torch.randn(75, 131)
    actual, exact = ops.linear(x, ops.pack_weight(matrix, "int8")), x @ matrix.T
    assert (actual - exact).norm() / exact.norm() < 0.012
    assert abs((actual * exact).sum() / exact.square().sum() - 1) < 0.001


@pytest.mark.parametrize("target", DISTINCT, ids=lambda target: target.name)
def test_the_largest_products_do_not_overflow(monkeypatch, target):
    """Inputs parallel to the weights reach the Cauchy-Schwarz bound that int16 sums rely on."""
    use(monkeypatch, target)
    torch.manual_seed(0)
    pairs = torch.eye(128)[:56] + torch.eye(128)[8:64]
    shapes = [torch.ones(1, 128), torch.randn(70, 128).sign(), torch.randn(70, 128), pairs]
    matrix = torch.cat((rotate(torch.cat(shapes)), torch.zeros(197, 3)), 1)
    matrix = torch.cat((matrix, -matrix, torch.eye(131) * 100))  # Evens out the columns.
    weight = ops.pack_weight(matrix, "int8")
    x = matrix / weight.balance**2
    exact = x @ weight.unpack().T
    sizes = (x * weight.balance).norm(dim=1)[:, None] * (matrix / weight.balance).norm(dim=1)
    assert ((ops.linear(x, weight) - exact).abs() / sizes).max() < 0.02


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *(("avx2", format) for format in ("Q4_K", "Q5_0", "Q5_1", "Q6_K", "Q8_0", "IQ4_NL")),
        ("neon", "Q8_0"),
        ("generic", "MXFP4"),
    ],
)
def test_foreign_codes_multiply_exactly_at_their_extremes(monkeypatch, name, format):
    """Inputs of one size round to exactly 127, and meet rows of the lowest and highest code."""
    use(monkeypatch, RUNNABLE[list(TARGETS).index(name)])
    data = Data(0, torch.device("cpu"), "dense")
    matrix, x = quantized.random_matrix(data, format, 21, 256), data.normal(31, 256).sign()
    matrix.codes[0], matrix.codes[1], x[0], x[1] = 0, 255, 1, -1
    weight, exact = ops.pack_weight(matrix), x @ matrix.dequantize().T
    assert weight.unpack().equal(matrix.dequantize())
    assert weight.quantized().codes.equal(matrix.codes)
    with settings.override(gemv_threshold=1):
        torch.testing.assert_close(ops.linear(x, weight), exact, atol=1e-4, rtol=1e-5)
        assert ops.linear(x[:7], weight).equal(ops.linear(x, weight)[:7])


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in ("avx2", "neon") else pytest.mark.slow) for n in TARGETS],
)
def test_every_kernel_compiles(monkeypatch, name):
    listings = {}

    def compile_only(kernel, *values, **constants):
        scheme = constants.get("scheme")
        format = str(getattr(scheme, "format", ""))
        key = kernel.name, format if format in ("int8", "int4") else type(scheme).__name__
        if key not in listings:
            listings[key] = kernel.assembly(*values, **constants)

    use(monkeypatch, TARGETS[name])
    monkeypatch.setattr(KernelFunction, "__call__", compile_only)
    with settings.override(gemv_threshold=1), torch.no_grad():
        for case in CASES:
            case.make(Data(0, torch.device("cpu"), "dense"), **case.parameters).run()

    assert {"paged_attention", "varlen_attention", "norm", "sample"} <= {key[0] for key in listings}
    for scheme in ("int8", "int4", "GroupedScheme") if name in DOT_INSTRUCTIONS else ():
        lines = listings["linear", scheme].splitlines()
        assert any(all(part in line for part in DOT_INSTRUCTIONS[name]) for line in lines)
    if name.startswith("avx2"):  # Without `{vex}`, a VNNI instruction is AVX-512's.
        avx512 = re.compile(r"zmm|%k\d|[xy]mm(1[6-9]|[23]\d)|^\s*vpdp", re.MULTILINE)
        assert not [key for key, text in listings.items() if avx512.search(text)]
    # A call into a maths or soft-float library would not link, or would be slow.
    assert not [key for key, text in listings.items() if "__extend" in text or "__trunc" in text]


def test_the_setting_picks_the_target():
    with settings.override(cpu_target="generic"):
        assert ops.pack_weight(torch.ones(2, 131), "int8").scheme.target.name == "generic"
    assert current_target() is targets.probed_target()


HASWELL = "avx avx2 fma f16c"
ICE_LAKE = f"{HASWELL} avx512f avx512bw avx512dq avx512vl avx512vnni"
PROCESSORS = {
    "Ivy Bridge": ("x86_64", "avx f16c", "generic"),
    "Haswell": ("x86_64", HASWELL, "avx2"),
    "Alder Lake": ("x86_64", f"{HASWELL} avxvnni", "avx2-vnni"),
    "Ice Lake": ("x86_64", ICE_LAKE, "avx512-vnni"),
    # AMX has never run, so it is no default.
    "Sapphire Rapids": (
        "x86_64",
        f"{ICE_LAKE} avxvnni avx512bf16 amx-tile amx-int8",
        "avx512-bf16",
    ),
    "Cortex-A72": ("aarch64", "neon", "generic"),
    "Neoverse N1": ("aarch64", "neon dotprod", "neon"),
    "Neoverse V1": ("aarch64", "neon dotprod i8mm bf16", "neon-i8mm"),
}


@pytest.mark.parametrize(("machine", "flags", "default"), PROCESSORS.values(), ids=PROCESSORS)
def test_a_processors_default_target(monkeypatch, machine, flags, default):
    host = replace(targets.processor(), architecture=machine, features=frozenset(flags.split()))
    monkeypatch.setattr(targets, "processor", lambda: host)
    monkeypatch.setattr(matrix_units, "request_amx", lambda: True)
    monkeypatch.setitem(vars(TARGETS["generic"]), "machine", machine)
    assert targets.probed_target.__wrapped__().name == default


def test_a_target_that_the_processor_lacks_is_an_error():
    absent = next(name for name, target in TARGETS.items() if not target.runs_here())
    with settings.override(cpu_target=absent), pytest.raises(BrazeError, match=r"lacks.*generic"):
        ops.rms_norm(torch.ones(2, 8))


def test_a_weight_packed_for_another_processor_is_an_error():
    absent = next(target for target in TARGETS.values() if not target.runs_here())
    weight = ops.pack_weight(torch.ones(2, 131), "int8")
    foreign = replace(weight, scheme=replace(weight.scheme, target=absent))
    with pytest.raises(BrazeError, match=f"lacks {absent.name}"):
        ops.linear(torch.ones(1, 131), foreign)
