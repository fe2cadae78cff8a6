"""Every error that a user can cause: a `BrazeError`, and also the fitting built-in."""

import warnings
from collections.abc import Sequence


class BrazeError(Exception):
    """The base of all errors that Braze raises on purpose."""


class ArgumentError(BrazeError, ValueError):
    """An argument has the wrong shape, dtype, layout or value."""


class ContextLengthError(ArgumentError):
    """A prompt, or a prompt with its answer, is longer than the model's context."""


class ArgumentTypeError(BrazeError, TypeError):
    """An argument is the wrong kind of object."""


class SettingError(BrazeError, ValueError):
    """A setting has a value that it does not allow, or changed after it was fixed."""


class DeviceError(BrazeError, RuntimeError):
    """A device or backend is absent, or cannot do what was asked."""


class ModelError(BrazeError, ValueError):
    """A checkpoint is damaged, or describes a model that Braze does not run."""


class MissingFileError(BrazeError, FileNotFoundError):
    """A model, or one of its files, cannot be found."""


class OutOfMemoryError(BrazeError, MemoryError):
    """Something needs more memory than is free."""


class BusyError(OutOfMemoryError):
    """Other requests hold the memory that this one needs. It may fit once they have ended."""


class CompletionError(BrazeError):
    """One completion failed.

    `results` holds what the call would have returned, so its other prompts' answers are not lost.
    """

    def __init__(self, message: str, results: Sequence[object] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


class NumericalError(CompletionError, FloatingPointError):
    """A model's numbers stopped being finite, so the request has no right answer."""


class GrammarError(CompletionError, ArgumentError):
    """A grammar cannot be enforced, or a request's constraints leave no token to draw."""


class StepMemoryError(CompletionError, OutOfMemoryError):
    """The device ran out of memory in a step. This completion ended, so that the others go on."""


class StateError(BrazeError, RuntimeError):
    """An object was used when it could not be: after closing, or after an abort."""


class RankError(BrazeError, RuntimeError):
    """Another rank has died, gone silent or fallen out of step."""


class BrazeWarning(UserWarning):
    """Braze went on, but more slowly or otherwise than was asked."""


_warned: set[str] = set()


def warn_once(message: str) -> None:
    """Issue a `BrazeWarning`, unless this process has issued the same one before."""
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, BrazeWarning, stacklevel=2)
