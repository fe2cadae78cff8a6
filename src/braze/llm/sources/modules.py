"""modules.json, in which sentence-transformers lists the parts of a model."""

from pathlib import Path, PurePosixPath

import msgspec

from braze.errors import ModelError
from braze.llm.sources.files import read_text

MODULES_FILE = "modules.json"
TRANSFORMER_FILES = [
    f"sentence_{family}_config.json" for family in ("bert", "roberta", "camembert", "xlm-roberta")
]


class ListedModule(msgspec.Struct):
    type: str
    path: str  # of its folder, within the model's


def listed_modules(folder: Path) -> list[ListedModule]:
    path = folder / MODULES_FILE
    try:
        modules = msgspec.json.decode(read_text(path), type=list[ListedModule])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ModelError(f"{path} is not a list of modules: {error}") from None
    for module in modules:
        inner = PurePosixPath(module.path.replace("\\", "/"))
        if inner.is_absolute() or ".." in inner.parts:
            raise ModelError(f"{path} names {module.path!r}, which is outside the model's folder")
        module.path = "/".join(inner.parts)
    return modules


def module_files(folder: Path) -> list[str]:
    """The files that may belong with the folder's modules.json. None is a pickle or code."""
    if not (folder / MODULES_FILE).exists():
        return []
    files = ["config_sentence_transformers.json", *TRANSFORMER_FILES]
    for module in listed_modules(folder):
        if module.path:
            files += [f"{module.path}/config.json", f"{module.path}/model.safetensors"]
    return files
