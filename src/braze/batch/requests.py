"""The input file: a request on each line. It is read twice, so that no body is kept."""

import hashlib
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from io import TextIOWrapper
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

from pydantic_core import from_json

from braze.errors import ArgumentError
from braze.server import limits
from braze.server.encoding import Json
from braze.server.protocols.routes import PROTOCOLS, QUERIES

CustomId = str | int
_URLS = [each.path for each in PROTOCOLS] + [each.path for each in QUERIES]


class Problem(NamedTuple):
    code: str
    message: str


class Line(NamedTuple):
    number: int
    # What it asks for, however it is spaced and wherever it stands. No two lines share one.
    digest: str
    custom_id: CustomId | None  # No two lines share one.
    url: str
    body: Json
    problem: Problem | None  # why it is no request


@contextmanager
def open_requests(path: Path) -> Iterator[TextIO]:
    """A pipe, or stdin for `-`, is copied to a temporary file."""
    with ExitStack() as stack:
        try:
            is_stdin = str(path) == "-"
            opened = nullcontext(sys.stdin.buffer) if is_stdin else path.open("rb")
            file: BinaryIO = stack.enter_context(opened)
            if is_stdin or not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
        except OSError as error:
            raise ArgumentError(f"{path} cannot be read: {error.strerror}") from None
        yield stack.enter_context(TextIOWrapper(file, "utf-8", errors="surrogateescape"))


def read_lines(file: TextIO) -> Iterator[Line]:
    """Each line that is not blank, from the start of the file."""
    file.seek(0)
    first_lines: dict[CustomId, int] = {}
    for number, text in enumerate(_texts(file), 1):
        if text is not None and not text.strip():
            continue
        fields = _parse(text)
        if isinstance(fields, Problem):
            yield _bad(number, fields)
        elif (first := first_lines.setdefault(fields["custom_id"], number)) != number:
            message = f"line {first} already has the custom_id {fields['custom_id']!r:.80}"
            yield _bad(number, Problem("duplicate_custom_id", message))
        elif problem := _check(fields):
            yield _bad(number, problem, fields["custom_id"])
        else:
            request = fields["custom_id"], fields["url"], fields["body"]
            yield Line(number, _digest(request), *request, None)


def _texts(file: TextIO) -> Iterator[str | None]:
    """None for a line that is too long. Files that were joined have a BOM each."""
    most = limits.MAX_BODY_BYTES
    while text := file.readline(most):
        is_long = False
        while len(text) == most and not text.endswith("\n"):
            is_long, text = True, file.readline(most)
        yield None if is_long else text.removeprefix("\ufeff")


def _parse(text: str | None) -> Json | Problem:
    if text is None:
        return Problem("line_too_long", f"it has {limits.MAX_BODY_BYTES:,} characters or more")
    try:
        fields = from_json(text.strip().encode(), allow_inf_nan=False)
    except UnicodeEncodeError:
        return Problem("invalid_encoding", "it is not UTF-8")
    except ValueError as error:
        reason = str(error).replace("at line 1 column", "at column")
        return Problem("invalid_json_line", f"it is not valid JSON: {reason}")
    if not isinstance(fields, dict):
        return Problem("invalid_json_line", "it is not a JSON object")
    if type(fields.get("custom_id")) not in (str, int):
        return Problem("missing_custom_id", "it needs a custom_id, which is a string or an integer")
    return fields


def _check(fields: Json) -> Problem | None:
    if str(fields.get("method", "POST")).upper() != "POST":
        return Problem("invalid_method", f"method must be POST, not {fields['method']!r:.80}")
    if (url := fields.get("url")) not in _URLS:
        return Problem("invalid_url", f"url is {url!r:.80}, and not one of {', '.join(_URLS)}")
    if not isinstance(fields.get("body"), dict):
        return Problem("invalid_body", "it needs a body, which is a JSON object")
    return None


def _bad(number: int, problem: Problem, custom_id: CustomId | None = None) -> Line:
    """Its entry gives its number, so that entry is out of date once the line has moved."""
    return Line(number, _digest((number, custom_id, problem)), custom_id, "", {}, problem)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
