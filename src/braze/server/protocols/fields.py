"""The objects in a request's body. No field that could change an answer is ever ignored."""

from collections.abc import Mapping
from itertools import islice
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from braze.server.errors import ApiError

# More than are known, so one of these is refused. Pydantic would list them all, however many.
_MOST_FIELDS = 64

Idle = Mapping[str, tuple[object, ...]]


class Fields(BaseModel):
    """A field that is null counts as left out, and one that is unknown is refused by name."""

    model_config = ConfigDict(strict=True, extra="forbid")

    # These concern accounts, logs or a vendor's cache, and never the answer.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # These cannot be honoured, so they pass only with a value that asks for nothing.
    idle: ClassVar[Idle] = {}

    @classmethod
    def parse(cls, fields: object) -> Self:
        """Raises an `ApiError` that names the field."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            errors = error.errors(include_input=False)
            # What is there says more than what is missing, and what is unknown says most.
            order = {"extra_forbidden": 0, "missing": 2}
            first = min(errors, key=lambda each: (order.get(each["type"], 1), len(each["loc"])))
            name = ".".join(map(str, first["loc"]))[:80]
            if first["type"] == "extra_forbidden":
                raise unsupported(name) from None
            reason = first["msg"].removeprefix("Value error, ")[:400]
            raise ApiError(400, f"{name}: {reason}" if name else reason, param=name) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        asking = (item for item in fields.items() if not cls._asks_for_nothing(*item))
        return dict(islice(asking, _MOST_FIELDS))

    @classmethod
    def _asks_for_nothing(cls, name: str, value: object) -> bool:
        if value is None or name in cls.ignored:
            return True
        # In Python, True equals 1.
        return any(type(value) is type(each) and value == each for each in cls.idle.get(name, ()))


def unsupported(name: str, advice: str = "") -> ApiError:
    message = f"`{name}` is not supported{advice and ': '}{advice}"
    return ApiError(400, message, code="unsupported_parameter", param=name)
