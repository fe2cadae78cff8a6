"""The commands and the server, on several ranks."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from braze import LLM, SamplingParams
from tests.distributed.answers import EXACT
from tests.distributed.processes import leaving_nothing
from tests.server.serving import HELLO, serving, wait_for

OPTIONS = ["--max-tokens", "8", "--quantization", "none"]
# It meets through a file, since torchrun's own store would listen on every interface.
LAUNCHED = """
import os, torch.distributed as dist, braze.cli
store = f"file://{__file__}.store"
dist.init_process_group("gloo", init_method=store, rank=int(os.environ["RANK"]), world_size=2)
braze.cli.main()
"""


@pytest.fixture(scope="module")
def reply(model):
    with LLM(model, **EXACT) as llm:
        return llm.chat(HELLO, SamplingParams(max_tokens=8, temperature=0))[0].outputs[0].text


def generate(model, *flags):
    command = [sys.executable, "-m", "braze", "generate", model, HELLO[0]["content"]]
    return subprocess.run(
        [*command, *OPTIONS, *flags], capture_output=True, timeout=120, check=False
    )


def test_generate_starts_its_own_ranks(model, reply):
    done = generate(model, "--tensor-parallel-size", "2")
    assert (done.returncode, done.stdout.decode()) == (0, reply + "\n")


def test_an_impossible_layout_is_one_line(model):
    done = generate(model, "--pipeline-parallel-size", "3")
    assert done.returncode == 1
    [line] = done.stderr.decode().splitlines()
    assert "pipeline_parallel_size is 3, but the model has only 2 layers" in line


def test_under_a_launcher_only_rank_zero_speaks(model, reply, tmp_path):
    script = tmp_path / "launched.py"
    script.write_text(LAUNCHED)
    arguments = ["generate", model, HELLO[0]["content"], *OPTIONS, "--pipeline-parallel-size", "2"]
    ranks = [
        subprocess.Popen(
            [sys.executable, script, *arguments],
            stdout=subprocess.PIPE,
            env=os.environ | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in range(2)
    ]
    try:
        outputs = [rank.communicate(timeout=120)[0].decode() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert outputs == [reply + "\n", ""]
    assert [rank.returncode for rank in ranks] == [0, 0]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_rank_that_waits_for_rank_zero_ends_at_the_launchers_signal(model, number):
    command = [sys.executable, "-m", "braze", "generate", model, "Hi", "--tensor-parallel-size=2"]
    with socket.create_server(("127.0.0.1", 0)) as store:  # Rank 0 never comes to answer here.
        store.settimeout(120)
        host, port = store.getsockname()
        launch = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": host, "MASTER_PORT": str(port)}
        with subprocess.Popen(command, env=os.environ | launch) as rank:
            try:
                with store.accept()[0]:
                    rank.send_signal(number)
                    assert rank.wait(20) == -number
            finally:
                rank.kill()


def test_the_server_balances_replicas_and_notices_a_dead_one(model, reply):
    with serving(model, data_parallel_size=2) as server, leaving_nothing(os.getpid()) as ranks:
        with ThreadPoolExecutor(4) as pool:
            calls = [pool.submit(server.chat, max_tokens=8, temperature=0) for _ in range(4)]
        assert [call.result().choices[0].message.content for call in calls] == [reply] * 4
        assert server.send("/health")[0] == 200
        ranks[1].kill()
        wait_for(lambda: server.send("/health")[0] == 503)
        assert "rank 1 died" in server.send("/health")[1]
