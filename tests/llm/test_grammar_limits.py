"""What one client's grammars may take of a server's memory and steps."""

from itertools import count

import pytest

from braze import SamplingParams, StructuredOutputsParams
from braze.errors import ArgumentError, BusyError, GrammarError
from braze.llm.engine.request import Requests
from braze.llm.engine.sequence import Prompt
from braze.llm.sampling import grammar, trial
from braze.llm.text.replies import tool_schema
from braze.server.errors import ApiError
from tests.llm.reply_formats import family, tool
from tests.llm.test_speculation import drafting

ASK = [{"role": "user", "content": "Go"}]
SMALL_GRAMMAR = grammar._SMALL_BYTES + grammar._FIRST_LEXER_STATES * grammar._STATE_BYTES
GROWING = "[ab]*a[ab]{20}"  # Nearly every token leads to a new state.


def served(tokenizer, vocab_size):
    requests = Requests(tokenizer, vocab_size, 10_000, None)
    requests.grammars.is_shared = True
    return requests


@pytest.fixture
def new(llm):
    requests = served(llm.tokenizer, 261)

    def new(regex, **options):
        form = StructuredOutputsParams(regex=regex)
        params = SamplingParams(
            structured_outputs=form, seed=0, ignore_eos=True, **{"max_tokens": 40} | options
        ).with_defaults(llm.sampling_defaults)
        return requests.new(llm.prepare_prompt("Hi"), params, b"", None).sequences

    return new


def run(llm, sequences):
    llm.engine.add(sequences)
    while llm.engine.queued:
        llm.engine.step(offline=True)
    return {each.finish_reason for each in sequences}


def test_grammars_share_a_budget_and_give_their_room_back(llm, new, monkeypatch):
    monkeypatch.setattr(grammar, "_SHARED_BYTES", 2 * SMALL_GRAMMAR)
    finishing, cancelled = new("a"), new("b") + new("b")  # The same one counts once.
    with pytest.raises(BusyError, match="no room for another grammar") as caught:
        new("c")
    assert ApiError.of(caught.value).status == 429
    llm.engine.cancel(cancelled)
    run(llm, finishing + cancelled)
    held = new("c") + new("d")
    assert run(llm, held) == {"stop"}
    assert run(llm, new("e")) == {"stop"}  # The cache held the others.


def test_a_grammar_counts_for_what_its_trial_took(new, monkeypatch):
    monkeypatch.setattr(grammar, "_SHARED_BYTES", 100 << 20)
    monkeypatch.setattr(trial, "run", lambda *_: 95 << 20)
    with pytest.raises(BusyError):
        new("a" * 5000)


def test_one_grammar_has_a_limit_on_memory(new, monkeypatch):
    monkeypatch.setattr(trial, "_MEMORY_BYTES", 100_000)
    with pytest.raises(GrammarError, match="too large"):
        new("a" * 5000)


@pytest.mark.parametrize("limit", ["max_grammar_size", "initial_lexer_fuel"])
def test_a_short_grammar_that_compiles_to_much_is_tried(new, monkeypatch, limit):
    trials = []
    monkeypatch.setattr(trial, "run", lambda *_: trials.append(1) or 0)
    new("(ab|cd)+")
    monkeypatch.setitem(grammar._SMALL_LIMITS, limit, 1)
    new("(ab|cd)+e")
    assert trials == [1]


@pytest.mark.parametrize(("room", "states"), [(1 << 30, 50_000), (SMALL_GRAMMAR, 250)])
def test_a_full_lexer_grows_only_into_free_room(llm, new, monkeypatch, room, states):
    monkeypatch.setattr(grammar, "_FIRST_LEXER_STATES", 250)
    monkeypatch.setattr(grammar, "_SHARED_BYTES", room)
    sequences = new(GROWING, n=8)
    compiled = sequences[0]._constraints.grammar
    first = compiled.start
    assert run(llm, sequences) == {"length"}
    assert compiled.start is not first
    assert compiled._states == states


def test_a_slow_grammar_is_not_compiled_again_between_steps(llm, new, monkeypatch):
    monkeypatch.setattr(grammar, "_FIRST_LEXER_STATES", 250)
    sequences = new(GROWING, n=8)
    sequences[0]._constraints.grammar.compile_seconds = 2.0
    with monkeypatch.context() as patch:
        patch.delattr(grammar.Grammar, "_compile")
        assert run(llm, sequences) == {"error"}
    assert "lexer is full" in str(sequences[0].error)
    assert run(llm, new(GROWING, n=8)) == {"length"}  # The next request compiles it.


@pytest.mark.parametrize(
    ("prompts", "n", "seconds", "masks"),
    [(1, 1, 0.021, 40), (1, 64, 0.002, 2560), (1, 64, 0.019, 59), (8, 8, 0.019, 59)],
)
def test_time_for_masks_is_charged_to_the_request(
    llm, new, monkeypatch, prompts, n, seconds, masks
):
    monkeypatch.setattr(llm.engine.scheduler, "speculator", None)  # Drafts make masks of their own.
    sequences = [each for _ in range(prompts) for each in new("a+", n=n)]
    advance, made = grammar.GrammarState.advance, []
    monkeypatch.setattr(grammar.GrammarState, "advance", lambda *a: made.append(1) or advance(*a))
    monkeypatch.setattr("time.thread_time", lambda: len(made) * seconds)
    is_fine = masks == 40 * len(sequences)
    assert run(llm, sequences) == {"length" if is_fine else "error"}
    assert len(made) == masks if is_fine else len(made) < masks + 10


def test_slow_masks_that_only_drafts_lead_to_have_a_limit_too(llm, new, monkeypatch):
    [[a], [b]] = (llm.tokenizer.encode(each, add_special_tokens=False) for each in "ab")
    [sequence] = new("[ab]+", logit_bias={b: -100.0}, max_tokens=100)
    follow, slow = grammar.GrammarState._follow, []

    def noting(state, token_ids, start):
        slow.extend([0.5] * (token_ids[-1] == b))
        return follow(state, token_ids, start)

    monkeypatch.setattr(grammar.GrammarState, "_follow", noting)
    monkeypatch.setattr("time.thread_time", lambda: sum(slow))
    with drafting(lambda _: [b]):
        assert run(llm, [sequence]) == {"length"}
    assert sequence.output().token_ids == [a] * 100
    # The documented second in reserve, 22 ms for each token, and the mask that overdraws it.
    assert 2 < sum(slow) <= 1 + 100 * 0.022 + 0.5


def tool_request(model):
    either = {"anyOf": [{"type": "string"}, {"type": "integer"}]}
    text, token_ids, reply = model.chat(
        ASK, tools=[tool("go", {"to": either})], reasoning_effort="none"
    )
    requests = served(model.tokenizer, model.grammars.index()[0].vocab_size)
    params = SamplingParams(max_tokens=5000, temperature=0, top_p=1, top_k=0, min_p=0)
    return requests.new(Prompt(text, token_ids, reply=reply), params, b"", None)


def test_a_server_refuses_a_tool_that_is_slow_to_compile(monkeypatch):
    monkeypatch.setattr("time.thread_time", count(step=0.6).__next__)
    for _ in range(2):  # It is not remembered as checked.
        with pytest.raises(ArgumentError, match=r"'go'.*takes over 0.5 s"):
            tool_request(family("qwen3.5"))


def test_time_for_reading_arguments_is_charged_to_the_request(monkeypatch):
    model, checks = family("qwen3.5"), []
    [sequence] = tool_request(model).sequences
    monkeypatch.setattr(tool_schema.ToolSchema, "admits_at", lambda *_: checks.append(1))
    monkeypatch.setattr("time.thread_time", lambda: 5.0 * len(checks))
    call = "<tool_call>\n<function=go>\n<parameter=to>\n1\n</parameter>\n</function>\n</tool_call>"
    for token in model.ids(f"{call}\n{call}"):
        sequence.token_ids.append(token)
        sequence.settle()
    assert (checks, sequence.finish_reason) == ([1], "error")
    assert "keep taking over" in str(sequence.error)
