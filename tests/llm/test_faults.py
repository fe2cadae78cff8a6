"""Interrupts, threads and forks."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from braze import LLM, SamplingParams
from braze.runtime import LaunchGraph
from tests.llm.checkpoints import prompt_of

PARAMS = SamplingParams(max_tokens=12, seed=0, ignore_eos=True, logprobs=1)
LONG = SamplingParams(max_tokens=None, n=500, ignore_eos=True)


def assert_idle(llm):
    llm.generate("a", SamplingParams(max_tokens=1))
    scheduler = llm.engine.scheduler
    assert (scheduler.requests, scheduler.cache.usage, scheduler.cache.admitted) == ([], 0, 0)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_stops_within_a_second_and_the_llm_works_on(llm):
    expected, sent = llm.generate("Hi", PARAMS), []

    def interrupt():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    timer = threading.Timer(0.2, interrupt)
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate("Hi", LONG)
    finally:
        timer.cancel()
    assert time.monotonic() - sent[0] < 1
    assert llm.generate("Hi", PARAMS) == expected
    assert_idle(llm)


def test_each_decode_step_is_one_replay(llm, monkeypatch):
    monkeypatch.setattr(llm.engine.scheduler, "speculator", None)
    expected, replay, seen = llm.generate("Hi", PARAMS), LaunchGraph.replay, []
    monkeypatch.setattr(LaunchGraph, "replay", lambda graph: seen.append(replay(graph)))
    assert llm.generate("Hi", PARAMS) == expected
    assert len(seen) == 11


def interrupt_at(target):
    """A trace function that raises at the `target`th line of the engine's bookkeeping."""
    lines = count()
    modules = "loop scheduler sequence manager page_pool prefix_index logprobs detokenizer"
    files = tuple(f"{os.sep}{name}.py" for name in modules.split())

    def trace(frame, event, _):
        name = frame.f_code.co_name
        # A real signal cannot land between a block's last line and its lock's release.
        if not frame.f_code.co_filename.endswith(files) or name in {"step", "cancel"}:
            return None
        if event == "line" and next(lines) == target:
            raise KeyboardInterrupt
        return trace

    return trace


def test_an_interrupt_on_any_line_spares_the_other_requests(llm):
    params = SamplingParams(max_tokens=3, seed=3, logprobs=1, stop="never")
    [expected] = llm.generate(prompt_of(31), params)
    tracer = sys.gettrace()
    for target in count():
        stream = llm.stream(prompt_of(31), params)
        pieces = [next(stream)]
        sys.settrace(interrupt_at(target))
        try:
            llm.generate(prompt_of(2), SamplingParams(max_tokens=2, seed=0))
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
            pieces += stream
        assert "".join(pieces) == expected.outputs[0].text
        assert stream.result().outputs[0].token_ids == expected.outputs[0].token_ids
        assert len(stream.result().outputs[0].logprobs) == 3
    assert target > 100
    assert_idle(llm)


def test_a_dropped_stream_frees_its_pages(llm):
    for _ in llm.stream("Hi", SamplingParams(max_tokens=None, ignore_eos=True)):
        break
    assert_idle(llm)


def test_threads_share_one_llm(folder, llm):
    short = LLM(folder, quantization="none", device="cpu", kv_cache_tokens=128)

    def work(model, place):
        prompt = prompt_of(10 + 7 * place, seed=place)
        if place % 3 == 0:
            return model.generate(prompt, PARAMS)[0].outputs[0].token_ids
        if place % 3 == 1:
            return "".join(model.stream(prompt, PARAMS))
        return model.logits(prompt["prompt_token_ids"]).argmax(-1).tolist()

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(work, [short] * 12, range(12), timeout=60))
    assert results == [work(llm, place) for place in range(12)]
    assert_idle(short)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_in_the_middle_of_a_step_works(llm, monkeypatch):
    expected = llm.generate("Hi", PARAMS)
    inside, forked, scheduler = threading.Event(), threading.Event(), llm.engine.scheduler
    schedule = scheduler.schedule

    def stall_once(**options):
        step = schedule(**options)
        if not inside.is_set():
            inside.set()
            forked.wait(60)
        return step

    def check():
        assert llm.generate("Hi", PARAMS)[0].outputs[0].text == expected[0].outputs[0].text

    monkeypatch.setattr(scheduler, "schedule", stall_once)
    child = multiprocessing.get_context("fork").Process(target=check)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(llm.generate, "Hi", PARAMS)
        inside.wait(60)
        child.start()
        forked.set()
        child.join(30)
        child.kill()
        assert child.exitcode == 0
        assert other.result() == expected
