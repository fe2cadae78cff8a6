"""What was entered in earlier chats, in a file that only its owner can read."""

from collections.abc import Iterable
from pathlib import Path

from platformdirs import user_data_path
from prompt_toolkit.history import FileHistory

from braze.errors import warn_once


class PrivateHistory(FileHistory):
    """If the file cannot be used, it says so once, and remembers only this chat."""

    def __init__(self) -> None:
        self._path: Path = user_data_path("braze", appauthor=False) / "chat_history"
        super().__init__(str(self._path))

    def load_history_strings(self) -> Iterable[str]:
        try:
            return super().load_history_strings()
        except OSError:  # Storing will say why.
            return ()

    def store_string(self, string: str) -> None:
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._path.touch(0o600)
            self._path.chmod(0o600)
            super().store_string(string)
        except (OSError, UnicodeEncodeError) as error:
            warn_once(f"the chat's history cannot be stored in {self._path}: {error}")
