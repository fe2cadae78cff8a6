"""Headless Chromium, from PATH, on the chat page."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

_NAMES = "chromium", "chromium-browser", "google-chrome", "chrome"
CHROMIUM = next(filter(None, map(shutil.which, _NAMES)), None)
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="there is no Chromium on PATH")


@contextmanager
def chromium():
    """It can look up no name, so it reaches only the tests' own servers."""
    flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    expect.set_options(timeout=60_000)  # It only turns a hang into a failure.
    with sync_playwright() as playwright:
        with playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as browser:
            yield browser


class Chat:
    """A tab, used as a person would. `faults` has its script errors and breaches of the policy."""

    def __init__(self, page):
        self.page, self.faults, self.requests = page, [], []
        page.on("pageerror", lambda error: self.faults.append(error.message))
        page.on("console", self._note_message)
        page.on("request", self._note_request)
        self.message = page.get_by_role("textbox", name="Message")
        self.answer = page.get_by_role("article", name="Answer").last
        self.text = self.answer.locator(".content")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def send(self, text):
        expect(self.button("Send")).to_be_enabled()
        self.message.fill(text)
        self.message.press("Enter")

    def ask(self, text):
        self.send(text)
        self.wait()

    def wait(self):
        expect(self.answer).to_have_attribute("aria-busy", "false")

    def set(self, label, value):
        self.button("Settings").click()
        self.page.get_by_label(label).fill(value)
        self.button("Settings").click()

    def sent(self):
        """The contents of the messages in the last request for an answer."""
        asked = [each for each in self.requests if each.url.endswith("/chat/completions")]
        return [message["content"] for message in asked[-1].post_data_json["messages"]]

    def _note_message(self, message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)

    def _note_request(self, request):
        self.requests.append(request)
