"""The small text files of a model folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from braze.errors import MissingFileError, ModelError


def read_text(path: Path) -> str:
    with _naming(path, "UTF-8 text"):
        return path.read_text(encoding="utf-8-sig")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The file's JSON object; an empty one if the file is `optional` and absent."""
    if optional and not path.exists():
        return {}
    with _naming(path, "valid JSON"):
        value = json.loads(path.read_bytes())
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value


@contextmanager
def _naming(path: Path, expected: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise MissingFileError(f"{path} is missing") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not {expected}: {error}") from None
