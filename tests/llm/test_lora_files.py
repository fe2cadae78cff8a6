"""Adapters that Braze cannot honour, or that are damaged, are refused by name."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from braze import LLM, BrazeError, LoRARequest, SamplingParams
from braze.errors import (
    ArgumentError,
    MissingFileError,
    ModelError,
    NumericalError,
    OutOfMemoryError,
)
from braze.llm.sources import adapter
from tests.llm.adapters import write_adapter
from tests.llm.checkpoints import edit_json
from tests.llm.families import write_family
from tests.llm.test_hub import NAME, hub  # noqa: F401

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LAYER = "base_model.model.model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def sound(tmp_path_factory, oracle):
    return write_adapter(tmp_path_factory.mktemp("lora"), oracle)


@pytest.fixture
def lora(sound, tmp_path):
    return LoRARequest("copy", 1, shutil.copytree(sound.lora_path, tmp_path / "copy"))


def assert_refused(llm, lora, message, kind=ModelError):
    with pytest.raises(kind, match=message) as caught:
        llm.generate(["a", "b"], lora_request=[None, lora])
    assert str(lora.lora_path) in str(caught.value)
    assert not llm.engine.queued


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [1], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"init_lora_weights": "olora"}, "init_lora_weights is 'olora'"),
        ({"layer_replication": [(0, 2), (0, 1)]}, "layer_replication"),
        ({"target_modules": ["lm_head"]}, r"lm_head\S* fits no layer"),
        ({"target_modules": ["embed_tokens"]}, r"embed_tokens\S* fits no layer"),
    ],
)
def test_what_peft_can_also_save(llm, oracle, tmp_path, options, message):
    assert_refused(llm, write_adapter(tmp_path, oracle, **options), message)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_experts_and_trained_biases(tmp_path):
    for name, options, message in (
        ("mixtral", {"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ("qwen2", {"bias": "all"}, r"\.bias fits no layer"),
    ):
        base = write_family(tmp_path / name, name)
        lora = write_adapter(tmp_path / "lora", base, target_modules=["q_proj"], **options)
        with LLM(tmp_path / name, quantization="none", device="cpu") as llm:
            assert_refused(llm, lora, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "ADALORA"}, "peft_type is 'ADALORA'"),
        ({"use_next_years_variant": True}, "use_next_years_variant"),
        ({"target_modules": "a{99999999999999999999}"}, "cannot be compiled"),
        ({"rank_pattern": {"(" * 3000: 1}}, "cannot be compiled"),
        ({"r": 6}, r"has shape \[5, 168\], but .* \[6, 168\]"),
        ({"r": 0}, "r is 0"),
        ({"lora_alpha": None}, "lora_alpha is None"),
        ({"lora_alpha": 1e300}, "NaN or infinity"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern"),
        ({"target_modules": ["q_proj"]}, "down_proj, which adapter_config.json does not target"),
        ({"layers_to_transform": [0], "target_modules": ["down_proj"]}, "does not target"),
    ],
)
def test_a_config_that_does_not_fit(llm, lora, changes, message):
    edit_json(lora.lora_path / CONFIG, **changes)
    assert_refused(llm, lora, message)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{LAYER}.lora_B.weight", None, "lacks .*up_proj.lora_B"),
        (f"{LAYER}.lora_B.weight", torch.ones(167, 5), r"has shape \[167, 5\]"),
        (f"{LAYER}.lora_A.weight", torch.ones(5, 96, dtype=torch.int8), "is I8"),
        (f"{LAYER}.lora_A.weight", torch.full((5, 96), torch.nan), "up_proj holds NaN"),
        (f"{LAYER}.lora_magnitude_vector", torch.ones(168), "lora_magnitude_vector fits no"),
        (f"{LAYER.replace('1', '2')}.lora_A.weight", torch.ones(5, 96), r"layers.2\S* fits no"),
    ],
)
def test_a_tensor_that_does_not_fit(llm, lora, sound, name, tensor, message):
    tensors = load_file(sound.lora_path / WEIGHTS) | {name: tensor}
    save_file({k: v for k, v in tensors.items() if v is not None}, lora.lora_path / WEIGHTS)
    assert_refused(llm, lora, f"{WEIGHTS}.*{message}")


@pytest.mark.parametrize("file", [CONFIG, WEIGHTS])
def test_damaged_files(llm, lora, file):
    path, draw = lora.lora_path / file, random.Random(0).randrange
    data = path.read_bytes()
    for size in (0, 5, len(data) // 2, len(data) - 2):
        path.write_bytes(data[:size])
        assert_refused(llm, lora, file)
    refused = 0
    for _ in range(100):
        place = draw(min(len(data), 3000))
        path.write_bytes(data[:place] + bytes([draw(32, 127)]) + data[place + 1 :])
        try:
            llm.load_adapter(lora)
        except ModelError as error:
            refused += file in str(error)
    assert refused > 30
    path.rename(path.with_suffix(".bin"))
    assert_refused(llm, lora, f"{file} is missing", MissingFileError)


def test_an_adapter_larger_than_free_memory(llm, lora, monkeypatch):
    monkeypatch.setattr(adapter, "free_bytes", lambda _: 1000)
    assert_refused(llm, lora, "needs 0.1 MB", OutOfMemoryError)


def test_wrong_arguments(llm, sound, tmp_path):
    with pytest.raises(ArgumentError, match="1 LoRARequests were given for 2 prompts"):
        llm.generate(["a", "b"], lora_request=[sound])
    with pytest.raises(BrazeError, match="must be a LoRARequest"):
        llm.generate("a", lora_request=str(sound.lora_path))
    with pytest.raises(BrazeError, match="lora_path must be"):
        LoRARequest("name", 1, "")
    assert_refused(llm, LoRARequest("", 1, tmp_path / "no"), "no adapter folder", MissingFileError)


def test_an_adapter_on_the_hub_is_fetched_once(llm, sound, hub):  # noqa: F811
    shutil.copytree(sound.lora_path, hub.folder, dirs_exist_ok=True)
    hub.commit()
    assert llm.load_adapter(LoRARequest("", 1, NAME)) is llm.load_adapter(sound)
    assert hub.sent == {CONFIG, WEIGHTS}
    hub.requests.clear()
    assert llm.generate("a", lora_request=LoRARequest("", 1, NAME))
    assert not hub.requests
    assert_refused(llm, LoRARequest("", 1, "org/absent"), "could not be fetched", MissingFileError)


def test_a_folder_that_goes_is_not_looked_for_on_the_hub(folder, sound, hub, monkeypatch):  # noqa: F811
    shutil.copytree(sound.lora_path, hub.folder, dirs_exist_ok=True)
    hub.commit()
    monkeypatch.chdir(hub.folder.parent)
    lora = LoRARequest("", 1, shutil.copytree(sound.lora_path, NAME))
    with LLM(folder, quantization="none", device="cpu") as llm:
        assert llm.load_adapter(lora)
        shutil.rmtree(NAME)
        assert_refused(llm, lora, "no adapter folder", MissingFileError)
    assert not hub.requests


@pytest.mark.parametrize(
    "path", ["~no-such-user/adapter", "/" + "long" * 100], ids=["user", "long"]
)
def test_a_path_that_the_system_refuses(llm, path):
    assert_refused(llm, LoRARequest("", 1, path), "adapter folder", MissingFileError)


def test_an_adapter_that_overflows_fails_only_its_own_request(llm, lora, plans):
    path = lora.lora_path / WEIGHTS
    save_file({name: each * 1e25 for name, each in load_file(path).items()}, path)
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    expected = llm.generate("neighbour", params)[0].outputs[0].text
    stream = llm.stream("neighbour", params)
    first = next(stream)
    with pytest.raises(NumericalError):
        llm.generate("a", lora_request=lora)
    assert any(len(plan.chunks) == 2 for plan in plans)
    assert first + "".join(stream) == expected
