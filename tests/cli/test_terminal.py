"""`braze chat URL` at a real pseudo-terminal, in a process that cannot import PyTorch."""

import os
import pty
import select
import stat
import subprocess
import sys
import termios
import tty
from contextlib import contextmanager

import pytest

from tests.server.serving import wait_for

# It takes the terminal as its own, as a shell's command does, so that Ctrl-C is a signal.
BRAZE = """
import fcntl, runpy, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
sys.modules["torch"] = None
runpy.run_module("braze")
"""
CODE = "  def f():\n\treturn 1\n\n  f()"
UP, CTRL_C, CTRL_D = "\x1b[A", "\x03", "\x04"


def typed(text):
    return text.replace("\n", "\r")


class Terminal:
    def __init__(self, keyboard, process, script):
        self.keyboard, self.process, self.script, self.screen = keyboard, process, script, b""

    def press(self, keys):
        os.write(self.keyboard, keys.encode())

    def until(self, condition):
        def has_come():
            while select.select([self.keyboard], [], [], 0)[0] and not condition():
                self.screen += os.read(self.keyboard, 1 << 16)
            return condition()

        wait_for(has_come)

    def see(self, text):
        """What has been shown up to `text`, since the last call."""
        self.until(lambda: text.encode() in self.screen)
        seen, _, self.screen = self.screen.partition(text.encode())
        return seen.decode()

    def edit(self, keys):
        """A terminal keeps Ctrl-C and Ctrl-D to itself until the editor has taken it over."""
        self.until(lambda: not termios.tcgetattr(self.keyboard)[tty.LFLAG] & termios.ICANON)
        self.press(keys)

    def ask(self, keys, reply="Yes"):
        """The prompt that the model got."""
        self.script.say(reply)
        self.press(keys)
        self.shown = self.see("| answer:")
        return self.script.prompts[-1]


@pytest.fixture
def chat(agent, script, tmp_path):
    @contextmanager
    def chat(*options, term="xterm", stdout=None):
        keyboard, terminal = pty.openpty()
        home = {"HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path / "data")}
        with subprocess.Popen(
            [sys.executable, "-c", BRAZE, "chat", agent.url, *options],
            stdin=terminal,
            stdout=stdout or terminal,
            stderr=terminal,
            env=os.environ | home | {"TERM": term, "NO_COLOR": "", "BRAZE_API_KEY": "sesame,other"},
            start_new_session=True,
            umask=0,
        ) as process:
            try:
                yield Terminal(keyboard, process, script)
            finally:
                process.kill()
                os.close(terminal)
                os.close(keyboard)

    return chat


def last_question(prompt):
    return prompt.rpartition("[user]")[2].removesuffix("</s>[assistant]")


@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_a_paste_is_one_message_with_its_indentation(chat, term):
    # The answers go to a pipe, as they do in `braze chat MODEL | tee log`.
    with chat(term=term, stdout=subprocess.PIPE) as terminal:
        # These keys arrive before the editor is there, as when the model is still loading.
        assert last_question(terminal.ask(typed(CODE) + "\r", "a\x1b[2J")) == CODE
        marked = f"\x1b[200~{typed(CODE)}\r\x1b[201~"
        assert last_question(terminal.ask(marked + "Why?\r")) == CODE + "\nWhy?"
        assert last_question(terminal.ask("日本語\x1b\rtwo\r")) == "日本語\ntwo"
        terminal.edit(CTRL_D)
        assert terminal.process.communicate(timeout=60)[0].decode() == "a␛[2J\nYes\nYes\n"
        assert terminal.process.returncode == 0


def test_ctrl_c_clears_the_line_or_stops_the_answer_and_keeps_the_conversation(chat, agent, script):
    with chat("--system", "Be brief") as terminal:
        first = terminal.ask(f"\x1b[200~{typed(CODE)}\x1b[201~\r")
        assert first == f"[system]Be brief</s>[user]{CODE}</s>[assistant]"
        terminal.edit("never mind")
        terminal.see("mind")
        terminal.edit(CTRL_C * 2)
        terminal.see("Ctrl-D or /exit leaves")

        aborted = agent.aborted()
        script.say("On and" + " on" * 30_000)
        terminal.press("Go on\r")
        terminal.see("On and on on")
        terminal.press(CTRL_C)
        terminal.until(lambda: agent.aborted() > aborted)
        terminal.edit("")
        third = terminal.ask("So?\r")
        assert third.startswith(f"{first}Yes</s>[user]Go on</s>[assistant]On and on on")
        assert third.endswith("</s>[user]So?</s>[assistant]")


def test_reasoning_is_dimmed_and_the_models_escapes_are_only_shown(chat):
    with chat() as terminal:
        terminal.ask("Hi\r", "<think>\n§\x1b]52;c;\x07\n</think>\n\nA\x1b[31m\x9b\rB")
        assert "\x1b[2m§" in terminal.shown
        plain = terminal.shown.replace("\x1b[2m", "").replace("\x1b[22m", "")
        assert "§␛]52;c;␇\r\n\r\nA␛[31m\ufffdB\r\n" in plain
        assert terminal.shown.rfind("\x1b[22m") < terminal.shown.rfind("A␛")


def test_history_is_private_and_outlasts_the_chat(chat, tmp_path):
    with chat() as terminal:
        terminal.ask(f"\x1b[200~{typed(CODE)}\x1b[201~\r")
    [file] = tmp_path.rglob("chat_history")
    stored = file.read_bytes()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    with chat("--no-history") as terminal:
        terminal.ask("A secret\r")
    assert file.read_bytes() == stored
    with chat() as terminal:
        terminal.see(">")
        terminal.edit(UP)
        terminal.see("def f")
        assert terminal.ask("\r") == f"[user]{CODE}</s>[assistant]"
        terminal.edit("/hlep\r")
        terminal.see("There is no command /hlep")
        terminal.edit("/exit\r")
        terminal.until(lambda: terminal.process.poll() == 0)
