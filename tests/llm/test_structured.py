"""Structured output. A random model tries everything that a grammar lets through."""

import datetime
import json
import re
import sys
from functools import cache
from itertools import count

import pytest

from braze import LLM, BrazeError, SamplingParams, StructuredOutputsParams
from braze.errors import ArgumentError, GrammarError
from braze.llm.sampling.grammar import Grammar, Grammars
from tests.llm.checkpoints import BOS, EOS, edit_json, oracle_logits, prompt_of, write_checkpoint
from tests.llm.gguf_files import small_llama
from tests.llm.schemas import SCHEMAS, array, integer, record, string, validate
from tests.llm.vocabularies import KINDS, library_tokenizer, write_tokenizer

WIDE = " | ".join(f'"c" "{each}"' for each in range(2500))  # more than a parser's row may hold


def shaped(options=None, **form):
    options = {"max_tokens": 300, "seed": 0} | (options or {})
    return SamplingParams(structured_outputs=StructuredOutputsParams(**form), **options)


def answers(llm, options=None, **form):
    return llm.generate("Hi", shaped(options, **form))[0].outputs


def ids(llm, text):
    return llm.tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module")
def accepts(llm):
    compile = cache(llm._requests.grammars.compile)

    def accepts(text, **form):
        grammar = compile(StructuredOutputsParams(**form).source)
        tokens = [token for each in text for token in ids(llm, each)] + [EOS]
        return grammar.matcher().validate_tokens(tokens) == len(tokens)

    return accepts


def test_every_answer_that_ends_is_valid(llm):
    hurry = dict.fromkeys(ids(llm, '"}],@'), 4.0) | {EOS: 4.0}
    params = [shaped({"n": 4, "logit_bias": hurry}, json=each) for each in SCHEMAS.values()]
    results = llm.generate(["Hi"] * len(params), params)
    assert len(results) == 20
    for (topic, schema), result in zip(SCHEMAS.items(), results, strict=True):
        texts = [each.text for each in result.outputs if each.finish_reason == "stop"]
        assert texts, topic
        for text in texts:
            validate(text, schema)


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"\d{3}/[é-ü]{2}\n"}, r"[0-9]{3}/[é-ü]{2}\n"),
        ({"regex": r"^a?$"}, "a?"),
        ({"regex": ""}, ""),
        ({"choice": ['a"\\', "</s>", "😀\x7f", ""]}, 'a"\\\\|</s>|😀\x7f|'),
        ({"choice": [f"n{each}" for each in range(3000)]}, r"n\d+"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": '\ufeff?start: "a" <s> %json {"type": "null"}\r\n'}, "anull"),
        ({"grammar": 'root ::= item ("," item)?\nitem ::= [a-c]'}, "[a-c](,[a-c])?"),
        ({"json": '{"const": [1, 2]}', "disable_any_whitespace": True}, r"\[1,2\]"),
        ({"json": {"const": [1]}, "whitespace_pattern": "\t"}, r"\[\t?1\t?\]"),
        ({"json": {"type": "object", "properties": {}}, "disable_additional_properties": True},
         r"\{\s*\}"),
    ],
    ids=range(11),
)  # fmt: skip
def test_each_form(llm, form, pattern):
    for output in answers(llm, {"n": 6}, **form):
        assert output.finish_reason == "stop"
        assert re.fullmatch(pattern, output.text)


def test_the_draw_is_the_models_among_the_allowed(llm, oracle):
    [result] = llm.generate("Hi", shaped({"top_k": 1, "logprobs": 0}, regex="[a-f]{12}"))
    [output], letters = result.outputs, ids(llm, "abcdef")
    rows = oracle_logits(oracle, result.prompt_token_ids + output.token_ids)[2:-1]
    assert output.token_ids == [letters[each] for each in rows[:, letters].argmax(1)]
    expected = rows.log_softmax(1)[range(12), output.token_ids].sum()
    assert output.cumulative_logprob == pytest.approx(float(expected), abs=0.05)


def test_whitespace_is_no_trap(llm):
    blank = dict.fromkeys(ids(llm, " \n\t\r"), 100.0)
    [output] = answers(llm, {"logit_bias": blank}, json=record(a={"type": "null"}))
    assert json.loads(output.text) == {"a": None}


def test_a_grammar_changes_nothing_for_the_rest_of_its_batch(llm):
    params = [SamplingParams(seed=1), shaped(regex="a{5}"), shaped(regex="[0-9]{20}")] * 2
    assert llm.generate(["Hi"] * 6, params) == [llm.generate("Hi", each)[0] for each in params]


def test_how_a_grammar_ends(llm):
    def ending(regex, **options):
        options = {"max_tokens": 6, "logit_bias": {EOS: 50, BOS: 99}} | options
        [output] = answers(llm, options, regex=regex)
        return output.text, output.token_ids[len(output.text) :], output.finish_reason

    assert ending("a+") == ("a", [EOS], "stop")
    assert ending("a{6}") == ("aaaaaa", [], "stop")
    assert ending("a{7}") == ("aaaaaa", [], "length")
    assert ending("a+", min_tokens=3) == ("aaa", [EOS], "stop")
    assert ending("a{1,2}", min_tokens=3) == ("aa", [], "stop")
    assert ending("a+", ignore_eos=True) == ("aaaaaa", [], "length")
    assert ending("aa+", stop_token_ids=[BOS]) == ("aa", [BOS], "stop")
    assert ending("[ab]{3}", bad_words=["a"]) == ("bbb", [], "stop")


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_vocabulary_with_padding_and_two_ends(tmp_path, kind):
    library = library_tokenizer(kind)
    ends = [library.token_to_id(each) for each in ("</s>", "<|im_end|>")]
    size = library.get_vocab_size()
    write_tokenizer(write_checkpoint(tmp_path, vocab_size=size + 40, eos_token_id=ends), kind)
    bias = dict.fromkeys(range(size, size + 40), 100) | dict.fromkeys(ends, 50)
    params = shaped({"n": 12, "logit_bias": bias}, regex=" the (cat|é😀|<think>)+")
    with LLM(tmp_path, quantization="none", device="cpu") as llm:
        outputs = llm.generate("<s>", params)[0].outputs  # SentencePiece drops a first space.
    assert {each.text for each in outputs} <= {" the cat", " the é😀", " the <think>"}
    assert {each.token_ids[-1] for each in outputs} == set(ends)
    assert max(token for each in outputs for token in each.token_ids) < size


def test_a_gguf_file(tmp_path):
    path = small_llama().write(tmp_path / "model.gguf")
    with LLM(path, quantization="none", device="cpu") as llm:
        outputs = answers(llm, {"n": 3}, regex="é[a-c] x")
        assert llm.get_tokenizer().encode("é x") == llm.tokenizer.encode("é x")
    assert all(re.fullmatch("é[a-c] x", each.text) for each in outputs)


def test_a_model_with_no_end_token(tmp_path):
    write_checkpoint(tmp_path, eos_token_id=None)
    edit_json(tmp_path / "tokenizer_config.json", eos_token=None)
    with LLM(tmp_path, quantization="none", device="cpu") as llm:
        assert not llm.tokenizer.eos_ids
        [output] = answers(llm, json={"const": [1]}, disable_any_whitespace=True)
    assert (output.text, output.finish_reason) == ("[1]", "stop")


def test_preemption_changes_nothing(folder, llm):
    prompts = [prompt_of(30, seed) for seed in range(4)]
    params = shaped({"prompt_logprobs": 1, "n": 2}, regex="([a-z][0-9]){30}")
    with LLM(folder, quantization="none", device="cpu", kv_cache_tokens=128) as small:
        assert small.generate(prompts, params) == llm.generate(prompts, params)
        assert small.engine.stats().preemptions


def test_an_interrupt_on_any_line_loses_no_place_in_a_grammar(llm):
    params = shaped({"bad_words": ["a1"]}, regex="[a-c][0-2][x-z]-")
    [expected], tracer = llm.generate("Hi", params), sys.gettrace()
    for target in count():
        lines = count()

        def trace(frame, event, _, lines=lines, target=target):
            if not frame.f_code.co_filename.endswith(("grammar.py", "sequence.py")):
                return None
            if event == "line" and next(lines) == target:
                raise KeyboardInterrupt
            return trace

        stream = llm.stream("Hi", params)
        first = next(stream)
        sys.settrace(trace)
        try:
            llm.engine.step()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
            assert first + "".join(stream) == expected.outputs[0].text
    assert target > 30


@pytest.mark.parametrize(
    ("failing", "message"),
    [
        (shaped({"bad_words": ["b"]}, regex="aab"), "no token is allowed after 2 tokens"),
        (shaped(grammar=f'start: "a" "a" "b" ({WIDE})'), "failed after"),
    ],
    ids=["no token", "too wide"],
)
def test_a_grammar_that_fails_midway_fails_alone(llm, failing, message):
    failing.max_tokens, failing.ignore_eos, fine = 1000, True, shaped(regex="[a-z]{9}")
    with pytest.raises(GrammarError, match=f"prompt 1: .*{message}") as caught:
        llm.generate(["Hi"] * 2, [fine, failing])
    first, [failed] = caught.value.results[0], caught.value.results[1].outputs
    assert [first] == llm.generate("Hi", fine)
    assert (failed.finish_reason, failed.text[:2]) == ("error", "aa")


def test_completions_that_fill_their_shared_lexer_go_on(llm, monkeypatch):
    pattern = "[ab]*a[ab]{20}"  # Nearly every token leads to a new state.
    options = {"n": 8, "max_tokens": 40, "ignore_eos": True}
    expected = answers(llm, options, regex=pattern)
    monkeypatch.setattr("braze.llm.sampling.grammar._LEXER_STATES", 250)
    request = llm.new_request(llm.prepare_prompt("Hi"), shaped(options, regex=f"({pattern})"))
    grammar = request.sequences[0]._constraints.grammar
    first = grammar.start
    llm._finish(request.sequences)
    assert request.output().outputs == expected
    assert grammar.start is not first


def test_a_grammar_is_compiled_once_a_tenant_and_reads_each_token_once(llm, monkeypatch):
    compile, copy, seen = Grammars.compile, Grammar.matcher, []
    monkeypatch.setattr(Grammars, "compile", lambda *args: seen.append("compile") or compile(*args))
    monkeypatch.setattr(Grammar, "matcher", lambda self: seen.append("start") or copy(self))
    params = shaped(regex="a{9}(never seen){0}")
    llm.generate(["a", "b"], params)
    llm.new_request(llm.prepare_prompt("a"), params, b"another")
    assert seen == ["compile", "start", "start", "compile"]


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"not": string()}, "not"),
        ({"if": string(), "then": string(minLength=2)}, "if"),
        (record(a=array(string(), uniqueItems=True)), "'uniqueItems' at #/properties/a"),
        ({"contains": string()}, "contains"),
        ({"dependencies": {"a": ["b"]}}, "dependencies"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"propertyNames": {"maxLength": 2}}, "propertyNames"),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "unevaluatedProperties": False},
         "unevaluatedProperties"),
        ({"$ref": "#/components/a", "components": {"a": {"dependencies": {"a": []}}}},
         "dependencies"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"properties": {"a": {}, "b": {}}, "maxProperties": 1}, "maxProperties"),
        (string(format="iri"), "format"),
        (string(max_length=3), "max_length.*maxLength"),
        (string(pattern="(?=a)b"), "pattern"),
        (string(pattern=r"\bx"), "pattern"),
        ({"patternProperties": {"a": {}, "b": string()}}, "patternProperties"),
        ({"oneOf": [integer(), {"type": "number"}]}, "oneOf"),
        ({"oneOf": [record(a={"enum": ["x", "y"]}), record(a={"const": "y"})]}, "oneOf"),
        ({"oneOf": [record(a={"const": "x"}), record(a=string())]}, "oneOf"),
        ({"const": 2**53 + 1}, "const"),
        (integer(minimum=2**60), "minimum"),
        (integer(minimum=3, maximum=2), "minimum"),
        ({"type": "number", "multipleOf": 1e-30}, "multipleOf"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"$ref": "#/$defs/absent"}, r"\$ref"),
        ({"$ref": "other.json"}, r"\$ref"),
        ({"type": "text"}, "type"),
        (False, "false"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)  # fmt: skip
def test_what_cannot_be_enforced_is_named(llm, schema, keyword):
    with pytest.raises(ArgumentError, match=keyword):
        answers(llm, json=schema)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, "1", "2"),
        ({"prefixItems": [integer()], "additionalItems": False}, "[1]", "[true]"),
        ({"items": [integer()], "additionalItems": False}, "[1]", "[1,2]"),
        (array(string(), uniqueItems=False, deprecated=True), '["a","a"]', "[1]"),
        (integer(minimum=-(2**63), maximum=1e300), "-9123456789012345678", str(-(2**63) - 1)),
        (integer(maximum=2**60 + 200), str(2**60 - 10**6), str(2**60 + 201)),
        ({"type": "number", "minimum": 0, "maximum": 1e308}, "1234567890123456789.5", "-1"),
        (integer(format="int32"), "2147483647", "2147483648"),
        (string(format="time"), '"23:59:59Z"', '"12:00:60Z"'),
        (string(format="date-time"), '"2024-02-29T00:00:00Z"', '"2023-02-29T00:00:00Z"'),
        ({"properties": {"a": integer()}}, '{"a":1,"b":""}', '{"a":1,"\\u0061":""}'),
        ({"const": "\x01"}, '"\\u0001"', '"a"'),
        (True, "[{}]", "a"),
    ],
    ids=range(13),
)
def test_what_llguidance_alone_would_miss_or_refuse(accepts, schema, valid, invalid):
    assert accepts(valid, json=schema)
    assert not accepts(invalid, json=schema)


def test_dates_are_those_of_the_calendar(accepts):
    for year in (0, 1, 4, 100, 400, 1900, 2000, 2023, 2024, 9999):
        for month, day in ((1, 31), (2, 19), (2, 28), (2, 29), (2, 30), (4, 31), (12, 29)):
            try:
                exists = bool(datetime.date(year, month, day))
            except ValueError:
                exists = False
            text = f'"{year:04}-{month:02}-{day:02}"'
            assert accepts(text, json=string(format="date")) == exists, text


def nested(depth):
    return array(nested(depth - 1)) if depth else {}


def chain(length):
    links = {f"d{each}": array({"$ref": f"#/$defs/d{each + 1}"}) for each in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"json": array({}, maxItems=10**12)}, "maxItems"),
        ({"grammar": 'start: %json {"minItems": 1000000000}'}, "minItems"),
        ({"json": record(**{f"a{each}": {} for each in range(20_000)})}, "properties"),
        ({"json": nested(200)}, "nesting"),
        ({"json": "[" * 100_000}, "not valid JSON"),
        ({"json": chain(5000)}, r"\$ref"),
        ({"json": {"enum": list(range(200_000))}}, "values"),
        ({"json": {"properties": {f"a{each}": {} for each in range(401)}}}, "optional"),
        ({"grammar": "start: <s> r0\n" + "".join(f'r{n}: "a" r{n + 1}\n' for n in range(40_000))},
         "too long a chain"),
        ({"regex": "a" * 2**21}, "characters"),
        ({"regex": "("}, "regex"),
        ({"grammar": "start: absent"}, "absent"),
        ({"grammar": "start: <|absent|>"}, "absent"),
        ({"grammar": "root ::= ("}, "GBNF"),
        ({"grammar": '{"grammars": []}'}, "grammar"),
        ({"json": {"const": float("nan")}}, "not valid JSON"),
        ({"json": 5}, "JSON object"),
        ({"choice": "ab"}, "list of strings"),
        ({"choice": []}, "must hold"),
        ({"choice": ["\ud800"]}, "Unicode"),
        ({"regex": "a", "json_object": True}, "json_object and regex"),
        ({"json_object": False}, "have none"),
        ({"structural_tag": "{}"}, "does not support structural_tag"),
    ],
    ids=range(23),
)  # fmt: skip
def test_a_huge_or_bad_form_is_refused(llm, form, message):
    with pytest.raises(BrazeError, match=message):
        answers(llm, **form)
