"""TRELLIS.2's switches. Its backends' names are checked and remembered, and change no result."""

from braze import settings
from braze.sparse import switches

_CONVOLUTIONS = ("flex_gemm", "spconv", "torchsparse", "none")
_ATTENTIONS = ("flash_attn", "flash_attn_3", "xformers")

CONV = switches.one_of(
    "SPARSE_CONV_BACKEND", switches.variable("SPARSE_CONV_BACKEND") or "flex_gemm", _CONVOLUTIONS
)
ATTN = switches.attention_variable(_ATTENTIONS)
DEBUG = settings.current().debug


def set_conv_backend(backend: str) -> None:
    """Set `CONV`. Braze's convolution runs either way, with FlexGEMM's keys."""
    globals()["CONV"] = switches.one_of("backend", backend, _CONVOLUTIONS)


def set_attn_backend(backend: str) -> None:
    """Set `ATTN`. Braze's attention runs either way."""
    globals()["ATTN"] = switches.one_of("backend", backend, _ATTENTIONS)


def set_debug(debug: bool) -> None:
    """Set `DEBUG`, and switch Braze's debug log."""
    switches.set_debug(debug)
    globals()["DEBUG"] = debug
