"""An engine in a process of its own, where its thread pool meets no other."""

import multiprocessing
import pkgutil
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Self


class Worker:
    """Builds `target` ("module:Class") in a new process, and calls its methods there."""

    def __init__(self, target: str, *arguments: object, **options: object) -> None:
        context = multiprocessing.get_context("spawn")
        self.target = target
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, target, arguments, options))
        self.process.start()
        theirs.close()
        self.receive()

    def call(self, method: str | Callable, *arguments: object) -> Any:
        """Call a method by name, or a function that takes the engine first."""
        self.pipe.send((method, arguments))
        return self.receive()

    def receive(self) -> Any:
        try:
            result, failure = self.pipe.recv()
        except EOFError:
            self.process.join()
            result, failure = None, f"Its process ended with code {self.process.exitcode}."
        if failure:
            raise RuntimeError(f"{self.target} failed.\n{failure}")
        return result

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.pipe.close()
        self.process.join(timeout=5)
        self.process.terminate()
        self.process.join()


def serve(pipe: Connection, target: str, arguments: tuple, options: dict) -> None:
    try:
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
