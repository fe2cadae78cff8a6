"""vLLM's classes of parameters have fields that ours lack."""

from collections.abc import Iterable
from dataclasses import fields

from braze.errors import ArgumentTypeError


def check_keywords(kind: type, names: Iterable[str]) -> None:
    """Refuse those that the dataclass `kind` does not take."""
    known = {each.name for each in fields(kind) if each.init}
    for name in names:
        if name not in known:
            raise ArgumentTypeError(f"{kind.__name__} does not support {name}")
