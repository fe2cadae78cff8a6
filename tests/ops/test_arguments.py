"""Bad arguments get an error that names them; awkward ones get the right answer."""

import ctypes
import itertools
import mmap
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from braze import BrazeError, ops, runtime, settings
from braze.conformance import CASES, run_case
from braze.conformance.data import Data
from braze.errors import BrazeWarning
from braze.runtime.memory import allocate

X, W, HEADS = torch.ones(3, 8), torch.ones(4, 8), torch.ones(3, 2, 8)
KEYS, VALUES = torch.zeros(2, 2, 8, 16), torch.zeros(2, 2, 16, 8)
ONE = torch.ones(3)


def ints(*values):
    return torch.tensor(values)


def paged(table=((0, 1),), starts=(0, 3), lengths=(20,), **options):
    arguments = (ints(*each) for each in (table, starts, lengths))
    return ops.paged_attention(HEADS, KEYS, VALUES, *arguments, **options)


def freed():
    tensor = torch.ones(3, 8)
    tensor.untyped_storage().resize_(8)
    return tensor


MISTAKES = [
    ("x must be a tensor, not list", lambda: ops.linear([1.0], W)),
    (r"x has shape \[3, 7\]; it must be \[3, 8\]", lambda: ops.linear(X[:, :7], W)),
    ("x has dtype torch.int64", lambda: ops.linear(X.long(), W)),
    ("x must be a dense tensor", lambda: ops.linear(X.to_sparse(), W)),
    ("at least one dimension", lambda: ops.rms_norm(torch.tensor(1.0))),
    ("bias has shape", lambda: ops.linear(X, W, ONE)),
    ("residual has shape", lambda: ops.linear(X, W, residual=X)),
    ("activation is 'swish'", lambda: ops.linear(X, W, activation="swish")),
    ("norm.weight has shape", lambda: ops.linear(X, W, norm=ops.RmsNorm(ONE, 0.1))),
    ("even number of rows", lambda: ops.linear(X, W[:3], gated=True)),
    ("packed with gated=False", lambda: ops.linear(X, ops.pack_weight(W, "none"), gated=True)),
    ("out has shape", lambda: ops.linear(X, W, out=torch.empty(3, 5))),
    ("out has strides that repeat", lambda: ops.linear(X, W, out=torch.empty(4).expand(3, 4))),
    ("out= cannot be used", lambda: ops.rms_norm(X.clone().requires_grad_(), out=X.clone())),
    ("one device", lambda: ops.linear(X, W.to("meta"))),
    ("lost its memory", lambda: ops.rms_norm(freed())),
    ("format is 'int3'", lambda: ops.pack_weight(W, "int3")),
    ("ids holds 4, outside 0 to 3", lambda: ops.embedding(ints(0, 4), W)),
    ("ids holds -1", lambda: ops.embedding(ints(-1), W)),
    ("ids has dtype", lambda: ops.embedding(ONE, W)),
    ("eps is -1", lambda: ops.rms_norm(X, eps=-1)),
    ("without a residual", lambda: ops.rms_norm(X, residual_out=X.clone())),
    ("same buffer", lambda: ops.rms_norm(X, residual=X, out=X, residual_out=X)),
    ("positions holds 4", lambda: ops.rotary(HEADS, ints(0, 1, 4), W[:, :4], W[:, :4])),
    ("too many for heads of 8", lambda: ops.rotary(HEADS, ints(0, 1, 2), W, W)),
    ("slots holds 32", lambda: ops.write_kv(HEADS, HEADS, KEYS, VALUES, ints(0, 1, 32))),
    ("same slot", lambda: ops.write_kv(HEADS, HEADS, KEYS, VALUES, ints(0, 1, 1))),
    ("must be contiguous", lambda: ops.write_kv(HEADS, HEADS, VALUES.mT, VALUES, ints(0, 1, 2))),
    ("page size is 8", lambda: ops.write_kv(HEADS, HEADS, KEYS[..., :8], VALUES[:, :, :8], ONE)),
    ("page_table holds 2", lambda: paged(table=((0, 2),))),
    ("context_lengths holds 33", lambda: paged(lengths=(33,))),
    ("must run from 0 to the 3 rows", lambda: paged(starts=(0, 4))),
    ("must not decrease", lambda: paged(((0,), (1,)), (0, 5, 3), (1, 1))),
    ("window is 0", lambda: paged(window=0)),
    ("soft_cap is 0", lambda: paged(soft_cap=0)),
    ("scale is nan", lambda: paged(scale=float("nan"))),
    ("not a multiple", lambda: ops.varlen_attention(HEADS[:, :1], HEADS, HEADS, *[ints(0, 3)] * 2)),
    ("top_p holds 2", lambda: ops.sample(X, ONE, ints(0, 0, 0), ONE * 2, ONE, ONE)),
    ("temperature holds nan", lambda: ops.sample(X, ONE * torch.nan, ints(0, 0, 0), ONE, ONE, ONE)),
]


@pytest.mark.parametrize(("message", "call"), MISTAKES, ids=[message for message, _ in MISTAKES])
def test_a_mistake_is_named(message, call):
    with pytest.raises(BrazeError, match=message) as caught:
        call()
    assert isinstance(caught.value, ValueError | TypeError)


def test_an_unknown_backend_lists_the_known_ones():
    with settings.override(backend="cuda"), pytest.raises(BrazeError, match="auto, cpu"):
        ops.rms_norm(X)


def test_a_device_with_no_kernels_falls_back_aloud():
    with pytest.warns(BrazeWarning, match="no tuned kernels for meta"):
        assert ops.linear(X.to("meta"), W.to("meta")).shape == (3, 4)


def test_debug_reports_nan():
    with settings.override(debug=True), pytest.warns(BrazeWarning, match="Norm call gave NaN"):
        ops.rms_norm(X * torch.nan)


def test_outputs_may_overlap_inputs():
    torch.manual_seed(0)
    x, weight = torch.randn(40, 131), torch.randn(131, 131) / 11
    expected = F.linear(x, weight)
    assert_close(ops.linear(x, weight, out=x), expected)

    expected = F.rms_norm(x[:-1], (131,), eps=1e-6)
    assert_close(ops.rms_norm(x[:-1], out=x[1:]), expected)

    residual = torch.randn(40, 131)
    total = x + residual
    ops.rms_norm(x, residual=residual, out=x, residual_out=residual)
    assert_close((x, residual), (F.rms_norm(total, (131,), eps=1e-6), total))


def test_an_input_that_is_also_the_residual_is_not_written_in_place():
    x, weight = torch.randn(1, 131), torch.randn(131, 131) / 11
    expected = F.linear(x, weight) + x
    with runtime.profile() as steps:
        ops.linear(x, weight, residual=x, out=x)
    assert list(steps) == ["linear", "copy"]
    assert_close(x, expected)


def test_a_strided_output_is_written_and_its_gaps_are_not():
    x, room = torch.randn(2, 3, 131), torch.zeros(3, 2, 262)
    ops.rms_norm(x, out=room.transpose(0, 1)[..., ::2])
    assert_close(room[..., ::2].transpose(0, 1), F.rms_norm(x, (131,), eps=1e-6))
    assert not room[..., 1::2].any()


def test_autograd_notices_a_saved_tensor_being_overwritten():
    weight, saved = torch.ones(3, 8, requires_grad=True), torch.ones(3, 8)
    loss = (weight * saved).sum()
    ops.rms_norm(X, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_offsets_are_64_bit():
    stride = 2**31 + 64  # Only the rows themselves are ever touched.
    x = allocate((stride + 131,), torch.bfloat16).as_strided((2, 131), (stride, 1))
    x.copy_(torch.randn(2, 131))
    assert torch.equal(ops.embedding(ints(1, 0).int(), x), x.flip(0))
    weight = torch.randn(5, 131)
    assert_close(ops.linear(x, weight), F.linear(x.float(), weight).bfloat16())


@pytest.fixture(params=["start", "end"])
def against_a_guard(request):
    """Copies a tensor against a page that may not be touched, so that a stray read is fatal."""
    if sys.platform == "win32":
        pytest.skip("needs mprotect")

    def place(values):
        if not values.numel():
            return values
        page, size = mmap.PAGESIZE, values.nbytes + -values.nbytes % mmap.PAGESIZE
        memory = mmap.mmap(-1, size + 2 * page)
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        for guard in (base, base + page + size):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), page, 0) == 0
        offset = page if request.param == "start" else page + size - values.nbytes
        placed = torch.frombuffer(memory, dtype=values.dtype, count=values.numel(), offset=offset)
        return placed.view(values.shape).copy_(values)

    return place


def test_no_kernel_reads_past_a_tensor(monkeypatch, against_a_guard):
    monkeypatch.setattr(Data, "place", lambda _, values: against_a_guard(values))
    assert [str(case) for case in CASES if not run_case(case, "cpu").passed] == []


def test_plain_rows_and_weights_are_read_in_place_and_no_further(against_a_guard):
    for rows, depth, columns in itertools.product((1, 3, 70), (8, 13, 104), (1, 3, 19, 70)):
        x, weight = against_a_guard(torch.randn(rows, depth)), torch.randn(columns, depth)
        for placed in (against_a_guard(weight), against_a_guard(weight.T).T):
            out = against_a_guard(torch.zeros(rows, columns))
            assert_close(ops.linear(x, placed, out=out), x @ weight.T, atol=1e-4, rtol=1e-5)
