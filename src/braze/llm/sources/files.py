"""The small text files of a model folder."""

import json
from pathlib import Path
from typing import Any

from braze.errors import MissingFileError, ModelError


def read_text(path: Path) -> str:
    """The file's text, in whichever Unicode encoding an editor saved it."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except FileNotFoundError:
        raise MissingFileError(f"{path} is missing") from None
    except (OSError, UnicodeDecodeError) as error:
        raise ModelError(f"{path} cannot be read: {error}") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The file's JSON object; an empty one if the file is `optional` and absent."""
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value
