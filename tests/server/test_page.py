"""The chat page, in a real browser. The Markdown is here too, so that one browser serves both."""

import re
from contextlib import closing
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from tests.llm.checkpoints import REAL_MODEL, edit_json, write_checkpoint
from tests.server import markdown_cases as cases
from tests.server.browser import Chat, chromium, needs_chromium
from tests.server.scripted import THOUGHT, Script
from tests.server.serving import NAME, listening, load, serving, serving_model, wait_for

HOSTILE = (
    "<script>window.ran = 1</script> <img src=x onerror='window.ran = 1'> "
    "[a](javascript:window.ran=1) ![b](https://example.com/b.png)"
)


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
        yield context.new_page


@pytest.fixture
def chat(tab):
    with tab() as page:
        chat = Chat(page)
        yield chat
    assert not chat.faults


def test_the_page_needs_no_key_but_a_local_host(guarded):
    with closing(guarded.connect()) as connection:
        connection.request("GET", "/")
        policy = connection.getresponse().getheader("Content-Security-Policy")
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert guarded.send("/", headers={"Host": "example.com"})[0] == 403
    assert guarded.send("/static/chat.js", headers={"Origin": "https://example.com"})[0] == 200
    for path in ("/static/absent.js", "/static/../v1/models", "/static/../app.py", "//v1/models"):
        assert guarded.send(path)[0] == 401


@needs_chromium
@pytest.mark.model
def test_a_conversation_with_a_real_model(chat, monkeypatch):
    page = chat.page
    with load(REAL_MODEL) as llm, serving_model(llm, keys=["right-key"]) as server:
        page.goto(server.url)
        key = page.get_by_label("API key")
        expect(key).to_be_focused()
        key.fill("wrong-kéy")
        key.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("did not accept that key")
        key.fill(" right-key ")
        key.press("Enter")
        expect(chat.message).to_be_focused()
        chat.set("Temperature", "0")
        chat.set("System prompt", "Be brief.")

        chat.ask("What is the capital of France?")
        expect(chat.text).to_contain_text("Paris")
        expect(chat.answer).to_contain_text(re.compile(r"\d+ tokens · [\d.]+ tokens/s"))
        first = chat.text.inner_text()

        chat.ask("And of Italy?")
        expect(chat.text).to_contain_text("Rome")
        assert chat.sent() == [
            "Be brief.",
            "What is the capital of France?",
            first,
            "And of Italy?",
        ]

        with monkeypatch.context() as patch:  # So that no answer can end before the click.
            new_request = llm.new_request

            def endless_request(prompt, params, *rest):
                return new_request(prompt, replace(params, ignore_eos=True), *rest)

            patch.setattr(llm, "new_request", endless_request)
            chat.send("Tell a long story about a fox.")
            expect(chat.text).to_contain_text(re.compile(r"\w+ \w+ \w+"))
            assert chat.answer.get_attribute("aria-busy") == "true"
            chat.button("Stop").click()
        expect(chat.answer).to_contain_text("Stopped")
        expect(chat.text).not_to_be_empty()
        wait_for(lambda: server.aborted() == 1)

        page.reload()  # The key, the settings and the turns outlive that.
        expect(page.get_by_role("article", name="Answer")).to_have_count(3)
        chat.button("New chat").click()
        chat.send('Repeat this line exactly: <script>alert("hi")</script>')
        expect(chat.text).to_contain_text("<script>")
        page.keyboard.press("Escape")
        chat.wait()
        assert page.locator("main script").count() == 0
        assert len(chat.sent()) == 2

        assert page.evaluate("localStorage.length + document.cookie.length") == 0
        assert all(each.url.startswith(server.url) for each in chat.requests)
        assert not any("right-key" in each.url for each in chat.requests)


@needs_chromium
def test_markup_stays_text_and_reasoning_is_folded(chat, agent, script):
    page, code = chat.page, "if a < b:\n\tprint('</code>')"
    page.goto(agent.url)
    script.say("First try.", f"{THOUGHT}{HOSTILE}\n\n```python\n{code}\n```")
    chat.ask(HOSTILE)
    chat.button("Retry").click()
    expect(chat.text).to_contain_text(HOSTILE.partition(" ![")[0])
    chat.wait()
    assert script.prompts == [f"[user]{HOSTILE}</s>[assistant]"] * 2
    assert page.locator("main :is(script, img)").count() == 0
    assert page.evaluate("window.ran") is None
    [link] = page.get_by_role("link").all()
    assert link.get_attribute("href") == "https://example.com/b.png"
    assert "noopener" in link.get_attribute("rel")

    expect(page.get_by_text("Two cities.")).to_be_hidden()
    page.get_by_text("Reasoning", exact=True).click()
    expect(page.get_by_text("Two cities.")).to_be_visible()
    chat.text.get_by_role("button", name="Copy").click()
    expect(chat.button("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == code


@needs_chromium
def test_enter_sends_only_when_it_is_meant_to(chat, agent, script):
    chat.page.goto(agent.url)
    expect(chat.button("Send")).to_be_enabled()
    script.say("Yes.")
    chat.message.press("Enter")
    chat.message.fill("  日本")
    chat.message.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    chat.message.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    chat.message.press("Shift+Enter")
    chat.message.press("x")
    chat.message.press("Enter")
    chat.wait()
    assert script.prompts == ["[user]  日本\nx</s>[assistant]"]


@needs_chromium
def test_under_a_path_and_while_the_model_loads(chat, offline, monkeypatch):
    def proxy(route):
        is_ours = route.request.url.startswith(f"{server.url}/a/b/")
        route.continue_(url=route.request.url.replace("/a/b", "")) if is_ours else route.abort()

    Script(offline, monkeypatch).say("Here.")
    with listening() as server:
        chat.page.route("**/*", proxy)
        chat.page.goto(f"{server.url}/a/b/")
        expect(chat.page.get_by_role("status")).to_contain_text("The model is loading")
        chat.message.fill("Early")
        chat.message.press("Enter")
        server.app.serve_model(offline, NAME, max_requests=1)
        chat.button("Send").click()
        expect(chat.text).to_have_text("Here.")
        chat.wait()
    chat.ask("Late")
    expect(chat.answer).to_contain_text("cannot be reached")
    expect(chat.page.get_by_role("status")).to_contain_text("Trying again")


@needs_chromium
@pytest.mark.filterwarnings("ignore:.*no modules.json")
@pytest.mark.parametrize(
    ("runner", "reason"), [("auto", "no chat template"), ("pooling", "generates no text")]
)
def test_a_model_that_cannot_chat_says_so(chat, tmp_path, runner, reason):
    folder = write_checkpoint(tmp_path)
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    with load(folder, runner=runner) as llm, serving_model(llm) as server:
        chat.page.goto(server.url)
        status = chat.page.get_by_role("status")
        expect(status).to_contain_text(re.compile(f"cannot chat.*{reason}", re.DOTALL))
        expect(chat.button("Send")).to_be_disabled()


@needs_chromium
def test_when_the_context_fills_the_oldest_turns_go(chat, folder, monkeypatch):
    with serving(folder, max_model_len=200) as server:
        Script(server.llm, monkeypatch).say("A", "B", "C", "D" * 200, "E")
        chat.page.goto(server.url)
        chat.ask("a" * 50)
        chat.ask("b")
        chat.ask("x" * 300)
        expect(chat.answer).to_contain_text("This message is too long")
        chat.button("Edit").click()
        expect(chat.message).to_have_value("x" * 300)
        notice = chat.page.get_by_text("no longer sees").filter(visible=True)
        expect(notice).to_have_count(0)

        chat.ask("c" * 90)
        assert chat.sent() == ["b", "B", "c" * 90]
        expect(notice).to_have_count(1)
        chat.ask("d")
        expect(chat.answer).to_contain_text("cut off")
        before = chat.sent()
        chat.button("Retry").click()
        expect(chat.text).to_have_text("E")
        assert len(chat.sent()) < len(before)


@pytest.fixture(scope="module")
def run(tab):
    """Calls a function in the page. There, `render` gives a text's HTML, after `earlier` ones."""
    with listening() as server, tab() as page:
        page.goto(server.url)
        page.evaluate(
            """async () => {
                window.parse = (await import("./static/markdown.js")).parseMarkdown;
                const { patch } = await import("./static/tree.js");
                window.render = (text, isGrowing = false, earlier = []) => {
                    const box = document.createElement("div");
                    let shown = [];
                    for (const nodes of [...earlier.map((each) => parse(each, true)),
                                         parse(text, isGrowing)]) {
                        patch(box, shown, nodes);
                        shown = nodes;
                    }
                    box.querySelectorAll(".code-bar").forEach((bar) => bar.remove());
                    return box.innerHTML;
                };
            }"""
        )
        yield page.evaluate


class Outline(HTMLParser):
    """What a reader sees of HTML: no wrappers, and no white space around the text."""

    def __init__(self, html):
        super().__init__()
        self.items = []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        kept = {name: value for name, value in attrs if name in ("href", "start") and value != "1"}
        if tag not in ("div", "p", "tbody"):
            self.items.append((tag, kept))

    def handle_endtag(self, tag):
        if tag not in ("div", "p", "tbody", "br", "hr"):
            self.items.append((f"/{tag}",))

    def handle_data(self, data):
        if data.strip():
            self.items.append(data.strip())


def oracle(text):
    options = {"html": False, "breaks": True}
    parser = MarkdownIt("commonmark", options).enable(["table", "strikethrough"])
    return Outline(parser.render(text)).items


@needs_chromium
class TestMarkdown:
    def test_it_agrees_with_markdown_it(self, run):
        texts = [*cases.COMMON, *cases.documents(200)]
        for text, html in zip(texts, run("all => all.map((x) => render(x))", texts), strict=True):
            assert Outline(html).items == oracle(text), text

    def test_where_it_differs_on_purpose(self, run):
        for text, meant in cases.DIFFERENT.items():
            assert Outline(run("(x) => render(x)", text)).items == oracle(meant), text

    def test_an_unfinished_text_looks_like_the_finished_one(self, run):
        for text, meant in cases.UNFINISHED.items():
            assert Outline(run("(x) => render(x, true)", text)).items == oracle(meant), text

    def test_a_stream_ends_as_the_whole_text_would(self, run):
        differs = """(x) => render(x) !== render(x, false, [...x].map((_, i) => x.slice(0, i)))"""
        assert run(f"all => all.filter({differs})", cases.COMMON) == []

    def test_hostile_text_gives_a_shallow_tree_of_its_own_size(self, run):
        measure = """([start, unit, end]) => {
            const text = start + unit.repeat(20_000 / unit.length) + end;
            let [count, depth] = [0, 0];
            for (let level = parse(text, true); level.length; depth++) {
                count += level.length;
                level = level.flatMap((node) => node.children ?? []);
            }
            return count < 3 * text.length && depth < 100;
        }"""
        assert run(f"all => all.filter((x) => !({measure})(x))", cases.HOSTILE) == []
