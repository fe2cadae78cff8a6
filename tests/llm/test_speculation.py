"""Drafts change how many steps an answer takes, and nothing else."""

import json
import sys
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

import pytest
from typer.testing import CliRunner

from braze import LLM, SamplingParams, StructuredOutputsParams, runtime, settings
from braze.cli.commands import app
from braze.errors import BrazeError
from braze.llm.engine.speculation.costs import Prices, StepCosts
from braze.llm.engine.speculation.ngrams import Ngrams
from braze.llm.limits import MAX_STEP_SEQUENCES
from tests.llm.adapters import write_adapter
from tests.llm.checkpoints import edit_json, prompt_of, write_checkpoint
from tests.llm.families import FAMILIES, asking, image_part, picture, write_family
from tests.llm.families_hybrid import HYBRIDS

EXACT = {"quantization": "none", "device": "cpu"}
NONE = {"method": "none"}
LONG = SamplingParams(max_tokens=70, ignore_eos=True, seed=1, logprobs=2)
GREEDY = replace(LONG, temperature=0)
PROMPTS = [prompt_of(length, seed=length) for length in (1, 30, 64)]


def without_clock(patch):
    """Only the priors decide."""
    patch.setattr(StepCosts, "needs_plain_step", lambda *_: False)
    patch.setattr(StepCosts, "observe", lambda self, n, *_, **__: self.plain_seconds.update({n: 9}))
    patch.setattr("braze.llm.engine.speculation.speculator.smoothed", lambda *_: 0.9)


@contextmanager
def drafting(guess=lambda tokens: ()):
    """Steps take every draft, whatever it costs. `guess` stands in for the n-grams."""

    def prices(_, sequences):
        return Prices(sequences, 1, [1.0] * (MAX_STEP_SEQUENCES + 1 - sequences), 0.0)

    def choose(_, prices, first, gains, overhead):
        return min(len(gains), len(prices.ratios) - 1 - first)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StepCosts, "prices", prices)
        patch.setattr(StepCosts, "choose", choose)
        without_clock(patch)
        patch.setattr(Prices, "between", lambda *_: 0.0)
        patch.setattr("braze.llm.sampling.constraints._SLOW_MASK_SECONDS", 60)
        patch.setattr(Ngrams, "guesses", lambda self: ((x, 0.9) for x in guess(self._token_ids)))
        yield


@contextmanager
def plain(llm):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(llm.engine.scheduler, "speculator", None)
        yield


@contextmanager
def counting(llm):
    """Gives a list that ends up with the drafts that were verified, and those accepted."""
    before, counts = llm.engine.stats(), []
    yield counts
    after = llm.engine.stats()
    counts += (
        after.draft_tokens - before.draft_tokens,
        after.accepted_tokens - before.accepted_tokens,
    )


def mostly_right(results):
    """Guesses from these answers. Every seventh token is wrong, and they go on past the end."""
    texts = [
        each.prompt_token_ids + output.token_ids for each in results for output in each.outputs
    ]

    def guess(tokens):
        text = next((each for each in texts if each[: len(tokens)] == tokens), tokens) + [65] * 9
        guesses = [x if n % 7 else (x + 1) % 256 for n, x in enumerate(text)]
        return guesses[len(tokens) :][: 1 + len(tokens) % 9]

    return guess


def check(llm, generate):
    """`generate` gives the same with drafts, of which some are accepted and some are not."""
    with plain(llm):
        expected = generate()
    compiled = runtime.compile_count()
    with drafting(mostly_right(expected)), counting(llm) as counts:
        assert generate() == expected
    assert counts[0] > counts[1] > 0
    assert runtime.compile_count() == compiled
    assert llm.engine.stats().cache_usage == 0
    return expected


PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 1.5}
OPTIONS = {
    "greedy": {"temperature": 0},
    "choices": {"n": 3, "top_k": 20, "top_p": 0.9},
    "penalties": PENALTIES | {"logit_bias": {5: 3.0}, "allowed_token_ids": list(range(12))},
    "stop token": {"stop_token_ids": list(range(40)), "min_tokens": 11},
    "stop string": {"stop": ["ab", "cc"], "allowed_token_ids": list(range(64, 69))},
    "bad words": {"bad_words": ["ab", "bca"], "allowed_token_ids": list(range(64, 68))},
    "grammar": {"structured_outputs": StructuredOutputsParams(regex="[a-f]{9}-(on|off)[0-9]{5,9}")},
    "scores": {"prompt_logprobs": 1, "max_tokens": 12},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_drafts_change_no_bit(llm, name):
    check(llm, lambda: llm.generate(PROMPTS, replace(LONG, **OPTIONS[name])))


def test_requests_of_every_kind_share_steps_with_an_adapter(llm, oracle, tmp_path):
    params = [replace(LONG, **each) for each in OPTIONS.values()]
    prompts = [prompt_of(5, seed) for seed in range(len(params))]
    loras = [write_adapter(tmp_path, oracle), None] * (len(params) // 2)
    check(llm, lambda: llm.generate(prompts, params, lora_request=loras))


@pytest.mark.parametrize(
    ("name", "paged"),
    [
        ("qwen2", True),  # with a window
        ("qwen3_5", True),
        ("llama", False),
        *(
            pytest.param(name, True, marks=pytest.mark.slow)
            for name in ("lfm2", "granitemoehybrid")
        ),
    ],
)
def test_in_a_cache_that_is_too_small(tmp_path, name, paged):
    write_family(tmp_path, name, FAMILIES | HYBRIDS)
    with settings.override(paged_kv=paged), LLM(tmp_path, **EXACT, kv_cache_tokens=192) as llm:
        params = replace(LONG, frequency_penalty=1.0)
        check(llm, lambda: llm.generate(PROMPTS, params))
        assert bool(llm.engine.stats().preemptions) == paged


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_the_next_turn_reuses_the_pages_of_accepted_drafts(tmp_path, name):
    write_family(tmp_path, name, FAMILIES | HYBRIDS)
    with LLM(tmp_path, **EXACT, enable_prefix_caching=False) as llm, plain(llm):
        [first] = llm.generate(PROMPTS[1], LONG)
        turn = {"prompt_token_ids": first.prompt_token_ids + first.outputs[0].token_ids}
        expected = llm.generate(turn, LONG)
    with LLM(tmp_path, **EXACT) as llm, drafting(mostly_right([first])):
        assert llm.generate(PROMPTS[1], LONG) == [first]
        [second] = llm.generate(turn, LONG)
    assert (second.num_cached_tokens, [second]) == (96, expected)


def test_on_quantised_weights_and_an_integer_cache(folder):
    with LLM(folder, quantization="int8", device="cpu", kv_cache_dtype="int8") as llm:
        check(llm, lambda: llm.generate([*PROMPTS, prompt_of(250)], LONG))


def test_after_an_image(tmp_path):
    write_family(tmp_path, "qwen2_vl")
    with LLM(tmp_path, **EXACT) as llm:
        chat = asking("See", image_part(picture(24, 16)))
        check(llm, lambda: llm.chat(chat, replace(LONG, max_tokens=20)))


def test_a_grammar_drafts_the_text_that_it_forces(llm, plans):
    form = StructuredOutputsParams(regex='"a long and fixed key": [0-9], "and another": [0-9]')
    params = replace(LONG, structured_outputs=form)
    with plain(llm):
        expected = llm.generate("Hi", params)
    plans.clear()
    with drafting():
        assert llm.generate("Hi", params) == expected
    assert len(plans) <= 5 < 40 < len(expected[0].outputs[0].token_ids)


def test_a_grammar_with_slow_masks_gets_no_drafts(llm, monkeypatch):
    params = replace(LONG, structured_outputs=StructuredOutputsParams(regex="a fixed text"))
    monkeypatch.setattr("time.thread_time", count(step=61).__next__)
    with drafting(), counting(llm) as counts:
        assert llm.generate("Hi", params)[0].outputs[0].text == "a fixed text"
    assert counts == [0, 0]


def test_the_default_takes_few_steps_for_an_answer_that_repeats(folder, plans, monkeypatch):
    without_clock(monkeypatch)
    params = replace(GREEDY, allowed_token_ids=[7])
    with LLM(folder, **EXACT) as llm, LLM(folder, **EXACT, speculative_config=NONE) as other:
        plans.clear()
        result = llm.generate("Hi", params)
        steps = len(plans)
        assert other.generate("Hi", params) == result
    assert steps < 15 < 70 == len(plans) - steps


def test_an_interrupt_anywhere_in_a_step_with_drafts(folder):
    params = replace(LONG, max_tokens=9, frequency_penalty=1.0)
    draft = {"model": folder, "quantization": "none", "num_speculative_tokens": 2}
    files = "speculator.py", "draft_model.py", "manager.py", "runner.py", "sequence.py"

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(files):
            return None
        if event == "line" and next(lines) == target:
            raise KeyboardInterrupt
        return trace

    with LLM(folder, **EXACT, speculative_config=draft) as llm, drafting():
        expected, tracer = llm.generate(prompt_of(29), params)[0], sys.gettrace()
        for target in count(0, 19):  # noqa: B007
            request = llm.new_request(llm.prepare_prompt(prompt_of(29)), params)
            llm.engine.add(request.sequences)
            llm.engine.step()
            lines = count()
            sys.settrace(trace)
            try:
                llm.engine.step()
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(tracer)
            while llm.engine.queued:
                llm.engine.step()
            assert request.output() == expected
    assert target > 300


@pytest.mark.parametrize("name", ["mistral", "qwen3_5"])
def test_a_model_accepts_all_of_its_own_drafts(tmp_path, name):
    """So the draft's cache, masks and noise are right, also after it has been left behind."""
    write_family(tmp_path, name, FAMILIES | HYBRIDS)
    draft = {"model": tmp_path, "quantization": "none", "num_speculative_tokens": 4}
    params = [GREEDY, replace(LONG, n=2), replace(LONG, **OPTIONS["bad words"])]
    with LLM(tmp_path, **EXACT, speculative_config=draft) as llm:
        with plain(llm):
            expected = llm.generate(PROMPTS, params)
        compiled = runtime.compile_count()
        with drafting(), counting(llm) as counts:
            assert llm.generate(PROMPTS, params) == expected
        assert counts[0] == counts[1] > 180
        assert runtime.compile_count() == compiled

        wrong_at_times = lambda tokens: [0, 1, 2] * (len(tokens) % 3 == 0)  # noqa: E731
        with drafting(wrong_at_times), counting(llm) as counts:
            assert llm.generate(PROMPTS[1], GREEDY)[0].outputs[0].logprobs
        assert counts[1] > 25


def test_a_smaller_draft_model_with_a_shorter_context_and_vocabulary(folder, tmp_path):
    sizes = {"num_hidden_layers": 1, "max_position_embeddings": 80, "vocab_size": 258}
    draft = {"model": write_checkpoint(tmp_path, **sizes), "quantization": "none"}
    params = [GREEDY, replace(LONG, logit_bias={260: 4.0}), replace(LONG, **OPTIONS["penalties"])]
    with LLM(folder, **EXACT, speculative_config=draft, kv_cache_tokens=192) as llm:
        with plain(llm):
            expected = llm.generate(PROMPTS, params)
        with drafting(), counting(llm) as counts:
            assert llm.generate(PROMPTS, params) == expected
        assert counts[0] > counts[1] > 0
        assert llm.engine.scheduler.speculator.drafter._manager.usage == 0


def test_a_draft_model_that_is_mostly_wrong_is_hardly_run(folder, tmp_path, plans, monkeypatch):
    without_clock(monkeypatch)
    monkeypatch.setattr(Ngrams, "guesses", lambda _: iter(()))
    draft = {"model": write_checkpoint(tmp_path, num_hidden_layers=1), "quantization": "none"}
    with LLM(folder, **EXACT, speculative_config=draft) as llm:
        llm.generate("Hi", replace(LONG, max_tokens=600, logprobs=None))
    assert 600 < len(plans) < 700  # They are the draft model's too.


def test_the_default_steps_aside_where_rows_may_not_repeat(folder):
    with settings.override(backend="reference"):
        assert LLM(folder, **EXACT).engine.scheduler.speculator is None
        assert LLM(
            folder, **EXACT, speculative_config={"model": "ngram"}
        ).engine.scheduler.speculator


def test_through_transformers_only_when_asked(folder):
    options = EXACT | {"model_impl": "transformers"}
    assert LLM(folder, **options).engine.scheduler.speculator is None
    with LLM(folder, **options, speculative_config={"method": "ngram"}) as llm:
        check(llm, lambda: llm.generate(PROMPTS[1], replace(LONG, max_tokens=12)))


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ("ngram", {}, "must be a dict"),
        ({"method": "eagle"}, {}, "choose from none, ngram, draft_model, mtp"),
        ({"method": ""}, {}, "choose from none"),
        ({"method": "draft_model"}, {}, "has no model"),
        ({"method": "ngram", "model": "x"}, {}, "only for a draft model"),
        ({"model": 3}, {}, "must be text"),
        ({"num_speculative_tokens": 64}, {}, "from 1 to 63"),
        ({"num_speculative_tokens": "3"}, {}, "must be an integer"),
        ({"tokens": 3}, {}, "does not support 'tokens'"),
        ({"method": "mtp"}, {}, "has no MTP head"),
        ({"model": "/absent/draft"}, {}, "no model folder"),
        ({"model": "x"}, {"pipeline_parallel_size": 2}, "in one process"),
        ({"model": "x"}, {"model_impl": "transformers"}, "needs a native family"),
        ({"method": "ngram"}, {"runner": "pooling"}, "generates nothing"),
    ],
)
def test_refusals(folder, config, options, message):
    with pytest.raises(BrazeError, match=message):
        LLM(folder, **EXACT, speculative_config=config, **options)


@pytest.mark.parametrize(
    ("text", "status", "said"),
    [('{"method": "none"}', 0, ""), ("{method: none}", 2, "not JSON"), ("3", 2, "JSON object")],
)
def test_the_commands_take_json(folder, text, status, said):
    options = "--quantization", "none", "--max-tokens", "2", "--speculative-config", text
    result = CliRunner().invoke(app, ["generate", str(folder), "Hi", *options], input="")
    assert result.exit_code == status
    assert said in result.stderr


def test_a_draft_model_with_another_tokenizer_is_refused(folder, tmp_path):
    path = write_checkpoint(tmp_path) / "tokenizer.json"
    model = json.loads(path.read_text())["model"]
    edit_json(path, model=model | {"vocab": {x: 255 - id_ for x, id_ in model["vocab"].items()}})
    with pytest.raises(BrazeError, match="another tokenizer"):
        LLM(folder, **EXACT, speculative_config={"model": tmp_path})
