"""`AsyncLLM`, held to `LLM`."""

import asyncio
import gc
import os
import threading

import pytest

from braze import LLM, AsyncLLM, SamplingParams, settings
from braze.errors import ArgumentError, MissingFileError, NumericalError, StateError
from braze.llm.engine.sequence import Sequence
from tests.llm.checkpoints import write_checkpoint

GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True, seed=0)
HELLO = [{"role": "user", "content": "Héllo"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=100_000)


@pytest.fixture(scope="module")
def llm(folder):
    with settings.override(compute_units=1), LLM(folder, quantization="none") as llm:
        yield llm


@pytest.fixture
def run(llm):
    """Runs `main(async_llm)`. The deadline only turns a hang into a failure."""

    async def run(main):
        async with asyncio.timeout(60), AsyncLLM(llm) as async_llm:
            return await main(async_llm)

    return lambda main: asyncio.run(run(main))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def test_generate_chat_and_stream_give_what_llm_gives(run, llm):
    async def main(model):
        stream = model.stream(HELLO, GREEDY)
        pieces = [piece async for piece in stream]
        calls = model.generate(["a", "bc"], GREEDY), model.chat(HELLO, GREEDY), model.generate([])
        return pieces, stream.result(), *await asyncio.gather(*calls)

    pieces, streamed, generated, chatted, nothing = run(main)
    assert (generated, nothing) == (llm.generate(["a", "bc"], GREEDY), [])
    assert chatted == [streamed] == llm.chat(HELLO, GREEDY)
    assert len(pieces) > 1
    assert "".join(pieces) == streamed.outputs[0].text


def test_a_call_takes_its_arguments_as_they_are_at_once(run, llm):
    async def main(model):
        params, tokens = GREEDY.clone(), [5, 6]
        messages = [{"role": "user", "content": [{"type": "text", "text": "Héllo"}]}]
        stream = model.stream(messages, params)
        calls = (
            model.chat([messages], [params]),
            model.generate({"prompt_token_ids": tokens}, params),
        )
        params.max_tokens, tokens[0], messages[0]["content"][0]["text"] = 1, 7, "Other"
        messages.append({"role": "assistant", "content": ""})
        return "".join([piece async for piece in stream]), *await asyncio.gather(*calls)

    text, chatted, generated = run(main)
    assert (chatted, text) == (llm.chat(HELLO, GREEDY), chatted[0].outputs[0].text)
    assert generated == llm.generate({"prompt_token_ids": [5, 6]}, GREEDY)


def test_tasks_share_a_batch_and_a_cancelled_one_frees_its_request(run, llm):
    async def drain(stream):
        async for _ in stream:
            pass

    async def dawdle(stream):
        await anext(stream)
        await asyncio.Event().wait()

    async def main(model):
        streams = model.stream("b", ENDLESS), model.stream("b", ENDLESS)
        calls = model.generate("a", ENDLESS), model.chat(HELLO, ENDLESS)
        tasks = list(map(asyncio.create_task, (dawdle(streams[0]), *calls, drain(streams[1]))))
        for left in (4, 3, 2, 1):
            await until(lambda: llm.engine.stats().running == left)  # noqa: B023
            assert await model.generate("c", GREEDY) == expected
            assert tasks.pop().cancel()
        await until(lambda: not llm.engine.queued)

    expected = llm.generate("c", GREEDY)
    run(main)
    assert llm.engine.stats().cache_usage == 0


def test_leaving_or_closing_a_stream_ends_its_request(run, llm):
    async def main(model):
        async for _ in model.stream("a", ENDLESS):
            break
        await until(lambda: not llm.engine.queued)
        stream = model.stream("a", ENDLESS)
        await anext(stream)
        await stream.aclose()
        return stream.result().outputs[0].finish_reason

    assert run(main) == "abort"


def test_the_event_loop_neither_loads_nor_tokenises_nor_steps(folder, llm, monkeypatch):
    threads = {}

    def watch(owner, name):
        method = getattr(owner, name)

        def watched(*arguments, **options):
            threads.setdefault(name, set()).add(threading.current_thread())
            return method(*arguments, **options)

        monkeypatch.setattr(owner, name, watched)

    for owner, name in (LLM, "__init__"), (LLM, "prepare_prompt"), (type(llm.engine), "step"):
        watch(owner, name)
    with settings.override(quantization="none"):
        model = AsyncLLM(folder)
    results = [asyncio.run(model.generate("a", GREEDY)) for _ in range(2)]  # on two loops
    own = asyncio.run(model.loaded())
    asyncio.run(model.close())
    assert len(threads) == 3
    assert threading.current_thread() not in set().union(*threads.values())
    assert results == [llm.generate("a", GREEDY)] * 2
    with pytest.raises(StateError, match="closed"):
        own.generate("a")


def test_an_error_reaches_only_its_own_task(run, llm, monkeypatch):
    def apply(sequence, end, result):
        result.is_finite = sequence.prompt_length != 4
        sound(sequence, end, result)

    async def main(model):
        calls = [model.generate(each, GREEDY) for each in (["a", ""], "bad", "a")]
        return await asyncio.gather(*calls, anext(model.stream("bad")), return_exceptions=True)

    sound = Sequence.apply
    monkeypatch.setattr(Sequence, "apply", apply)
    refused, failed, good, streamed = run(main)
    assert repr(refused) == repr(ArgumentError("prompt 1: the prompt is empty"))
    assert type(failed) is type(streamed) is NumericalError
    assert good == llm.generate("a", GREEDY)


@pytest.mark.parametrize("message", ["has been closed", "the engine failed: ZeroDivisionError"])
def test_no_call_waits_for_an_engine_that_has_ended(run, llm, monkeypatch, message):
    async def main(model):
        task = asyncio.create_task(model.generate("a", ENDLESS))
        await until(lambda: llm.engine.queued)
        if "closed" in message:
            await model.close()
        else:
            monkeypatch.setattr(llm.engine, "step", lambda: 1 / 0)
        for call in task, model.generate("a"):
            with pytest.raises(StateError, match=message):
                await call

    run(main)


def test_a_model_that_does_not_load_and_a_forked_child_get_errors(llm, monkeypatch):
    model = AsyncLLM("absent/folder/")
    for call in model.__aenter__(), model.generate("a"):
        with pytest.raises(MissingFileError, match="absent"):
            asyncio.run(call)
    with pytest.raises(ArgumentError, match="device cannot be given"):
        AsyncLLM(llm, device="cpu")
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(StateError, match="fork"):
        asyncio.run(model.generate("a"))


def test_dropping_it_ends_its_threads(llm):
    before, model = set(threading.enumerate()), AsyncLLM(llm)
    asyncio.run(model.loaded())
    threads = set(threading.enumerate()) - before
    del model
    gc.collect()
    for thread in threads:
        thread.join(30)
    assert [thread.is_alive() for thread in threads] == [False, False]
