"""Finding a checkpoint's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from braze.errors import MissingFileError, ModelError


def find_file(model: str, name: str) -> Path:
    """The file `name` of the folder `model`, or else the cached copy of it from the hub."""
    from huggingface_hub import hf_hub_download

    folder = Path(model).expanduser()
    if folder.exists():
        if not (folder / name).is_file():
            raise MissingFileError(f"{folder} is not a folder with {name} in it")
        return folder / name
    try:
        return Path(hf_hub_download(model, name))
    except Exception as error:  # The client's errors and its HTTP library's share no base.
        raise MissingFileError(
            f"there is no folder {model}, and its {name} cannot be had from the hub: {error}"
        ) from None


def read_config(model: str, name: str) -> Any:
    path = find_file(model, name)
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read: {error}") from None
