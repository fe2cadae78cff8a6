"""Two hosts under torchrun, as network namespaces that are joined only to each other."""

import os
import pickle
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.distributed.answers import assert_same

SCRIPT = """
import os, pathlib, pickle, sys
import braze
from tests.distributed.answers import EXACT, answers

llm = braze.LLM(sys.argv[1], **EXACT, tensor_parallel_size=2)
shares_memory = "/dev/shm/#" in pathlib.Path("/proc/self/maps").read_text()
result = pickle.dumps((answers(llm), shares_memory))
pathlib.Path(sys.argv[2], os.environ["RANK"]).write_bytes(result)
"""
ADDRESSES = "10.213.0.1", "10.213.0.2"


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True, timeout=20)


@pytest.fixture
def hosts():
    if not shutil.which("ip"):
        pytest.skip("making network namespaces needs the ip command")
    names = [f"braze-{os.getpid()}-{index}" for index in range(2)]
    with ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            pair = "wire", "type", "veth", "peer", "name", "wire", "netns", names[1]
            ip("-n", names[0], "link", "add", "name", *pair)
            for name, address in zip(names, ADDRESSES, strict=True):
                ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
                for interface in ("lo", "wire"):
                    ip("-n", name, "link", "set", interface, "up")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces may not be made here: {error.stderr.strip()}")
        yield names


def test_two_hosts_under_torchrun(hosts, model, expected, tmp_path):
    script, root = tmp_path / "script.py", Path(__file__).parents[2]
    script.write_text(SCRIPT)
    paths = os.pathsep.join([str(root), *sys.path])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "wire", "PYTHONPATH": paths}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun += [f"--master-addr={ADDRESSES[0]}", "--master-port=29500"]
    nodes = [
        psutil.Popen(
            ["ip", "netns", "exec", host, *torchrun, f"--node-rank={n}", script, model, tmp_path],
            env=environment,
        )
        for n, host in enumerate(hosts)
    ]
    try:
        assert [node.wait(120) for node in nodes] == [0, 0]
    finally:
        for node in filter(psutil.Popen.is_running, nodes):
            for process in (*node.children(recursive=True), node):
                process.kill()
    for rank in "01":
        actual, shares_memory = pickle.loads((tmp_path / rank).read_bytes())
        assert not shares_memory
        assert_same(actual, expected)
