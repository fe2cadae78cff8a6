"""A chat's turns and commands."""

import math
import re
import sys
from bisect import bisect_left
from collections.abc import Callable
from functools import cache

from braze.cli.display import escaped, notice
from braze.cli.talk import Answer, Message, Model, print_answer, user_message
from braze.errors import ArgumentError, BrazeError, ContextLengthError

HELP = """\
/system TEXT  Set the system prompt. /system shows it, and /system - removes it.
/clear        Forget the conversation, and keep the system prompt.
/exit         Leave, as Ctrl-D does.
/help         Show this.

Enter sends, and Alt-Enter adds a line. A paste is one message.
Up and Ctrl-R find earlier messages. Ctrl-C clears the line, or stops the answer."""

_MOST_ROOM = 4096  # tokens kept free for an answer that has no limit
# Dropping a turn makes the prefix cache miss, so several go at once: down to this share.
_AFTER_DROPPING = 0.75


class Conversation:
    """A turn that is refused, or stopped before any answer, is forgotten."""

    def __init__(
        self, model: Model, system: str | None, max_tokens: int | None, *, is_interactive: bool
    ) -> None:
        self._model, self._system, self._max_tokens = model, system, max_tokens
        self._is_interactive = is_interactive
        self._history: list[Message] = []  # a question and its answer for each turn

    def hold(self, read: Callable[[], str | None]) -> None:
        """Until `read` gives None. At a terminal, no error loses the conversation."""
        survived = BrazeError if self._is_interactive else ArgumentError
        while True:
            entry = None
            try:
                if (entry := read()) is None or not self._take(entry):
                    return
            except KeyboardInterrupt:
                if entry is None and not self._is_interactive:
                    raise
                print(flush=True)
            except survived as error:
                print(f"braze: error: {escaped(str(error))}", file=sys.stderr)

    def _take(self, entry: str) -> bool:
        """False means leave."""
        match entry.strip().split(maxsplit=1):
            case ["/exit" | "/quit" | "/bye"]:
                return False
            case ["/help" | "/?"]:
                print(HELP, file=sys.stderr)
            case ["/clear"]:
                self._history = []
                self._confirm("The conversation is forgotten.")
            case ["/system"]:
                notice(self._system or "There is no system prompt.")
            case ["/system", text]:
                self._system = None if text == "-" else text
                self._confirm(f"The system prompt is {'set' if self._system else 'removed'}.")
            case [other] if self._is_interactive and re.fullmatch("/[a-z]+", other):
                notice(f"There is no command {other}; /help lists them.")
            case _:
                self._ask(user_message(entry))
        return True

    def _confirm(self, text: str) -> None:
        if self._is_interactive:
            notice(text)

    def _ask(self, question: Message) -> None:
        dropped, max_tokens = self._fit(question)
        if dropped:
            turns = "turn is" if dropped == 1 else f"{dropped} turns are"
            notice(f"The context is full, so the oldest {turns} forgotten.")
        answer = Answer()
        pieces = self._model.stream(self._messages(dropped, question), max_tokens, answer)
        escapes = self._is_interactive or sys.stdout.isatty()
        try:
            print_answer(pieces, answer, self._max_tokens, escapes=escapes)
        except KeyboardInterrupt:
            if answer.text:
                self._keep(dropped, question, answer)
            raise
        except BrazeError:
            if answer.pieces:
                print(flush=True)
            raise
        self._keep(dropped, question, answer)

    def _keep(self, dropped: int, question: Message, answer: Answer) -> None:
        reply = {"role": "assistant", "content": answer.text}
        self._history = [*self._history[2 * dropped :], question, reply]

    def _messages(self, dropped: int, question: Message) -> list[Message]:
        system = [{"role": "system", "content": self._system}] if self._system else []
        return [*system, *self._history[2 * dropped :], question]

    def _fit(self, question: Message) -> tuple[int, int | None]:
        """How many of the oldest turns must go, and the most tokens that the answer may have."""
        context, most, turns = self._model.context, self._max_tokens, len(self._history) // 2
        if context is None:
            return 0, most

        @cache
        def tokens(dropped: int) -> float:
            try:
                return self._model.count(self._messages(dropped, question))
            except ContextLengthError:
                return math.inf

        def fewest_to_drop(limit: float) -> int:
            return bisect_left(range(turns), True, key=lambda dropped: tokens(dropped) <= limit)

        room = min(most, context // 2) if most else min(_MOST_ROOM, context // 4)
        dropped = 0
        if tokens(0) > context - room:
            ample = min(fewest_to_drop((context - room) * _AFTER_DROPPING), turns - 1)
            dropped = max(fewest_to_drop(context - room), ample)  # The last turn stays if it can.
        if tokens(dropped) >= context:
            what = "the message, with the system prompt," if self._system else "the message"
            raise ContextLengthError(f"{what} is too long: the context holds {context} tokens")
        return dropped, most and min(most, context - int(tokens(dropped)))
