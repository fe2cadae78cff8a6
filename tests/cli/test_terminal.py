"""The chat at a terminal, with a model that repeats what it is asked."""

import json
import os
import pty
import select
import subprocess
import sys
import termios
import tty

import pytest

CHAT = """
import json
from unittest.mock import Mock
from braze.cli import talk

def answer(llm, messages, params, lora):
    print(json.dumps([message["content"] for message in messages[::2]]), flush=True)
    return ""

talk.answer = answer
talk.converse(Mock(), None, None)
"""
CODE = "  def f():\n\treturn 1\n\n  f()"


def typed(text):
    return text.replace("\n", "\r")


class Chat:
    """Its answers go to a pipe, as they do in `braze chat MODEL | tee log`."""

    def __init__(self, term):
        self.keyboard, terminal = pty.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-c", CHAT],
            stdin=terminal,
            stdout=subprocess.PIPE,
            stderr=terminal,
            env=os.environ | {"TERM": term},
        )
        os.close(terminal)

    def ask(self, keys):
        """The user's turns so far."""
        os.write(self.keyboard, keys.encode())
        answers = self.process.stdout
        while answers not in (ready := select.select([answers, self.keyboard], [], [], 60)[0]):
            assert ready, "there was no answer"
            os.read(self.keyboard, 4096)  # A screen that nobody reads fills up.
        return json.loads(answers.readline())


@pytest.fixture(params=["xterm", "dumb"])
def chat(request):
    chat = Chat(request.param)
    with chat.process:
        yield chat
        chat.process.kill()
    os.close(chat.keyboard)


def test_a_paste_is_one_turn_with_its_indentation(chat):
    # These keys arrive before the editor is there, as when the model is still loading.
    assert chat.ask(typed(CODE) + "\r") == [CODE]
    marked = f"\x1b[200~{typed(CODE)}\r\x1b[201~"
    assert chat.ask(marked + "Why?\r") == [CODE, CODE + "\nWhy?"]
    assert chat.ask(typed(CODE) + "\r")[2:] == [CODE]
    assert chat.ask("one\x1b\rtwo\r")[3:] == ["one\ntwo"]


def test_ctrl_d_leaves(chat):
    assert chat.ask("日本語\r") == ["日本語"]
    # A terminal keeps Ctrl-D to itself until the editor has taken it over again.
    while termios.tcgetattr(chat.keyboard)[tty.LFLAG] & termios.ICANON:
        assert chat.process.poll() is None
        select.select([], [], [], 0.01)
    os.write(chat.keyboard, b"\x04")
    assert chat.process.wait(60) == 0
