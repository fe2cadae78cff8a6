"""Which values hold here and now: the environment, under any overrides or pinned snapshot."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import ByteSize

from braze.errors import SettingError
from braze.settings.debug_log import print_debug_records
from braze.settings.declarations import Settings
from braze.settings.environment import EnvironmentSnapshot
from braze.settings.schema import Given, variable_of


class _Fixed(NamedTuple):
    """A static setting at its first use."""

    value: object
    source: str
    given: Given | None


# Replaced, never mutated, so that its identity tells a scope whether it is out of date.
_fixed: Mapping[str, _Fixed] = {}


class _Scope:
    """Overrides on top of the environment, parsed again only when that changes."""

    def __init__(self, values: Mapping[str, object]) -> None:
        self.values = values
        # One tuple, so that another thread never sees half an update.
        self._memo: tuple[object, EnvironmentSnapshot, Settings] | None = None

    def settings(self) -> Settings:
        memo = self._memo
        if memo is None or memo[0] is not _fixed or not memo[1].is_current():
            memo = self._memo = (_fixed, EnvironmentSnapshot(), _resolve(self.values))
        return memo[2]


class pinned:  # noqa: N801 - used like a function; a class enters faster than a generator.
    """Make `current()` return a snapshot taken earlier, whatever has changed since.

    Write `with pinned(snapshot):` each time; one object serves one block.
    """

    def __init__(self, snapshot: Settings) -> None:
        self._snapshot = snapshot

    @property
    def values(self) -> Mapping[str, object]:
        """The snapshot as overrides, for an `override` inside this block to build on."""
        return {name: value for name, value in self._snapshot if name not in _fixed}

    def settings(self) -> Settings:
        """Return the snapshot."""
        return self._snapshot

    def __enter__(self) -> Settings:
        self._token = _scope.set(self)
        return self._snapshot

    def __exit__(self, *_: object) -> None:
        _scope.reset(self._token)


_ENVIRONMENT = _Scope({})
_scope: ContextVar[_Scope | pinned] = ContextVar("braze.settings", default=_ENVIRONMENT)


def current() -> Settings:
    """Return the settings in force. Cheap enough to call for every operator."""
    return _scope.get().settings()


@contextmanager
def override(**values: object) -> Iterator[Settings]:
    """Change settings within a block, for this thread or task only. Blocks nest."""
    scope = _Scope({**_scope.get().values, **values})
    settings = scope.settings()
    token = _scope.set(scope)
    try:
        yield settings
    finally:
        _scope.reset(token)


def fix(*names: str) -> Settings:
    """Put static settings to use: from now on, a change to them is an error."""
    global _fixed  # noqa: PLW0603
    settings = current()
    first_uses = {
        name: _Fixed(getattr(settings, name), _source(name), Settings.given(name))
        for name in names
        if name not in _fixed
    }
    if first_uses:
        _fixed = {**first_uses, **_fixed}
    return settings


def _resolve(values: Mapping[str, object]) -> Settings:
    settings = Settings(**values)  # type: ignore[arg-type]
    for name, fixed in _fixed.items():
        value = getattr(settings, name)
        # Leaving the override in which a setting was fixed is not a request to change it.
        requested = name in values or Settings.given(name) != fixed.given
        if requested and value != fixed.value:
            raise SettingError(
                f"{variable_of(name)} was fixed at {_worded(name, fixed.value)} when first used, "
                f"and cannot change to {_worded(name, value)}. Set it before running anything."
            )
    if settings.debug:
        print_debug_records(_debugging)
    return settings.model_copy(update={name: fixed.value for name, fixed in _fixed.items()})


def _debugging() -> bool:
    return current().debug


@dataclass(frozen=True)
class Description:
    """One setting as it stands, in words."""

    name: str
    variable: str
    value: str
    source: str  # "default", "override", or the environment variable that set it.
    help: str


def describe() -> list[Description]:
    """List every setting with its value and where that came from."""
    return [
        Description(
            name=name,
            variable=variable_of(name),
            value=_worded(name, value),
            source=_source(name),
            help=Settings.about(name).help,
        )
        for name, value in current()
    ]


def show(value: object) -> str:
    """Write a value as a user would set it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, ByteSize):
        return value.human_readable().replace(".0", "")
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value)


def _worded(name: str, value: object) -> str:
    return show(Settings.about(name).default if value is None else value)


def _source(name: str) -> str:
    if name in _fixed:
        return _fixed[name].source
    if name in _scope.get().values:
        return "override"
    given = Settings.given(name)
    return given.variable if given else "default"
