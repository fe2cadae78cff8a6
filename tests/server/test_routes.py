"""The `openai` client against a real server, held to the offline engine."""

import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from tokenizers import Tokenizer, decoders, models

from braze import SamplingParams
from tests.llm.checkpoints import random_tokens, write_checkpoint
from tests.llm.families import asking, image_part, picture, write_family
from tests.server.serving import HELLO, NAME, load, serving


@pytest.fixture(scope="module")
def vision_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    write_family(folder, "qwen2_vl")
    return folder


@pytest.fixture(scope="module")
def seeing(vision_folder):
    with serving(vision_folder) as server:
        yield server


def test_models_and_health(server):
    assert [model.id for model in server.client.models.list()] == [NAME]
    assert server.client.models.retrieve(NAME).object == "model"
    with pytest.raises(openai.NotFoundError, match=NAME):
        server.client.models.retrieve("other")
    assert server.send("/health") == (200, '{"status":"ok"}')


def test_chat_gives_what_the_engine_gives(server, offline):
    options = {"n": 3, "seed": 5, "temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5}
    [expected] = offline.chat(HELLO, SamplingParams(max_tokens=20, **options))
    reply = server.chat(max_completion_tokens=20, **options)
    assert [(each.index, each.message.content, each.finish_reason) for each in reply.choices] == [
        (each.index, each.text, each.finish_reason) for each in expected.outputs
    ]
    assert len({choice.message.content for choice in reply.choices}) == 3
    prompt, generated = (
        len(expected.prompt_token_ids),
        sum(len(o.token_ids) for o in expected.outputs),
    )
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, generated)
    assert (usage.total_tokens, reply.model, reply.object) == (
        prompt + generated,
        NAME,
        "chat.completion",
    )


def test_an_answer_can_be_sent_back_as_it_came(server):
    answer = server.chat(max_tokens=3, seed=0).choices[0].message
    plain = {"role": "assistant", "content": answer.content}
    first = [{"role": "developer", "content": [{"type": "text", "text": "Be brief"}]}]
    second = [{"role": "system", "content": "Be brief"}]
    options = {"max_tokens": 5, "seed": 0}
    idle = {"tools": [], "response_format": {"type": "text"}, "user": "u"}
    assert (
        server.chat([*first, answer.model_dump(), *HELLO], **options, **idle).choices
        == server.chat([*second, plain, *HELLO], **options).choices
    )


@pytest.mark.parametrize("prompts", [["Once", "upon"], [[1, 2, 3], [4]]])
def test_completions_of_several_prompts(server, offline, prompts):
    inputs = [each if isinstance(each, str) else {"prompt_token_ids": each} for each in prompts]
    results = offline.generate(inputs, SamplingParams(n=2, seed=1, ignore_eos=True))
    texts = [output.text for result in results for output in result.outputs]
    choices = server.complete(prompts, n=2, seed=1).choices
    assert [(choice.index, choice.text) for choice in choices] == list(enumerate(texts))
    assert server.complete(prompts[1], seed=1).choices[0].text == texts[2]


@pytest.mark.parametrize("seed", range(2))
def test_streamed_equals_unstreamed_and_leaks_no_stop(server, seed):
    """Tokens are bytes, so characters and stop strings both span several."""
    options = {"max_tokens": 300, "seed": seed}
    full = server.complete("Hi", **options).choices[0].text
    assert any(len(letter.encode()) > 1 and letter != "\ufffd" for letter in full)
    for stop in ("never", full[40:44], full[10:13] + "never"):
        chunks = list(server.complete("Hi", **options, stop=stop, stream=True))
        whole = server.complete("Hi", **options, stop=stop).choices[0]
        assert (
            "".join(chunk.choices[0].text for chunk in chunks) == whole.text == full.split(stop)[0]
        )
        reasons = [chunk.choices[0].finish_reason for chunk in chunks]
        assert len(reasons) > 10
        assert reasons == [None] * (len(chunks) - 1) + ["stop" if stop in full else "length"]


def test_a_chat_stream_with_choices_logprobs_and_usage(server):
    options = {"max_tokens": 25, "seed": 2, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = server.chat(**options)
    *chunks, last = server.chat(**options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        first, *parts = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert first.delta.role == "assistant"
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [each for part in parts for each in part.logprobs.content] == choice.logprobs.content
        assert parts[-1].finish_reason == choice.finish_reason


def test_logprobs(server, offline):
    params = SamplingParams(max_tokens=30, seed=0, logprobs=3, ignore_eos=True)
    [result] = offline.chat(HELLO, params)
    output = result.outputs[0]
    chosen = [
        top[token].logprob for top, token in zip(output.logprobs, output.token_ids, strict=True)
    ]
    options = {"max_tokens": 30, "seed": 0}

    reply = server.chat(**options, logprobs=True, top_logprobs=3, extra_body={"ignore_eos": True})
    content = reply.choices[0].logprobs.content
    assert [each.logprob for each in content] == chosen
    spelled = (bytes(each.bytes) for each in content if each.token not in ("<s>", "</s>"))
    assert b"".join(spelled).decode(errors="replace") == output.text
    for each, top in zip(content, output.logprobs, strict=True):
        best = sorted((entry.logprob for entry in top.values()), reverse=True)[:3]
        assert [entry.logprob for entry in each.top_logprobs] == best

    older = server.complete(result.prompt_token_ids, **options, logprobs=3).choices[0].logprobs
    assert (older.tokens, older.token_logprobs) == ([each.token for each in content], chosen)
    assert [len(top) for top in older.top_logprobs] == [len(top) for top in output.logprobs]
    assert older.text_offset[0] == 0 < older.text_offset[-1]


def test_usage_and_metrics_count_cached_tokens(server):
    names = "prompt_tokens_total", "cached_prompt_tokens_total", "generation_tokens_total"
    names += ("time_to_first_token_seconds_count", "completions_total")
    before, prefix = list(map(server.metric, names)), random_tokens(100)
    usages = [server.complete([*prefix, last], max_tokens=2).usage for last in (1, 2)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 96]
    growth = [server.metric(name) - was for name, was in zip(names, before, strict=True)]
    assert growth == [202, 96, 4, 2, 2]


def test_tokens_that_share_a_text_keep_their_own_logprobs(tmp_path):
    letters = [chr(code) for code in range(33, 127)]
    pieces = [*letters, *(f"<0x{code:02X}>" for code in range(33, 195))]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(["<s>", "</s>"])  # The last three ids have no text at all.
    write_checkpoint(tmp_path, max_position_embeddings=100_000)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    options = {"max_tokens": 60, "seed": 0, "logprobs": 20}
    with load(tmp_path) as llm:
        [output] = llm.generate("A", SamplingParams(**options, ignore_eos=True))[0].outputs
    with serving(tmp_path) as server:
        reply = server.complete("A", **options).choices[0].logprobs

    shared = 0
    for top, expected in zip(reply.top_logprobs, output.logprobs, strict=True):
        assert sorted(top.values()) == sorted(each.logprob for each in expected.values())
        for id_, letter in enumerate(letters):
            if {id_, id_ + len(letters)} <= expected.keys():
                pair = expected[id_].logprob, expected[id_ + len(letters)].logprob
                assert (top[letter], top[f"bytes:\\x{ord(letter):02x}"]) == (max(pair), min(pair))
                shared += 1
    assert shared > 10
    chosen = [top[name] for top, name in zip(reply.top_logprobs, reply.tokens, strict=True)]
    assert chosen == reply.token_logprobs


def test_sampling_fields_that_are_left_out_stay_unset(server, monkeypatch):
    given, new_request = [], server.llm.new_request

    def spy(prompt, params, *rest):
        given.append(params)
        return new_request(prompt, params, *rest)

    monkeypatch.setattr(server.llm, "new_request", spy)
    server.chat(max_tokens=1, temperature=None)
    server.complete("a", max_tokens=1, ignore_eos=False, temperature=1, seed=-1)
    assert given == [
        SamplingParams(max_tokens=1),
        SamplingParams(max_tokens=1, temperature=1, seed=-1),
    ]
    assert given[0].temperature is given[0].top_k is None


def test_an_image(vision_folder, seeing):
    one, other = (asking("What is", image_part(picture(24, 16, seed)), "?") for seed in (0, 1))
    with load(vision_folder) as llm:
        results = llm.chat([one, other], SamplingParams(max_tokens=8, temperature=0, logprobs=0))
    assert results[0].outputs != results[1].outputs
    for messages, result in zip((one, other), results, strict=True):
        choice = seeing.chat(messages, max_tokens=8, temperature=0, logprobs=True).choices[0]
        assert choice.message.content == result.outputs[0].text
        total = sum(each.logprob for each in choice.logprobs.content)
        assert total == result.outputs[0].cumulative_logprob
    link = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{seeing.port}/health"}}
    with pytest.raises(openai.BadRequestError, match="must be a data URL"):
        seeing.chat(asking(link))


def test_text_does_not_wait_for_images(seeing, monkeypatch):
    entered, release, prepare = threading.Semaphore(0), threading.Event(), seeing.llm.prepare_chat

    def slowly(messages, *rest, **more):
        if messages != HELLO:
            entered.release()
            release.wait(30)
        return prepare(messages, *rest, **more)

    monkeypatch.setattr(seeing.llm, "prepare_chat", slowly)
    asked = asking(image_part(picture(8, 8)))
    with ThreadPoolExecutor(40) as clients:  # More than the threads that check text.
        slow = [clients.submit(seeing.chat, asked, max_tokens=1) for _ in range(40)]
        try:
            assert entered.acquire(timeout=30)
            for _ in range(5):
                assert seeing.chat(max_tokens=1).choices
            assert not entered.acquire(blocking=False)
        finally:
            release.set()
        assert all(future.result().choices for future in slow)


def test_large_images_are_scaled_down(seeing, monkeypatch):
    monkeypatch.setattr("braze.server.limits.MAX_IMAGE_PIXELS", 24 * 16)
    small, large = (asking(image_part(picture(24 * n, 16 * n))) for n in (1, 4))
    usages = [seeing.chat(each, max_tokens=1).usage.prompt_tokens for each in (small, large)]
    assert usages[0] == usages[1]
    part = image_part(picture(8, 8))
    part["image_url"]["detail"] = "low"
    with pytest.raises(openai.BadRequestError, match="detail"):
        seeing.chat(asking(part))


def test_a_top_p_of_0_is_greedy(server):
    answers = [
        server.chat(max_tokens=6, **each).choices for each in ({"top_p": 0}, {"temperature": 0})
    ]
    assert answers[0] == answers[1]


def test_an_image_is_the_same_in_every_wire_format(seeing):
    part, options = image_part(picture(24, 16)), {"extra_body": {"seed": 0}, "model": NAME}
    url = part["image_url"]["url"]
    expected = seeing.chat(asking("What is", part), max_tokens=8, seed=0)
    content = [{"type": "input_text", "text": "What is"}, {"type": "input_image", "image_url": url}]
    items = [{"role": "user", "content": content}]
    response = seeing.client.responses.create(input=items, max_output_tokens=8, **options)
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    messages = asking("What is", {"type": "image", "source": source})
    message = seeing.anthropic.messages.create(messages=messages, max_tokens=8, **options)
    assert response.output_text == message.content[0].text == expected.choices[0].message.content
    count = seeing.anthropic.messages.count_tokens(model=NAME, messages=messages)
    assert count.input_tokens == expected.usage.prompt_tokens
