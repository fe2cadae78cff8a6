"""From a Python under qemu, calls into one that runs natively, and some twenty times as fast."""

import copyreg
import os
import pickle
import subprocess
import sys
import threading
import traceback

import cloudpickle

from braze.backends.cpu.launch import KernelFunction


def reduce_kernel(kernel):
    """A kernel travels by name, or else as its function, but never with its loaded code."""
    if "<" in kernel.function.__module__ + kernel.function.__qualname__:  # A script, or a local.
        return KernelFunction, (kernel.function,)
    return getattr, (sys.modules[kernel.function.__module__], kernel.name)


copyreg.pickle(KernelFunction, reduce_kernel)


class NativePython:
    """Qemu hands a new program to the host's kernel, so a child process is not emulated."""

    def __init__(self, executable):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([executable, "-m", __name__], **pipes)
        self._lock = threading.Lock()

    def call(self, function, *arguments):
        request = cloudpickle.dumps((function, arguments))
        with self._lock:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            result, error = pickle.load(self._process.stdout)
        if error is not None:
            raise error
        return result

    def close(self):
        self._process.communicate()


def serve():
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while sys.stdin.buffer.peek():
        try:
            function, arguments = pickle.loads(pickle.load(sys.stdin.buffer))
            reply = function(*arguments), None
        except Exception as error:
            error.add_note(traceback.format_exc())
            reply = None, error
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
