"""What a declaration says, and how declared settings are read from the environment."""

import difflib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import ByteSize, ValidationError, ValidationInfo, field_validator
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from braze.errors import SettingError, warn_once

PREFIX = "BRAZE_"


@dataclass(frozen=True, eq=False)
class About:
    """The part of a declaration that its type and default do not give."""

    help: str
    # Other projects' variables, strongest first, each with its own words for our values.
    aliases: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # A static setting is fixed at its first use.
    static: bool = False
    # Words for a default that depends on the machine, and for what a free-form setting allows.
    default: str | None = None
    allowed: str | None = None


class Given(NamedTuple):
    """An environment variable that gives a setting its value."""

    variable: str
    text: str


def variable_of(name: str) -> str:
    """Return a setting's own environment variable."""
    return PREFIX + name.upper()


class Schema(BaseSettings):
    """Settings whose fields each carry an `About`. A bad value is a `SettingError`."""

    model_config = SettingsConfigDict(frozen=True)

    def __init__(self, **values: Any) -> None:
        for name in values.keys() - type(self).model_fields.keys():
            nearest = _nearest(name, list(type(self).model_fields))
            raise SettingError(f"There is no setting {name!r}; the nearest is {nearest!r}.")
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise SettingError(self._explain(str(error.errors()[0]["loc"][0]), values)) from None

    @classmethod
    def about(cls, name: str) -> About:
        """Return a setting's declaration."""
        return next(item for item in cls.model_fields[name].metadata if isinstance(item, About))

    @classmethod
    def allowed(cls, name: str) -> str:
        """Say in words which values a setting takes."""
        info = cls.model_fields[name]
        if words := cls.about(name).allowed:
            return words
        if get_origin(info.annotation) is Literal:
            return ", ".join(get_args(info.annotation))
        for constraint in info.metadata:
            if hasattr(constraint, "ge"):
                return f"an integer, at least {constraint.ge}"
        return _KINDS[info.annotation]

    @classmethod
    def given(cls, name: str) -> Given | None:
        """Return the strongest variable that is set for a setting. Empty means unset."""
        for variable in (variable_of(name), *cls.about(name).aliases):
            if text := os.environ.get(variable, "").strip():
                return Given(variable, text)
        return None

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        *_stock: PydanticBaseSettingsSource,
        **_stock_by_name: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Replace the stock environment source, which cannot translate an alias's values."""
        cls._warn_of_unknown_variables()
        return init_settings, InitSettingsSource(settings_cls, dict(cls._from_environment()))

    @classmethod
    def _from_environment(cls) -> Iterator[tuple[str, str]]:
        for name in cls.model_fields:
            if given := cls.given(name):
                words = cls.about(name).aliases.get(given.variable, {})
                yield name, words.get(given.text.lower(), given.text)

    @classmethod
    def _warn_of_unknown_variables(cls) -> None:
        # The server's keys are no setting, or `braze info` would print them.
        known = [*map(variable_of, cls.model_fields), "BRAZE_API_KEY"]
        for variable, text in os.environ.copy().items():
            if variable.startswith(PREFIX) and variable not in known and text.strip():
                nearest = _nearest(variable, known)
                warn_once(f"{variable} is not a setting and is ignored; the nearest is {nearest}.")

    @classmethod
    def _explain(cls, name: str, values: Mapping[str, object]) -> str:
        allowed, given = cls.allowed(name), cls.given(name)
        if name in values or given is None:
            culprit = f"{name}={values.get(name)!r} ({variable_of(name)})"
        else:
            culprit = f"{given.variable}={given.text!r}"
            allowed = ", ".join([allowed, *cls.about(name).aliases.get(given.variable, {})])
        return f"{culprit} is not valid. Allowed: {allowed}."

    @field_validator("*", mode="before")
    @classmethod
    def _tidy(cls, value: object, info: ValidationInfo) -> object:
        annotation = cls.model_fields[str(info.field_name)].annotation
        kinds = (annotation, *get_args(annotation))
        if Path in kinds and isinstance(value, str | Path):
            return Path(os.path.expanduser(value))  # noqa: PTH111 - Path's raises with no home.
        if isinstance(value, bool) and bool not in kinds:
            raise ValueError("a boolean is not a number")
        return value.strip().lower() if isinstance(value, str) else value


_KINDS: dict[object, str] = {
    bool: "1/0, true/false, t/f, yes/no, on/off",
    ByteSize: "a size, such as 64MiB",
    Path: "a path",
}


def _nearest(name: str, known: list[str]) -> str:
    return difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
