"""The chat's line editor, in which a paste of many lines is one entry."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.enums import DEFAULT_BUFFER
from prompt_toolkit.filters import has_focus
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output

from braze.cli.display import notice
from braze.cli.history import PrivateHistory

_WHITESPACE = Keys.Enter, Keys.ControlJ, Keys.Tab

_bindings = KeyBindings()


@_bindings.add("enter", filter=has_focus(DEFAULT_BUFFER), eager=True)
def _send_unless_pasted(event: KeyPressEvent) -> None:
    # Some terminals do not mark a paste, and none does while an answer is being printed.
    # Then it shows by the text that is already waiting behind this key.
    event.key_processor.feed_multiple(event.app.input.read_keys())
    waiting = (press.key for press in event.key_processor.input_queue)
    if any(key in _WHITESPACE or not isinstance(key, Keys) for key in waiting):
        _add_line(event)
    else:
        event.current_buffer.validate_and_handle()


@_bindings.add("escape", "enter")
def _add_line(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\n")


@_bindings.add("tab")
def _add_tab(event: KeyPressEvent) -> None:
    event.current_buffer.insert_text("\t")


@_bindings.add("c-c", filter=has_focus(DEFAULT_BUFFER))
def _clear_line(event: KeyPressEvent) -> None:
    if event.current_buffer.text:
        event.current_buffer.reset()
    else:
        event.app.exit(exception=KeyboardInterrupt)


@contextmanager
def line_editor(*, keeps_history: bool) -> Iterator[Callable[[], str | None]]:
    """Yields what reads an entry that is not blank, with its indentation, or None at Ctrl-D."""
    output = create_output(always_prefer_tty=True)  # stderr, if the answers are redirected
    if isinstance(output, Vt100_Output):
        output.enable_cpr = False  # Where nothing reports the cursor, each turn would wait 1 s.

    def read() -> str | None:
        while True:
            try:
                if entry := session.prompt().rstrip().lstrip("\n"):
                    return entry
            except KeyboardInterrupt:
                notice("Ctrl-D or /exit leaves.")
            except EOFError:
                return None

    with create_app_session(output=output):
        history = PrivateHistory() if keeps_history else None
        session = PromptSession[str]("> ", key_bindings=_bindings, history=history)
        yield read
