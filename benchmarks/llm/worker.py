"""An engine in a process of its own, where its thread pool meets no other."""

import multiprocessing
import os
import pkgutil
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).parents[2]


class Worker:
    """Builds `target` ("module:Class") in a new process, and calls its methods there.

    `python` may be another environment's, and `imports` is a folder that it searches first.
    """

    def __init__(
        self,
        target: str,
        *arguments: object,
        python: str | Path = sys.executable,
        imports: Path | None = None,
        **options: object,
    ) -> None:
        self.target = target
        self.pipe, theirs = multiprocessing.Pipe()
        folders = filter(None, [imports, ROOT, os.environ.get("PYTHONPATH")])
        self.process = subprocess.Popen(
            [python, "-m", __name__, str(theirs.fileno())],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))},
            stdout=sys.__stderr__,  # Some engines print, and the report is on stdout.
            pass_fds=[theirs.fileno()],
        )
        theirs.close()
        self.pipe.send((target, arguments, options))
        self.receive()

    def call(self, method: str | Callable, *arguments: object) -> Any:
        """Call a method by name, or a function that takes the engine first."""
        self.pipe.send((method, arguments))
        return self.receive()

    def receive(self) -> Any:
        try:
            result, failure = self.pipe.recv()
        except (EOFError, ConnectionResetError):
            result, failure = None, f"Its process ended with code {self.process.wait()}."
        if failure:
            raise RuntimeError(f"{self.target} failed.\n{failure}")
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pipe.close()
        try:
            self.process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self.process.terminate()
            self.process.wait()


def serve(pipe: Connection) -> None:
    try:
        target, arguments, options = pipe.recv()
        engine = pkgutil.resolve_name(target)(*arguments, **options)
        result = None
        while True:
            wait_until_idle()
            pipe.send((result, None))
            method, arguments = pipe.recv()
            function = (
                getattr(engine, method) if isinstance(method, str) else partial(method, engine)
            )
            result = function(*arguments)
    except (EOFError, BrokenPipeError, KeyboardInterrupt):
        pass
    except Exception:
        pipe.send((None, traceback.format_exc()))


def wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would slow the next engine's turn."""
    for _ in range(250):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return
    raise RuntimeError("The engine's threads keep running between its turns.")


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
