"""The metadata and the list of tensors at the start of a GGUF file. No number in it is trusted."""

import math
import mmap
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from braze.errors import MissingFileError, ModelError
from braze.llm.sources.checkpoint import Stamp, stamp
from braze.llm.sources.gguf.names import split_parts
from braze.llm.sources.gguf.types import TENSOR_TYPES, TensorType, type_name

# A vocabulary of 260,000 tokens with its merges takes 16 MB and 780,000 strings.
MAX_HEADER_BYTES = 1 << 26
MAX_STRINGS = 1 << 21
MAX_ENTRIES = 1 << 16  # of keys, and of tensors

_MAGIC = b"GGUF"
_STRING, _ARRAY = 8, 9
# By the number of a value's type. `struct` and NumPy read these alike.
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_KINDS = {int: "an integer", float: "a number", str: "a string", bool: "true or false"}
_REQUIRED: Any = object()

Value = TypeVar("Value", int, float, str, bool)


class StoredTensor(NamedTuple):
    path: Path
    offset: int
    shape: tuple[int, ...]  # In PyTorch's order; the file has the reverse.
    type: TensorType

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(math.prod(self.shape))


@dataclass(frozen=True)
class Header:
    """Every tensor is whole blocks, lies inside its file, and overlaps no other."""

    path: Path
    metadata: dict[str, Any]  # An array is a list of strings, or NumPy's.
    tensors: dict[str, StoredTensor]
    stamps: dict[Path, Stamp | None]  # Of each part, from before it was opened.

    def error(self, reason: str) -> ModelError:
        return ModelError(f"{self.path}: {reason}")

    def get(self, key: str, kind: type[Value], default: Value = _REQUIRED) -> Value:
        """An array whose items are all alike, as one with an item a layer may be, is that item."""
        value = self.metadata.get(key, default)
        if value is _REQUIRED:
            raise self.error(f"{key} is missing")
        if isinstance(value, np.ndarray) and len(value) and (value == value[0]).all():
            value = value[0].item()
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise self.error(f"{key} must be {_KINDS[kind]}, not {describe(value)}")
        return kind(value)

    def strings(self, key: str) -> list[str]:
        if not isinstance(value := self.metadata.get(key), list):
            raise self.error(f"{key} must be an array of strings, not {describe(value)}")
        return value

    def numbers(self, key: str, count: int) -> list[Any] | None:
        """None if the key is absent."""
        if (value := self.metadata.get(key)) is None:
            return None
        if not isinstance(value, np.ndarray) or len(value) != count:
            raise self.error(f"{key} must be an array of {count} numbers, not {describe(value)}")
        items: list[Any] = value.tolist()
        return items


def describe(value: object) -> str:
    if isinstance(value, list | np.ndarray):
        return f"an array of {len(value)}, starting {np.asarray(value[:4]).tolist()!r:.60}"
    return "missing" if value is None else f"{value!r:.80}"


def read_header(path: Path) -> Header:
    """Of a whole model, given any of its parts: the first one's metadata, and all their tensors."""
    given = _read_part(path)
    count = given.get("split.count", int, 1)
    if count <= 1:
        return given
    # The path may be a link to a part, or a part that is a link, as in the hub's cache.
    named = next((each for each in (path, path.resolve()) if split_parts(each.name)), path)
    names = split_parts(named.name)
    if len(names) != count:
        raise given.error(
            f"this is one of {count} parts, so its name must end like -00001-of-{count:05}.gguf"
        )
    first, tensors, stamps = given, dict[str, StoredTensor](), dict[Path, Stamp | None]()
    for number, name in enumerate(names):
        part = given if name == named.name else _read_part(named.with_name(name))
        if (part.get("split.no", int), part.get("split.count", int)) != (number, count):
            raise part.error(f"its header does not say that it is part {number + 1} of {count}")
        if repeated := tensors.keys() & part.tensors.keys():
            raise part.error(f"{min(repeated)!r:.80} is in an earlier part too")
        first = first if number else part
        tensors |= part.tensors
        stamps |= part.stamps
    if (stated := first.get("split.tensors.count", int, len(tensors))) != len(tensors):
        raise first.error(f"the parts should hold {stated} tensors, but hold {len(tensors)}")
    return Header(first.path, first.metadata, tensors, stamps)


def leading_architecture(start: bytes) -> str | None:
    """From a file's first bytes, if it is among them. Converters make it the first key."""
    key = b"general.architecture"
    entry = struct.pack("<Q", len(key)) + key + struct.pack("<I", _STRING)
    _, _, value = start.partition(entry)
    length = int.from_bytes(value[:8], "little")
    return value[8 : 8 + length].decode(errors="replace") if 0 < length <= len(value) - 8 else None


def _read_part(path: Path) -> Header:
    opened = stamp(path)
    try:
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) == _MAGIC:
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    return _Parser(path, data).header(opened)
    except FileNotFoundError:
        raise MissingFileError(f"{path} is missing") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error}") from None
    raise MissingFileError(
        f"{path} is a file, but not GGUF; give the folder that holds config.json, or a GGUF file"
    )


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._at = path, data, len(_MAGIC)
        self._end = min(len(data), MAX_HEADER_BYTES)
        self._strings_left = MAX_STRINGS

    def header(self, opened: Stamp | None) -> Header:
        version = self._scalar("I")
        if version not in (2, 3):
            kind = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
            raise ModelError(f"{self._path} is {kind}; Braze reads little-endian versions 2 and 3")
        tensor_count, key_count = self._scalar("Q"), self._scalar("Q")
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise self._damaged(
                f"it claims {tensor_count:,} tensors and {key_count:,} keys, and the limit for "
                f"each is {MAX_ENTRIES:,}"
            )
        header = Header(self._path, {}, {}, {self._path: opened})
        for _ in range(key_count):
            key = self._new_name(header.metadata)
            header.metadata[key] = self._value(key)
        for _ in range(tensor_count):
            name = self._new_name(header.tensors)
            header.tensors[name] = self._tensor(name)
        self._place(header.tensors, header.get("general.alignment", int, 32))
        return header

    def _damaged(self, reason: str) -> ModelError:
        return ModelError(f"{self._path} is truncated or damaged: {reason}")

    def _overrun(self) -> ModelError:
        limit = "the file's end" if self._end == len(self._data) else "the limit"
        return self._damaged(f"its header runs past {limit}, at {self._end:,} bytes")

    def _take(self, size: int) -> bytes:
        if size > self._end - self._at:
            raise self._overrun()
        self._at += size
        return self._data[self._at - size : self._at]

    def _scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _strings(self, count: int) -> list[str]:
        self._strings_left -= count
        if self._strings_left < 0:
            raise self._damaged(f"its header claims more than {MAX_STRINGS:,} strings")
        # This loop is most of the time that a header takes.
        data, at, end, strings = self._data, self._at, self._end, []
        length_at = struct.Struct("<Q").unpack_from
        for _ in range(count):
            start = at + 8
            if start > end or (at := start + length_at(data, at)[0]) > end:
                raise self._overrun()
            strings.append(data[start:at].decode("utf-8", "replace"))
        self._at = at
        return strings

    def _new_name(self, known: dict[str, Any]) -> str:
        [name] = self._strings(1)
        if name in known:
            raise self._damaged(f"it has {name!r:.80} twice")
        return name

    def _value(self, key: str) -> Any:
        kind, count = self._scalar("I"), None
        if kind == _ARRAY:
            kind, count = self._scalar("I"), self._scalar("Q")
        if kind == _STRING:
            return self._strings(1)[0] if count is None else self._strings(count)
        if kind not in _SCALARS:
            what = "an array of arrays" if kind == _ARRAY else f"of an unknown type, {kind}"
            raise self._damaged(f"{key!r:.80} is {what}")
        if count is None:
            return self._scalar(_SCALARS[kind])
        dtype = np.dtype(f"<{_SCALARS[kind]}")
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _tensor(self, name: str) -> StoredTensor:
        if not 1 <= (rank := self._scalar("I")) <= 4:
            raise self._damaged(f"{name!r:.80} has {rank} dimensions")
        shape = tuple(self._scalar("Q") for _ in range(rank))[::-1]
        number, offset = self._scalar("I"), self._scalar("Q")
        if (kind := TENSOR_TYPES.get(number)) is None:
            raise ModelError(
                f"{self._path}: {name!r:.80} is stored as {type_name(number)}. Braze reads "
                f"{', '.join(each.name for each in TENSOR_TYPES.values())}"
            )
        if 0 in shape or shape[-1] % kind.block_weights:
            raise self._damaged(
                f"{name!r:.80} has shape {list(shape)}, which is not rows of {kind.name} blocks"
            )
        return StoredTensor(self._path, offset, shape, kind)

    def _place(self, tensors: dict[str, StoredTensor], alignment: int) -> None:
        """Make the offsets count from the start of the file, and check them."""
        if alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"general.alignment is {alignment}, which is no power of two")
        start = self._at + -self._at % alignment
        for name, tensor in tensors.items():
            if tensor.offset % alignment:
                raise self._damaged(f"{name!r:.80} does not start at a multiple of {alignment}")
            if (end := start + tensor.offset + tensor.nbytes) > len(self._data):
                raise self._damaged(
                    f"{name!r:.80} ends at byte {end:,}, but the file has {len(self._data):,}"
                )
            tensors[name] = tensor._replace(offset=start + tensor.offset)
        for one, other in pairwise(sorted(tensors, key=lambda name: tensors[name].offset)):
            if tensors[one].offset + tensors[one].nbytes > tensors[other].offset:
                raise self._damaged(f"{one!r:.80} and {other!r:.80} overlap")
