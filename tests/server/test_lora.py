"""Adapters as models."""

import openai
import pytest

from braze import LoRARequest, SamplingParams
from braze.errors import ModelError
from tests.llm.adapters import write_adapter
from tests.llm.checkpoints import edit_json, load_oracle
from tests.server.serving import HELLO, NAME, TEXT, assert_refused, serving


@pytest.fixture
def adapters(folder, tmp_path):
    base = load_oracle(folder)
    return [
        LoRARequest(name, 1, write_adapter(tmp_path / name, base, seed=seed).lora_path)
        for seed, name in enumerate(["sql", "org/poems"])
    ]


def test_a_request_picks_an_adapter_by_its_model(folder, offline, adapters, tmp_path, caplog):
    with serving(folder, adapters=adapters) as server:
        client, texts = server.client, set()
        cards = [(each.id, each.parent) for each in client.models.list()]
        assert cards == [(NAME, None), ("sql", NAME), ("org/poems", NAME)]
        assert client.models.retrieve("org/poems").parent == NAME
        assert str(tmp_path) not in server.send("/v1/models")[1]
        for (name, _), lora in zip(cards, [None, *adapters], strict=True):
            fields = {"max_tokens": 12, "temperature": 0}
            [expected] = offline.chat(HELLO, SamplingParams(**fields), lora_request=lora)
            reply = client.chat.completions.create(model=name, messages=HELLO, **fields)
            texts.add(text := reply.choices[0].message.content)
            assert (reply.model, text) == (name, expected.outputs[0].text)
            chunks = client.completions.create(model=name, prompt="a", stream=True)
            assert {chunk.model for chunk in chunks} == {name}
        assert len(texts) == 3
        with pytest.raises(openai.NotFoundError):
            client.completions.create(model=str(adapters[0].lora_path), prompt="a")

        (adapters[0].lora_path / "adapter_model.safetensors").unlink()
        reply = server.send(TEXT, {"model": "sql", "prompt": "a"})
        assert_refused(reply, 503, "the adapter 'sql' cannot be loaded")
        assert str(tmp_path) not in reply[1]
        assert "adapter_model.safetensors is missing" in caplog.text
        assert client.completions.create(model="org/poems", prompt="a").choices


def test_an_adapter_that_does_not_fit_stops_the_start(folder, adapters):
    edit_json(adapters[1].lora_path / "adapter_config.json", r=2)
    with pytest.raises(ModelError, match="has shape"), serving(folder, adapters=adapters):
        pass
