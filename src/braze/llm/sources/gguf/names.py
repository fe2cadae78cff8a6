"""What the names of GGUF files say: which are models, of which type, and in how many parts."""

import re
from collections.abc import Iterable

DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # As in llama.cpp.

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$", re.ASCII)
# Files that go with a model: image encoders, draft heads and the quantiser's statistics.
_COMPANION = re.compile(r"mmproj|imatrix|(mtp|dflash|eagle3|dspark)-")
_TAG = re.compile(r"(?<![^-._/])((?:UD-)?(?:[IT]?Q\d|B?FP?\d\d|MXFP4|NVFP4)\w*)", re.IGNORECASE)


def split_parts(name: str) -> list[str]:
    """The names of all the parts, given one. Empty if `name` is no part's."""
    if not (found := _PART.search(name)):
        return []
    stem, count = name[: found.start()], found[1]
    return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)]


def model_files(names: Iterable[str]) -> list[str]:
    """The GGUF models among the paths of a repository, each by its first part, in order."""
    return sorted(
        name
        for name in names
        if name.endswith(".gguf")
        and not _COMPANION.search(name.rpartition("/")[2])
        and split_parts(name)[:1] in ([], [name])
    )


def with_tag(models: list[str], tag: str | None) -> list[str]:
    """Those that have `tag` as a word of their name, or as all of it. With no tag, the default."""
    if tag is None:
        return next(filter(None, (with_tag(models, each) for each in DEFAULT_TAGS)), models)
    word = re.compile(rf"(^|[-._/]){re.escape(tag)}([-.]|$)", re.IGNORECASE)
    return [tag] if tag in models else [name for name in models if word.search(name)]


def tag_of(name: str) -> str:
    """What to put after the colon to get this file."""
    tags: list[str] = _TAG.findall(name)
    return tags[-1] if tags else name
