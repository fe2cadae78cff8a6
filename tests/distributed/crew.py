"""Real ranks for tests. They fork from a server that has imported PyTorch, so they start fast."""

import multiprocessing
import os
import tempfile
import traceback

import torch
import torch.distributed as dist

from braze import errors

DEADLINE = 120


def _serve(connection, rank, size, path, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{path}", rank=rank, world_size=size)
    while True:
        function, arguments = connection.recv()
        errors._warned.clear()
        try:
            connection.send((True, function(*arguments)))
        except BaseException:
            connection.send((False, traceback.format_exc()))


class Crew:
    """Processes in a gloo group on loopback, which all call the functions that they are sent."""

    def __init__(self, size):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(
            ["pytest", "braze.llm.parallel.loader", "braze.backends.cpu"]
        )
        self._folder = tempfile.TemporaryDirectory()
        environment = {"BRAZE_CACHE_DIR": os.environ["BRAZE_CACHE_DIR"]}
        self.processes, self._connections = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = theirs, rank, size, f"{self._folder.name}/store", environment
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self._connections.append(ours)
            theirs.close()

    def start(self, function, *arguments):
        for connection in self._connections:
            connection.send((function, arguments))

    def result(self, rank):
        assert self._connections[rank].poll(DEADLINE), f"rank {rank} hangs"
        succeeded, value = self._connections[rank].recv()
        assert succeeded, f"rank {rank}: {value}"
        return value

    def run(self, function, *arguments):
        self.start(function, *arguments)
        return [self.result(rank) for rank in range(len(self.processes))]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
        self._folder.cleanup()
