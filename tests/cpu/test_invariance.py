"""Results are the same to the bit, however the work is batched or divided."""

import pytest
import torch

from braze import ops, runtime, settings
from braze.backends.cpu import team
from braze.backends.cpu.kernels.attention import paged
from braze.backends.cpu.kernels.matmul import linear
from braze.conformance import trials
from braze.conformance.data import Data

LENGTHS = ((1, 1), (1, 700), (70, 300))


def trial(make, **parameters):
    return make(Data(0, torch.device("cpu"), "dense"), **parameters)


@pytest.fixture
def launches(monkeypatch):
    """The arguments of each launch of the linear and paged attention kernels."""
    seen = []
    for module, name in ((linear, "linear"), (paged, "paged_attention")):

        def spy(*values, kernel=getattr(module, name), **constants):  # noqa: B008
            seen.append(values)
            kernel(*values, **constants)

        monkeypatch.setattr(module, name, spy)
    return seen


@pytest.mark.parametrize("format", ["none", "bfloat16", "int8", "int4"])
def test_a_row_does_not_depend_on_its_batch(format):
    """The counts lie on both sides of the limits of few rows, of a pass and of a block."""
    x, matrix = torch.randn(2200, 531), torch.randn(75, 531)
    weight = (
        ops.pack_weight(matrix.bfloat16(), "none")
        if format == "bfloat16"
        else ops.pack_weight(matrix, format)
    )
    alone = torch.cat([ops.linear(rows, weight) for rows in x.split(23)])
    assert (alone - x @ weight.unpack().float().T).abs().max() < 1.5
    for count in (1, 2, 7, 24, 25, 264, 265, 528, 529, 1056, 1057, 2200):
        assert torch.equal(ops.linear(x[-count:], weight), alone[-count:])


def test_a_query_does_not_depend_on_how_the_prompt_is_cut():
    query = torch.randn(600, 6, 64)
    caches = torch.randn(38, 2, 64, 16).half(), torch.randn(38, 2, 16, 64).half()

    def attend(start, stop):
        lengths = torch.tensor([0, stop - start]), torch.tensor([stop])
        table = torch.arange(38)[None]
        return ops.paged_attention(query[start:stop], *caches, table, *lengths, window=500)

    whole = attend(0, 600)
    for start, stop in ((0, 1), (255, 256), (256, 257), (599, 600), (100, 411)):
        assert torch.equal(attend(start, stop), whole[start:stop])


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_the_team_size_changes_nothing(monkeypatch, threads):
    heads = {"lengths": LENGTHS, "key_heads": 2, "group": 3, "size": 64, "causal": True}
    runs = [
        trial(trials.linear, rows=rows, depth=131, columns=columns, weights=weights).run
        for rows, columns in ((1, 300), (530, 20))
        for weights in ("tensor", "int8")
    ]
    runs += [trial(make, **heads).run for make in (trials.paged_attention, trials.varlen_attention)]
    expected = [run() for run in runs]
    # The setting itself stops at the cores there are.
    monkeypatch.setattr(team, "team_size", lambda _: threads)
    monkeypatch.setattr(paged, "compute_units", lambda: threads)
    assert all(torch.equal(run(), result) for run, result in zip(runs, expected, strict=True))


def test_the_gemv_threshold_picks_the_path(launches):
    run, results = trial(trials.linear, rows=5, depth=131, columns=70, weights="int8").run, []
    for threshold in (4, 5):
        with settings.override(gemv_threshold=threshold):
            results.append(run())
    assert [values[-3] for values in launches] == [False, True]
    assert torch.equal(*results)


def test_the_weight_layout_picks_the_schedule(launches):
    x, weight, results = torch.randn(1, 131), torch.randn(500, 131), []
    for layout in ("sliced", "shared"):
        with settings.override(weight_layout=layout):
            results.append(ops.linear(x, ops.pack_weight(weight, "int8")))
    assert [values[-2] for values in launches] == [True, False]
    assert torch.equal(*results)


def test_split_attention_equals_a_single_pass(launches):
    run = trial(trials.paged_attention, lengths=LENGTHS, key_heads=2, group=3, size=64).run
    results = []
    for choice in ("single-pass", "split"):
        with settings.override(paged_attention=choice):
            results.append(run())
    assert [values[-1].shape[0] for values in launches] == [0, 3]
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("choice", "step"), [("tiled", "varlen_attention"), ("sdpa", "reference VarlenAttention")]
)
def test_the_varlen_setting_picks_the_kernel(choice, step):
    run = trial(
        trials.varlen_attention, lengths=LENGTHS, key_heads=2, group=3, size=64, causal=True
    ).run
    with settings.override(varlen_attention=choice), runtime.profile() as times:
        run()
    assert list(times) == [step]


@pytest.mark.parametrize(
    ("dtype", "transposed"),
    [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)],
)
@pytest.mark.parametrize(("depth", "columns"), [(200, 1041), (203, 4200), (203, 3)])
def test_plain_weights_sum_alike_in_any_batch(dtype, transposed, depth, columns):
    """Rows a page apart are staged, others are read in place, and very few have their own loops."""
    x, weight = torch.randn(600, 2048).to(dtype)[:, :depth], torch.randn(columns, depth).to(dtype)
    weight = weight.T.contiguous().T if transposed else weight
    whole = ops.linear(x, weight)
    expected = (x.double() @ weight.double().T).to(dtype)
    torch.testing.assert_close(whole, expected, atol=1e-4, rtol=torch.finfo(dtype).eps)
    for count in (1, 2, 4, 5, 24, 25, 529, 600):
        assert ops.linear(x[-count:].contiguous(), weight).equal(whole[-count:])
