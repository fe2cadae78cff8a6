"""Models in GGUF files against transformers, and their tensors against the `gguf` package."""

import subprocess
import sys
import warnings

import gguf
import numpy as np
import pytest
import torch

from braze import LLM, SamplingParams, ops
from braze.errors import ArgumentError, BrazeWarning, MissingFileError, ModelError
from braze.llm import models
from braze.llm.sources.gguf.architectures import ARCHITECTURES
from braze.llm.sources.gguf.types import MIXES, TENSOR_TYPES
from braze.llm.sources.hub import locate
from braze.llm.sources.source import open_source
from tests.llm import converted
from tests.llm.checkpoints import mean_kl, oracle_logits, random_tokens
from tests.llm.families import WINDOW, asking, image_part, picture
from tests.llm.gguf_files import FAMILIES, Type, family, interleave, small_llama

TOKENS = random_tokens(7 * WINDOW)
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr("braze.errors._warned", set())


def logits(path, **options):
    with warnings.catch_warnings(action="error"), LLM(path, device="cpu", **options) as llm:
        return llm.logits(TOKENS)


def config_of(path):
    return models.read_config(open_source(path))[1]


def test_every_family_is_covered():
    cases = {**FAMILIES, **converted.CASES}
    tested = {models.FAMILIES.get(kind) for kind, *_ in cases.values()} - {None}
    assert tested == set(models.FAMILIES.values())
    assert {name.partition(",")[0] for name in cases} - {"mistral", "mixtral"} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(tmp_path, name):
    file, oracle = family(tmp_path / "folder", name)
    actual = logits(file.write(tmp_path / "model.gguf"), quantization="none")
    torch.testing.assert_close(actual, oracle_logits(oracle, TOKENS), atol=0.01, rtol=0)


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_a_mix_of_types_keeps_its_codes(tmp_path, name):
    (file, _), (widened, _) = (family(tmp_path / "folder", name) for _ in range(2))
    for stored, tensor in list(file.tensors.items()):
        if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and "gate_inp" not in stored:
            kind = Type.Q8_0 if "attn_v" in stored else Type.Q4_0
            widened.tensors[stored] = file.quantize(stored, kind)
    expected = logits(widened.write(tmp_path / "widened.gguf"), quantization="none")
    path = file.write(tmp_path / "model.gguf")
    torch.testing.assert_close(logits(path, quantization="none"), expected, atol=1e-4, rtol=0)
    with LLM(path, device="cpu") as llm:
        assert llm.quantization == "Q4_0"
        assert mean_kl(expected, llm.logits(TOKENS)) < 0.01


def test_a_float_file_is_quantised_as_its_folder_is(tmp_path, folder):
    assert logits(small_llama().write(tmp_path / "model.gguf")).equal(logits(folder))


def test_a_blob_answers_as_its_folder_does_and_refuses_images(tmp_path, llm):
    path = small_llama().write(tmp_path / "sha256-0a1b")
    messages, params = asking("Hi</s> é"), SamplingParams(temperature=0, max_tokens=8)
    [expected] = llm.chat(messages, params)
    with LLM(str(path), quantization="none", device="cpu") as ours:
        [actual] = ours.chat(messages, params)
        with pytest.raises(ArgumentError, match="takes only text"):
            ours.chat(asking(image_part(picture(8, 8))))
    assert actual.prompt_token_ids == expected.prompt_token_ids
    assert actual.outputs[0].text == expected.outputs[0].text


def test_the_tables_of_types_are_the_packages():
    widens = {Type.F32, Type.F16, *gguf.quants._type_traits}
    assert {
        each.value: (each.name, *gguf.GGML_QUANT_SIZES[each]) for each in widens
    } == TENSOR_TYPES
    assert all(gguf.LlamaFileType(n).name == f"MOSTLY_{name}" for n, name in MIXES.items())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Some random scales are not finite.
@pytest.mark.parametrize("kind", TENSOR_TYPES.values(), ids=lambda kind: kind.name)
def test_any_part_of_a_permuted_tensor_of_each_type(tmp_path, kind):
    file = small_llama(hidden_size=512, num_attention_heads=4, num_hidden_layers=1)
    blocks = np.random.default_rng(0).integers(256, size=(64, kind.nbytes(512)), dtype=np.uint8)
    expected = torch.tensor(gguf.dequantize(blocks, Type[kind.name])).float()[5:43, 256:]
    file.tensors["blk.0.attn_q.weight"] = interleave(blocks, 16)
    file.types["blk.0.attn_q.weight"] = Type[kind.name]
    source = open_source(file.write(tmp_path / "model.gguf"))
    with warnings.catch_warnings(record=True, action="always") as said:
        checkpoint, _ = source.checkpoint(()), source.checkpoint(())
    keeps_codes = kind.name in ops.GGUF_FORMATS
    is_widened = kind.is_quantized and not keeps_codes
    assert [kind.name in str(each.message) for each in said] == [True] * is_widened
    assert checkpoint.scheme == (kind.name if kind.is_quantized else None)

    request = QUERY, (64, 512), [range(5, 43), range(256, 512)]
    matrix, is_ordinary = checkpoint.read_matrix(*request), expected.abs() < 1e30
    assert isinstance(matrix, ops.QuantizedMatrix) == keeps_codes
    for actual in (checkpoint.read(*request), matrix.dequantize() if keeps_codes else matrix):
        torch.testing.assert_close(actual.float()[is_ordinary], expected[is_ordinary])


def test_a_type_with_no_kernel_runs_in_int8(tmp_path):
    file, widened = (small_llama(intermediate_size=256) for _ in range(2))
    widened.tensors["blk.1.ffn_down.weight"] = file.quantize("blk.1.ffn_down.weight", Type.TQ2_0)
    with pytest.warns(BrazeWarning, match=r"TQ2_0.*int8"):
        llm = LLM(file.write(tmp_path / "model.gguf"), device="cpu")
    with llm:
        assert llm.logits(TOKENS).equal(logits(widened.write(tmp_path / "widened.gguf")))


def test_part_of_a_stack_of_experts(tmp_path):
    file, _ = family(tmp_path / "folder", "mixtral")
    expected = torch.tensor(file.quantize("blk.1.ffn_up_exps.weight", Type.Q5_0))[1:4, 7:90, 32:]
    checkpoint = open_source(file.write(tmp_path / "model.gguf")).checkpoint(())
    runs = range(1, 4), range(7, 90), range(32, 96)
    request = "model.layers.1.mlp.experts.up_proj", (5, 168, 96), runs
    assert checkpoint.read(*request).equal(expected)
    assert checkpoint.read_matrix(*request).dequantize().equal(expected.flatten(0, 1))


def test_a_split_model_loads_from_any_part_or_its_folder(tmp_path, llm):
    small_llama().write(tmp_path / "model.gguf", split_max_tensors=8, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 4
    assert logits(parts[2], quantization="none").equal(llm.logits(TOKENS))
    (tmp_path / "link").symlink_to(parts[1])
    assert {open_source(locate(each)).path for each in (*tmp_path.iterdir(), tmp_path)} == {
        parts[0]
    }

    parts[3].write_bytes(parts[2].read_bytes())
    with pytest.raises(ModelError, match=r"00004-of-00004.*part 4 of 4"):
        LLM(parts[0])
    parts[3].unlink()
    with pytest.raises(MissingFileError, match=r"00004-of-00004\.gguf is missing"):
        LLM(parts[0])
    with pytest.raises(ModelError, match="one of 4 parts"):
        LLM(parts[0].rename(tmp_path / "renamed.gguf"))


def test_a_folder_of_several_models_names_them(tmp_path):
    for name in ("a-Q4_0.gguf", "a-Q8_0.gguf", "mmproj-F16.gguf"):
        (tmp_path / name).touch()
    with pytest.raises(MissingFileError, match=r"one of a-Q4_0\.gguf, a-Q8_0\.gguf$"):
        LLM(tmp_path)


def test_sampling_defaults(tmp_path):
    file = small_llama()
    given = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "penalty_repeat": 1.1}
    file.metadata |= {f"general.sampling.{key}": value for key, value in given.items()}
    defaults = open_source(file.write(tmp_path / "model.gguf")).sampling_defaults()
    assert defaults == {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.1}


def test_other_spellings_of_settings(tmp_path):
    file = small_llama()
    file.metadata |= {
        "llama.attention.head_count_kv": [2, 2],
        "llama.rope.scale_linear": 4.0,
        "llama.attention.sliding_window": 9,
        "llama.attention.causal": True,
        "llama.expert_count": 0,
        "llama.expert_used_count": 0,
    }
    config = config_of(file.write(tmp_path / "model.gguf"))
    assert (config.num_key_value_heads, config.window(0)) == (2, 9)
    assert (config.rope.rope_type, config.rope.factor) == ("linear", 4)


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("general.type", "adapter", "general.type is 'adapter'"),
        ("general.sampling.top_p", 7.0, "top_p"),
        ("llama.attention.causal", False, "causal is False"),
        ("llama.attention.scale", 0.5, "attention.scale is 0.5"),
        ("llama.attention.rope_pattern", [True, False], "rope_pattern is an array of 2"),
        ("prism.hadamard.version", 1, "prism.hadamard.version"),
        ("llama.nextn_predict_layers", 2, "nextn_predict_layers is 2"),
        ("llama.not_invented_yet", 1, "not_invented_yet is 1"),
        ("llama.rope.dimension_count", 8, "dimension_count is 8"),
        ("llama.rope.scaling.type", "longrope", "longrope"),
        ("llama.attention.head_count_kv", [2, 1], "head_count_kv must be an integer"),
        ("llama.attention.head_count_kv", 3, r"attn_k.weight has shape \[32, 96\]"),
        ("llama.attention.head_count", 0, "head_count is 0"),
        ("llama.attention.key_length", 2**20, "columns for 6 heads of 1048576"),
        ("llama.embedding_length", 2**20, "token_embd.weight has shape"),
        ("llama.block_count", 1, "block_count is 1"),
        ("llama.block_count", 2**30, "tensors for 2 layers"),
        ("llama.context_length", 2**30, "context_length is 1073741824"),
        ("llama.context_length", None, "context_length is missing"),
        ("tokenizer.ggml.model", "t5", "unknown tokenizer 't5'"),
        ("tokenizer.ggml.pre", "kimi-k2", "unknown pre-tokenizer 'kimi-k2'"),
        ("tokenizer.ggml.token_type", [1], "array of 261 numbers"),
        ("tokenizer.ggml.bos_token_id", 999, "bos_token_id"),
        ("tokenizer.ggml.tokens", ["a", "a"], "'a' twice"),
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(tmp_path, key, value, reason):
    file = small_llama()
    file.metadata[key] = value
    with pytest.raises(ModelError, match=rf"model\.gguf: .*{reason}"):
        LLM(file.write(tmp_path / "model.gguf"), quantization="none")


def test_an_unknown_architecture_tensor_or_type_is_refused_by_name(tmp_path):
    file, path = small_llama(), tmp_path / "model.gguf"
    file.tensors["blk.0.attn_q_norm.weight"] = np.ones(16, np.float32)
    with pytest.raises(ModelError, match=r"model\.gguf: .*blk\.0\.attn_q_norm"):
        LLM(file.write(path))
    file.architecture = "mamba"
    with pytest.raises(ModelError, match=r"model\.gguf: unknown architecture 'mamba'"):
        LLM(file.write(path))
    file.tensors["output_norm.weight"] = np.ones(96, np.int32)
    with pytest.raises(ModelError, match=r"model\.gguf: .*stored as I32"):
        LLM(file.write(path))


def test_a_file_with_kernels_for_its_types_does_not_import_the_package(tmp_path):
    file = small_llama()
    file.quantize("blk.0.attn_q.weight", Type.Q4_0)
    script = (
        "import sys, braze; braze.LLM(sys.argv[1], device='cpu'); sys.exit('gguf' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, file.write(tmp_path / "m.gguf")], check=True)


def test_a_granite_without_rotary_embedding_is_refused(tmp_path):
    file, _ = family(tmp_path / "folder", "granitemoe")
    file.metadata["granitemoe.rope.scaling.finetuned"] = False
    with pytest.raises(ModelError, match=r"rope\.scaling\.finetuned is false"):
        LLM(file.write(tmp_path / "model.gguf"), device="cpu")
