"""Where fusion measures slower, or its kernel is not compiled yet, PyTorch runs the code.

Times come from a clock that only the tests move.
"""

import copy
import gc
import itertools
import pickle
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import braze
from braze import settings
from braze.backends.cpu import compiler
from braze.backends.cpu.kernels.fused import programs
from braze.errors import ArgumentError
from braze.fusion import internals
from braze.fusion.capture import blocks
from braze.fusion.capture.contest import Contest, Contests
from braze.fusion.capture.mode import active
from braze.fusion.dynamo import backend
from braze.fusion.frame import Frame
from braze.fusion.report import Report
from braze.fusion.run import parts, replay
from braze.runtime import compiles
from tests.fusion.oracle import assert_same, compared, fused, randn

SLOWER = "its kernel measured slower than PyTorch's"
WAITING = "its kernel is not compiled yet"
_rows = itertools.count(400)


@pytest.fixture(autouse=True)
def _measured(_fuse_everything):
    with settings.override(fusion_min_elements=1), torch.no_grad():
        yield


@pytest.fixture
def clock(monkeypatch):
    """A replay takes `kernel` seconds, and an operation that the queue leaves to PyTorch 1."""
    clock = types.SimpleNamespace(now=1.0, kernel=0.1)
    clock.perf_counter = lambda: clock.now
    for module in (blocks, parts):
        monkeypatch.setattr(module, "time", clock)

    def taking(seconds, method):
        def timed(*args):
            clock.now += seconds()
            return method(*args)

        return timed

    monkeypatch.setattr(replay.Replay, "run", taking(lambda: clock.kernel, replay.Replay.run))
    monkeypatch.setattr(Frame, "run_eagerly", taking(lambda: 1, Frame.run_eagerly))
    return clock


def new_input():
    """Of a size that no step has been timed at."""
    return randn(next(_rows), 31)


def chain(x):
    return x * 2 + 1


@pytest.mark.parametrize(("kernel", "is_kept"), [(1.9, True), (3, False)])
def test_a_kernel_is_timed_once_and_dropped_if_it_is_slower(clock, kernel, is_kept):
    clock.kernel, x = kernel, new_input()
    reports = [compared(chain, x) for _ in range(3)]
    assert [each.fused_ops for each in reports] == [2, 2, 2 * is_kept]
    assert reports[2].unfused["mul", SLOWER] == (not is_kept)
    before = clock.now
    compared(chain, x)
    assert clock.now - before == pytest.approx(kernel if is_kept else 2)
    with settings.override(fusion_min_elements=0):
        assert fused(chain, x).fused_ops == 2


def test_pytorchs_first_run_of_a_size_is_not_its_time(clock, monkeypatch):
    delays, run = [100], Frame.run_eagerly

    def slow_at_first(*args):
        clock.now += delays.pop() if delays else 0
        run(*args)

    monkeypatch.setattr(Frame, "run_eagerly", slow_at_first)
    clock.kernel, x = 3, new_input()
    assert [compared(chain, x).fused_ops for _ in range(3)] == [2, 2, 0]


def test_a_kernels_verdict_is_not_that_for_other_threads_or_a_packed_weight(clock):
    clock.kernel, model, x = 3, nn.Sequential(nn.Linear(64, 64, bias=False)), randn(21, 64)
    assert [compared(model[0], x).fused_ops for _ in range(3)] == [1, 1, 0]
    with settings.override(compute_units=1):
        fused(model[0], x)
    fused(braze.quantize(model, "int8")[0], x)


def test_deterministic_algorithms_turn_timing_off(clock, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    clock.kernel, model, x = 1000, Model(clock, 1000), new_input()
    reports = [fused(braze.fuse(model), x) for _ in range(10)]
    assert all(model.seen)
    assert not any(each.warm_up_steps for each in reports)


class Model(nn.Module):
    """Takes 0.1 ms unfused, and `fused_seconds` in a block. Its kernel gains nothing."""

    def __init__(self, clock, fused_seconds):
        super().__init__()
        self.norm, self.seen = nn.LayerNorm(31), []
        self.clock, self.fused_seconds = clock, fused_seconds

    def forward(self, x, error=None):
        self.seen.append(active.capture is not None)
        self.clock.now += self.fused_seconds if self.seen[-1] else 1e-4
        if error:
            raise error
        return self.norm(x)

    def generate(self, x, steps):
        return [self(x=x) for _ in range(steps)]


@pytest.fixture
def model_taking(clock, monkeypatch):
    monkeypatch.setattr(parts, "time", types.SimpleNamespace(perf_counter=lambda: 0))
    clock.kernel = 0
    fused(nn.LayerNorm(31), new_input())  # A call that compiles is not counted.
    return lambda seconds: Model(clock, seconds)


def in_blocks(model, x, count):
    results = []
    for _ in range(count):
        with braze.fuse():
            results.append(model(x))
    return results


WAYS = {
    "wrapper": lambda model, x, count: [braze.fuse(model)(x) for _ in range(count)],
    "blocks": in_blocks,
    "generate": lambda model, x, count: braze.fuse(model).generate(x, count),
    "function": lambda model, x, n: list(map(braze.fuse(model.forward), [x] * n)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("is_faster", [False, True])
def test_a_model_stays_fused_only_if_that_is_faster(model_taking, way, is_faster):
    model, x = model_taking(0.9e-4 if is_faster else 1.1e-4), new_input()
    assert_same(WAYS[way](model, x, 40), [model.norm(x)] * 40)
    assert model.seen[0]
    assert set(model.seen[:20]) == {False, True}
    assert set(model.seen[20:]) == {is_faster}
    assert not internals.modes()
    assert "_compiled_call_impl" not in vars(model) | vars(Model)


def test_a_verdict_holds_for_one_size_and_is_tried_again(model_taking):
    model, x = model_taking(2e-4), new_input()
    fast = braze.fuse(model)
    for _ in range(20):
        fast(x)
    assert not model.seen[-1]
    fast(torch.cat((x, x)))
    assert model.seen[-1]
    model.fused_seconds = 0.5e-4
    for _ in range(300):
        fast(x)
    assert all(model.seen[-20:])


@pytest.mark.parametrize("is_faster", [False, True])
def test_where_fusion_lost_somewhat_smaller_calls_do_not_try_it(model_taking, is_faster):
    model, x = model_taking(0.5e-4 if is_faster else 2e-4), new_input()
    fast = braze.fuse(model)
    for rows in (*[len(x)] * 20, 300, 200, 150, 9):
        fast(x[:rows])
    assert model.seen[20:] == [is_faster] * 3 + [True]


def test_a_size_with_a_verdict_of_its_own_keeps_it(model_taking):
    model, x = model_taking(0.5e-4), new_input()
    fast = braze.fuse(model)
    for rows, model.fused_seconds in [(200, 0.5e-4)] * 20 + [(len(x), 2e-4)] * 20:
        fast(x[:rows])
    fast(x[:200])
    assert model.seen[-2:] == [False, True]


@pytest.mark.parametrize(
    "wrap",
    [lambda x: [[x]], lambda x: [{"text": "a", "ids": x}], lambda x: [nn.Parameter(x[:1, :1]), x]],
    ids=["list", "dict", "after a parameter"],
)
def test_a_call_is_known_by_its_data_wherever_that_is(wrap):
    contests, x = Contests(), new_input()
    assert contests.of(wrap(x)) is contests.of([x]) is not contests.of(wrap(x[:9]))


def test_calls_that_end_after_a_verdict_do_not_overturn_it():
    contest, report = Contest(is_on_cpu=True), Report()
    report.fused_ops = 1
    for _ in range(3):
        contest.note_fused(1.0, report)
    for _ in range(12):  # As many threads took the eager turn at once.
        contest.note_eager(2.0)
    assert contest.next_turn() == (False, False)


def test_kernels_that_save_less_than_the_call_takes_do_not_settle_it():
    """What capturing costs depends on the processor, and may be more than they save."""
    contest, report = Contest(is_on_cpu=True), Report()
    report.fused_ops, report.seconds_saved = 1, 0.3
    for _ in range(20):
        is_eager, is_timed = contest.next_turn()
        if is_timed:
            contest.note_eager(0.8) if is_eager else contest.note_fused(1.0, report)
    assert contest.next_turn() == (True, False)


def test_a_wrapped_part_steps_aside_inside_a_model_that_has(model_taking):
    part, x = model_taking(2e-4), new_input()
    WAYS["wrapper"](nn.Sequential(braze.fuse(part)), x, 60)
    assert part.seen[0]
    assert not any(part.seen[40:])


def test_a_clear_winner_never_runs_unfused(clock):
    model, x = Model(clock, 1e-4), new_input()
    WAYS["wrapper"](model, x, 30)
    assert all(model.seen)


def test_a_model_with_nothing_to_fuse_steps_aside_and_says_so():
    model, x = nn.Sequential(nn.Tanh(), nn.LayerNorm(31)), new_input()
    with settings.override(fusion_min_elements=x.numel() + 1), braze.fuse() as report:
        results = [model(x) for _ in range(50)]
        large = model(torch.cat((x, x)))
    assert report.unfused["Sequential", "it measured faster unfused"] == 48
    assert report.fused_ops == 2
    assert_same([*results, large], [*[model(x)] * 50, model(torch.cat((x, x)))])


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_block_goes_on_after_a_model_that_stepped_aside_fails(model_taking, error):
    model, x = model_taking(2e-4), new_input()
    with braze.fuse() as report:
        model.generate(x, 20)
        with pytest.raises(error):
            model(chain(x), error)
        assert not model.seen[-1]
        with torch.device("cpu"):  # Ours is not the innermost mode, so it must stay.
            model(x)
        y = chain(x.T)
    assert_same(y, chain(x.T))
    assert report.fused["elementwise", ("mul", "add")] == 2
    assert not internals.modes()


class Unusual(nn.Sequential):
    """It cannot be hashed, and copies all its attributes."""

    def __eq__(self, other):
        return isinstance(other, Unusual)

    __hash__ = None

    def __getstate__(self):
        return vars(self)


@pytest.mark.parametrize("kind", [nn.Sequential, Unusual])
def test_copies_made_in_a_block_call_their_own_layers(kind):
    model, x = kind(nn.LayerNorm(31)), new_input()
    with braze.fuse() as report:
        first = model(x)
        assert b"braze" not in pickle.dumps(model)
        copies = copy.deepcopy(model), model._replicate_for_data_parallel()
        copies[1][0] = nn.LayerNorm(31)
        model[0].weight.zero_()
        results = [each(x) for each in copies]
    assert_same([first, *results], [F.layer_norm(x, (31,))] * 3)
    assert report.fused_ops == 3


@pytest.mark.filterwarnings("ignore:`torch.jit.trace:DeprecationWarning")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_routed_model_can_be_traced():
    model, x = nn.Sequential(nn.LayerNorm(31)), new_input()
    fused(lambda: torch.jit.trace(model, model(x))(x))


def test_a_routed_model_keeps_its_hooks_and_its_compiled_form():
    model, x, seen = nn.Sequential(nn.LayerNorm(31)), new_input(), []
    model.register_forward_hook(lambda module, args, result: seen.append(result))
    with braze.fuse() as report:
        results = [model(x), model(x)]
        model._compiled_call_impl = chain
        last = model(x)
    assert model._compiled_call_impl is chain
    assert_same([*seen, last], [*results, chain(x)])
    assert report.fused_ops == 4


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_block_keeps_no_model_alive(quantization):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU()), randn(20, 64)
    weight = model[0].weight
    if quantization:
        weight = braze.quantize(model, quantization)[0].weight.packed.data
    alive = [weakref.ref(each) for each in (model, weight.untyped_storage(), x.untyped_storage())]
    with braze.fuse() as report:
        results = [model(x) for _ in range(3)]
        del model, weight, x
        gc.collect()
        assert [each() for each in alive] == [None] * 3
    assert report.fused_ops >= 2 * len(results)


@pytest.fixture
def slow_compiler(monkeypatch):
    """No kernel is cached, and each compile uses up a block's budget."""
    fused(chain, new_input())  # What runs kernels is compiled too.
    nothing = types.SimpleNamespace(get=lambda key: None, put=lambda *entry: None)
    monkeypatch.setattr(compiler, "kernel_cache", lambda: nothing)
    monkeypatch.setattr(compiler, "note_compile", lambda name, _: compiles.note_compile(name, 99))
    monkeypatch.setattr(programs.fused, "_loaded", {})


def three_chains(x):
    for function in (torch.neg, torch.abs, torch.relu):
        x = (function(x) * 2).flip(0)
    return x


def test_a_block_compiles_for_a_while_and_later_ones_do_the_rest(clock, slow_compiler):
    x = new_input()
    reports = [fused(three_chains, x, exact=True) for _ in range(3)]
    assert [each.kernels for each in reports] == [1, 2, 3]
    assert [WAITING in str(each) for each in reports] == [True, True, False]


def test_torch_compile_takes_its_modes(slow_compiler):
    x, before = new_input(), braze.runtime.compile_count()
    compiled = torch.compile(three_chains, backend="braze", mode="max-autotune")
    assert_same(compiled(x), three_chains(x))
    assert braze.runtime.compile_count() == before + 3
    with pytest.raises(ArgumentError, match="mode is 'fast'"):
        backend(torch.fx.symbolic_trace(chain), [x], mode="fast")


def test_fuse_quantises_a_model_if_asked():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU()), randn(20, 64)
    expected = braze.quantize(copy.deepcopy(model), "int8")(x)
    fast = braze.fuse(model, quantization="int8")
    with braze.fuse() as report:
        result = fast(x)
    assert_same(result, expected)
    assert report.fused_ops == 2
    with pytest.raises(TypeError, match="quantization needs a model"):
        braze.fuse(chain, quantization="int8")
