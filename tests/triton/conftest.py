"""These tests run on the GPU if there is one, and otherwise in Triton's interpreter."""

import dataclasses

import pytest

from braze import settings
from braze.runtime.devices import resolve_device


@pytest.fixture(scope="module")
def _quick_interpreter():
    """The interpreter patches its whole language anew on each call of a device function.

    That is most of its time, and changes nothing after the first, so here it happens once.
    """
    pytest.importorskip("triton")
    from triton.language import standard
    from triton.runtime import interpreter

    from braze.backends.triton.kernels import common
    from braze.backends.triton.target import INTERPRETED

    # One function sees the language as `tl`, and the other as `tl.core`.
    functions = (common.widen, standard.cdiv) if INTERPRETED else ()
    scopes = [interpreter._patch_lang(function.fn) for function in functions]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang", lambda function: interpreter._LangPatchScope())
        # It also works out overflow checks that only a debug build would read.
        options = dataclasses.replace(
            interpreter.interpreter_builder.options, sanitize_overflow=False
        )
        patch.setattr(interpreter.interpreter_builder, "options", options)
        yield
    for scope in reversed(scopes):
        scope.restore()


@pytest.fixture
def device(_quick_interpreter):
    from braze.backends.triton.target import INTERPRETED

    with settings.override(backend="triton"):
        yield resolve_device("cpu" if INTERPRETED else "auto")


@pytest.fixture
def gpu_tiles(device, monkeypatch):
    """The tiles of a GPU, even in the interpreter."""
    from braze.backends.triton import backend

    original = backend.target_for
    monkeypatch.setattr(
        backend, "target_for", lambda on: dataclasses.replace(original(on), large_tiles=False)
    )


@pytest.fixture
def launches(device, monkeypatch):
    """The name and constants of each kernel launched."""
    from braze.backends.triton.launch import Kernel

    seen, original = [], Kernel.__call__

    def spy(self, grid, *arguments, **constants):
        seen.append({"name": self.name, "grid": grid, **constants})
        original(self, grid, *arguments, **constants)

    monkeypatch.setattr(Kernel, "__call__", spy)
    return seen
