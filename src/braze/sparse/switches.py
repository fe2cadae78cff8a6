"""TRELLIS's switches. Its backends' names are checked and remembered, and change no result."""

import os
from collections.abc import Callable, Sequence

from braze import settings
from braze.errors import SettingError

_BACKENDS = ("spconv", "torchsparse")
_ATTENTIONS = ("flash_attn", "xformers", "sdpa", "naive")
_ALGORITHMS = ("auto", "implicit_gemm", "native")

_chosen: dict[str, str] = {}


def set_backend(backend: str) -> None:
    """Set `BACKEND` to "spconv" or "torchsparse". Braze's convolution runs either way."""
    _chosen["BACKEND"] = one_of("backend", backend, _BACKENDS)


def set_attn(attn: str) -> None:
    """Set `ATTN` to a name that TRELLIS knows. Braze's attention runs either way."""
    _chosen["ATTN"] = one_of("attn", attn, _ATTENTIONS)


def set_debug(debug: bool) -> None:
    """Switch Braze's debug log, by way of `SPARSE_DEBUG`. Coordinates are always checked."""
    if debug not in (True, False):
        raise SettingError(f"debug={debug!r} is not valid. Allowed: True, False.")
    os.environ["SPARSE_DEBUG"] = str(int(debug))


def check_variables() -> None:
    """Raise if one of TRELLIS's variables has a value that means nothing."""
    settings.current()
    one_of("SPCONV_ALGO", variable("SPCONV_ALGO") or "auto", _ALGORITHMS)


def one_of(name: str, value: str, allowed: Sequence[str]) -> str:
    """`value`, which must be allowed."""
    if value not in allowed:
        raise SettingError(f"{name}={value!r} is not valid. Allowed: {', '.join(allowed)}.")
    return value


def variable(name: str) -> str:
    """An environment variable, trimmed and in lower case."""
    return os.environ.get(name, "").strip().lower()


def _backend() -> str:
    given = variable("SPARSE_BACKEND")
    return _chosen.get("BACKEND", given if given in _BACKENDS else "spconv")


def attention_variable(names: Sequence[str]) -> str:
    """Which of these sparse backends the variables ask for. Others are for the dense layers."""
    given = variable("SPARSE_ATTN_BACKEND") or variable("ATTN_BACKEND")
    return given if given in names else "flash_attn"


def _attention() -> str:
    return _chosen.get("ATTN", attention_variable(("xformers",)))


READERS: dict[str, Callable[[], object]] = {
    "BACKEND": _backend,
    "ATTN": _attention,
    "DEBUG": lambda: settings.current().debug,
}
