"""Ranks that `LLM` starts itself: their answers, their faults, and what they leave behind."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from braze import LLM, SamplingParams, errors, settings
from braze.llm.parallel.ranks import Ranks
from tests.distributed.answers import EXACT, answers, assert_same
from tests.distributed.processes import is_over, leaving_nothing, stop

ENDLESS = SamplingParams(max_tokens=1200, temperature=0, ignore_eos=True)
# It has no guard for __main__, so a rank that ran it again would print again.
SCRIPT = """
import sys, braze
print("started", flush=True)
llm = braze.LLM(sys.argv[1], quantization="none", device="cpu", tensor_parallel_size=2)
print("ready", flush=True)
while True:
    llm.generate("a", braze.SamplingParams(max_tokens=1000, ignore_eos=True))
"""


def interrupted(ranks):
    raise KeyboardInterrupt


def test_local_ranks_answer_survive_ctrl_c_and_name_a_killed_one(model, expected, monkeypatch):
    llm = LLM(model, **EXACT, tensor_parallel_size=2)
    with llm, leaving_nothing(os.getpid()) as ranks:
        name = "net_connections" if psutil.version_info >= (6,) else "connections"
        listeners = [
            connection.laddr.ip
            for process in (psutil.Process(), *ranks)
            for connection in getattr(process, name)()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert listeners
        assert all(ipaddress.ip_address(address).is_loopback for address in listeners)

        with monkeypatch.context() as patch:
            patch.setattr(Ranks, "receive", interrupted)  # With a step in flight.
            with pytest.raises(KeyboardInterrupt):
                llm.generate("a", ENDLESS)
        assert_same(answers(llm), expected)

        class Options(SamplingParams):
            """The ranks cannot import this."""

        [result] = llm.generate("a", Options(max_tokens=3, ignore_eos=True))
        assert len(result.outputs[0].token_ids) == 3

        stream = llm.stream("a", ENDLESS)
        next(stream)
        ranks[1].kill()
        start = time.monotonic()
        with pytest.raises(errors.RankError, match=rf"rank 1 died \(process {ranks[1].pid}: Kill"):
            list(stream)
        assert time.monotonic() - start < 10
        assert all(map(is_over, ranks))
        with pytest.raises(errors.RankError, match="rank 1 died"):
            llm.generate("a")


def test_a_stopped_rank_is_named_by_the_timeout(model):
    with settings.override(comm_timeout=3):
        llm = LLM(model, **EXACT, pipeline_parallel_size=2)
    with llm, leaving_nothing(os.getpid()) as ranks:
        stream = llm.stream("a", ENDLESS)
        next(stream)
        ranks[0].suspend()
        start = time.monotonic()
        with pytest.raises(errors.RankError, match="rank 0 was silent for 3 s"):
            list(stream)
        assert time.monotonic() - start < 3 + 2  # Ending the ranks takes a moment too.


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ranks_end_with_their_parent(model, tmp_path, number):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, script, model],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as parent:
        try:
            assert [parent.stdout.readline() for _ in range(2)] == ["started\n", "ready\n"]
            with leaving_nothing(parent.pid) as ranks:
                # This one cannot see its parent go. If it has stopped by then, it is hung up.
                stop(ranks[0])
                parent.send_signal(number)
                parent.wait(timeout=20)
            output, complaints = parent.communicate(timeout=20)
        finally:
            parent.kill()
    assert not output
    assert complaints.count("Traceback") == (number == signal.SIGINT)


def test_info_shows_the_topology(capsys):
    from braze.cli.info import report

    report(as_json=True)
    facts = json.loads(capsys.readouterr().out)["topology"]
    assert ["cpu"] in facts["linked_groups"]
    assert os.sched_getaffinity(0) <= {cpu for cpus in facts["numa_nodes"].values() for cpu in cpus}
    report(as_json=False)
    assert "linked groups" in capsys.readouterr().out
