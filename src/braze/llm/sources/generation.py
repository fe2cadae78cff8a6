"""The sampling settings that a model recommends in generation_config.json."""

from pathlib import Path
from typing import Any

from braze.errors import ArgumentError, ArgumentTypeError, ModelError
from braze.llm.sampling.params import MODEL_DEFAULTED, SamplingParams
from braze.llm.sources.files import read_json


def sampling_defaults(folder: Path) -> dict[str, float | int]:
    """The values that the file sets, checked. As in vLLM, `do_sample` plays no part."""
    path = folder / "generation_config.json"
    fields = read_json(path, optional=True)
    given = {name: fields[name] for name in MODEL_DEFAULTED if fields.get(name) is not None}
    return checked_defaults(given, path)


def checked_defaults(given: dict[str, Any], path: Path) -> dict[str, float | int]:
    if isinstance(top_k := given.get("top_k"), float) and top_k.is_integer():
        given["top_k"] = int(top_k)  # In JSON, 20.0 and 20 are one number.
    try:
        checked = SamplingParams(**given)
    except (ArgumentError, ArgumentTypeError) as error:
        raise ModelError(f"{path}: {error}") from None
    return {name: getattr(checked, name) for name in given}
