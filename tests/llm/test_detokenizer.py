"""Tokens to text, a token at a time: broken characters, stop strings, interrupts and cost."""

import random
import sys
from contextlib import contextmanager
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from braze import SamplingParams
from braze.llm.text import tokenizer as tokenizer_module
from braze.llm.text.detokenizer import Detokenizer
from tests.llm.vocabularies import KINDS, library_tokenizer, tokenizer_of

TOKENIZERS = {kind: tokenizer_of(kind) for kind in KINDS}
BYTES = TOKENIZERS["bytes"]
HALF = BYTES.encode("語", add_special_tokens=False)[0]
BOS, *_ = BYTES.encode("")


def texts(shortest, longest):
    return st.text("as é語🙂\ufffd", min_size=shortest, max_size=longest)


def streamed(detokenizer, prompt, output):
    """What a client has been sent after each token."""
    tokens, sent, history = list(prompt), "", []
    for token in output:
        tokens.append(token)
        detokenizer.update(tokens)
        sent += detokenizer.certain_text(len(sent))
        history.append(sent)
    return history


@contextmanager
def tracing(on_line):
    def trace(frame, event, _):
        if "braze" not in frame.f_globals["__name__"]:
            return None
        if event == "line":
            on_line()
        return trace

    tracer = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(tracer)


@pytest.mark.parametrize("kind", KINDS)
@given(whole=texts(1, 20), cut=st.integers(0, 9), stops=st.lists(texts(1, 3), max_size=3))
def test_text_continues_the_prompt_and_ends_before_the_stop(kind, whole, cut, stops):
    encoding = library_tokenizer(kind).encode("cat " + whole + "A", add_special_tokens=False)
    cut = min(cut + 1, len(encoding) - 1)  # Anywhere, also inside a character.
    text = ("cat " + whole + "A")[encoding.offsets[cut][0] :]
    detokenizer = Detokenizer(TOKENIZERS[kind], encoding.ids[:cut], tuple(stops))
    history = streamed(detokenizer, encoding.ids[:cut], encoding.ids[cut:])
    assert history[-1] == detokenizer.text()
    assert bool(detokenizer.stopped_by) == any(stop in text for stop in stops)
    if detokenizer.stopped_by:
        assert detokenizer.text() == text[: text.index(detokenizer.stopped_by)]
        assert not any(stop in detokenizer.text() for stop in stops)
    else:
        assert detokenizer.text() == text


@given(st.text("xy", max_size=30), st.lists(st.text("xy", min_size=3, max_size=7), max_size=5))
def test_no_more_is_held_back_than_may_begin_a_stop(text, stops):
    detokenizer = Detokenizer(BYTES, [], tuple(stops))
    for end, sent in enumerate(streamed(detokenizer, [], BYTES.encode(text)[1:]), 1):
        if any(stop in text[:end] for stop in stops):
            break
        starts = (at for at in range(end) if any(s.startswith(text[at:end]) for s in stops))
        assert sent == text[: next(starts, end)]


@given(st.lists(st.integers(0, 340), max_size=30))
def test_any_tokens_give_the_librarys_text(tokens):
    detokenizer = Detokenizer(BYTES, [])
    streamed(detokenizer, [], tokens)
    detokenizer.update(tokens, final=True)
    assert detokenizer.text() == library_tokenizer("bytes").decode(tokens)


def test_a_broken_byte_spoils_neither_its_neighbours_nor_the_prompts_continuation():
    tokenizer, token_id = TOKENIZERS["metaspace"], library_tokenizer("metaspace").token_to_id
    tokens = [token_id(f"<0x{byte:02X}>") for byte in "語".encode() + b"\xff\n\xe8"]
    tokens.append(token_id("▁the"))
    assert streamed(Detokenizer(tokenizer, []), [], tokens)[-1] == "語\ufffd\n\ufffd the"
    assert streamed(Detokenizer(tokenizer, tokens[:-1]), tokens[:-1], tokens[-1:]) == [" the"]


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|im_start|>", "x\n"),
        ("\n<|im_start|>", "x"),
        ("<|im_start|>user", "x\n"),
        ("x\nuser", ""),  # The text never holds a stop string.
        ("<|im_start|>system", None),
        ("start", None),
    ],
)
def test_stop_strings_and_special_tokens(stop, expected):
    detokenizer = Detokenizer(BYTES, [], (stop,))
    history = streamed(detokenizer, [], BYTES.encode("x\n<|im_start|>user y"))
    assert history[-1] == detokenizer.text() == ("x\nuser y" if expected is None else expected)
    assert detokenizer.stopped_by == (None if expected is None else stop)


def test_a_run_of_broken_characters_streams_and_is_stopped_on():
    assert streamed(Detokenizer(BYTES, []), [], [HALF] * 3) == ["", "\ufffd", "\ufffd" * 2]
    detokenizer = Detokenizer(BYTES, [], ("\ufffd" * 2,))
    detokenizer.update([HALF] * 100)
    assert detokenizer.stopped_by == "\ufffd" * 2


@pytest.mark.parametrize("stop", ["語 x", "<s>the"])
def test_an_update_that_is_interrupted_on_any_line_can_be_repeated(stop):
    tokens = [*BYTES.encode("a語 é<s>the"), HALF]
    expected = Detokenizer(BYTES, [], (stop,))
    expected.update(tokens, final=True)
    for target in count():
        detokenizer, lines = Detokenizer(BYTES, [], (stop,)), count()

        def interrupt(lines=lines, target=target):
            if next(lines) == target:
                raise KeyboardInterrupt

        try:
            with tracing(interrupt):
                detokenizer.update(tokens, final=True)
            break
        except KeyboardInterrupt:
            assert expected.text().startswith(detokenizer.certain_text())
            detokenizer.update(tokens, final=True)
        assert (detokenizer.text(), detokenizer.stopped_by) == (
            expected.text(),
            expected.stopped_by,
        )
    assert target > 100


@pytest.mark.parametrize("token", [HALF, BOS, 9999, BYTES.encode(" the")[1]])
def test_the_library_decodes_only_what_is_new(monkeypatch, token):
    stream, contexts = tokenizer_module.DecodeStream, []
    monkeypatch.setattr(
        tokenizer_module,
        "DecodeStream",
        lambda context, **options: contexts.append(len(context)) or stream(context, **options),
    )
    costs = []
    for length in (50, 500):
        lines, prompt = count(), BYTES.encode("a")
        with tracing(lines.__next__):
            streamed(Detokenizer(BYTES, prompt), prompt, [token] * length)
        costs.append(next(lines) / length)
    assert costs[1] < 1.1 * costs[0]
    assert max(contexts) == 1


def test_thousands_of_stop_strings_cost_what_one_does():
    generator = random.Random(0)
    many = tuple("".join(generator.choices("the cat", k=8)) + "!" for _ in range(5000))
    tokens, costs = BYTES.encode("the cat saw a hat " * 20), []
    for stops in (many[:1], many):
        detokenizer, lines = Detokenizer(BYTES, [], stops), count()
        with tracing(lines.__next__):
            streamed(detokenizer, [], tokens)
        costs.append(next(lines))
    assert costs[1] < 1.3 * costs[0]


def test_stop_strings_are_prepared_once_for_a_request(llm, monkeypatch):
    prepare, calls = tokenizer_module.StopStrings, []
    monkeypatch.setattr(
        tokenizer_module, "StopStrings", lambda *given: calls.append(given) or prepare(*given)
    )
    llm.generate(["a", "b"], SamplingParams(n=3, max_tokens=1, stop=["one", "two"]))
    assert len(calls) == 1
