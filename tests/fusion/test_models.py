"""Unmodified models from transformers match eager PyTorch."""

import copy
import functools

import pytest
import torch
import transformers

import braze
from braze import settings

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A kernel that reads its input once is faster than three kernels that each read it.",
    "The river froze early that year, and the ferry stayed tied up until the middle of March.",
    "Please bring the spare keys.",
]
WIDTH, INNER, HEADS, VOCABULARY = 96, 168, 6, 261
ENCODER_SIZES = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": 2}
# Batches and lengths. One that comes again is replayed, on other values and with other padding.
SIZES = [(3, 21), (3, 21), (2, 37), (3, 21), (2, 37)]
TRANSFORMER_BUILDERS = {"matmul", "attention", "reduction"}


@pytest.fixture(autouse=True)
def _inference():
    with torch.inference_mode():
        yield


def load(kind, name):
    with torch.inference_mode(False):
        return kind.from_pretrained(name, dtype=torch.float32)


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def tiny(kind, config):
    """Biases, gains and statistics are random too, or a kernel could ignore them and pass."""
    torch.manual_seed(0)
    with torch.inference_mode(False):
        model = kind(config).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor), alpha=0.05)
    return model


def padded_text(batch, length, on_left=False):
    mask = torch.arange(length) < torch.randint(length // 2, length, (batch, 1))
    mask[0] = True
    mask = mask.flip(1) if on_left else mask
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape), "attention_mask": mask.long()}


def picture(batch, length):
    return {"pixel_values": torch.randn(batch, 3, length, 32)}


def outputs(model, inputs):
    return model(**inputs).to_tuple()


def generated(model, inputs):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    result = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    return result.sequences, result.logits


def check_calls(model, call, make_inputs, builders):
    """Results are compared at the end, so that a later call would be seen to overwrite one."""
    fused, results = braze.fuse(model), []
    inputs = [make_inputs(*size) for size in SIZES]
    for number, each in enumerate(inputs):
        with braze.fuse() as report:
            results.append(call(fused, each))
        assert builders <= {builder for builder, _ in report.fused}, str(report)
        assert SIZES[number] not in SIZES[:number] or report.plans_built == 0
    assert_near(results, [call(model, each) for each in inputs])


def test_bert():
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, intermediate_size=INNER, **ENCODER_SIZES
    )
    check_calls(tiny(transformers.BertModel, config), outputs, padded_text, TRANSFORMER_BUILDERS)


def test_dinov2():
    config = transformers.Dinov2Config(image_size=32, patch_size=4, mlp_ratio=2, **ENCODER_SIZES)
    model = tiny(transformers.Dinov2Model, config)
    check_calls(model, outputs, picture, {"convolution", *TRANSFORMER_BUILDERS})


def test_resnet():
    config = transformers.ResNetConfig(
        embedding_size=24, hidden_sizes=[WIDTH, INNER], depths=[2, 1]
    )
    check_calls(tiny(transformers.ResNetModel, config), outputs, picture, {"convolution"})


def test_gpt2_generates():
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=WIDTH, n_inner=INNER, n_head=HEADS, n_layer=2
    )
    config.bos_token_id = config.eos_token_id = 1
    model = tiny(transformers.GPT2LMHeadModel, config)
    prompts = functools.partial(padded_text, on_left=True)
    check_calls(model, generated, prompts, {"matmul", "reduction", "elementwise"})


def test_t5_generates():
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=WIDTH, d_kv=16, d_ff=INNER, num_heads=HEADS, num_layers=2
    )
    config.decoder_start_token_id = 0
    model = tiny(transformers.T5ForConditionalGeneration, config)
    check_calls(model, generated, padded_text, {"matmul", "reduction", "elementwise"})


def test_whisper_generates():
    sizes = {"layers": 2, "attention_heads": HEADS, "ffn_dim": INNER}
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY,
        d_model=WIDTH,
        num_mel_bins=10,
        max_source_positions=23,
        begin_suppress_tokens=None,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
        decoder_start_token_id=1,
        **{f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in sizes.items()},
    )

    def sound(batch, length):
        """Sound is always padded to one length, so it is the text before that changes."""
        before = torch.randint(3, VOCABULARY, (batch, length))
        return {"input_features": torch.randn(batch, 10, 46), "decoder_input_ids": before}

    model = tiny(transformers.WhisperForConditionalGeneration, config)
    check_calls(model, generated, sound, TRANSFORMER_BUILDERS)


@pytest.fixture(scope="module")
def encoder():
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    return load(transformers.AutoModel, ENCODER), dict(inputs)


@pytest.mark.model
def test_minilm(encoder):
    model, inputs = encoder
    for _ in range(3):
        with braze.fuse() as report:
            result = model(**inputs)
        assert_near(result.to_tuple(), model(**inputs).to_tuple())
    assert report.fused["matmul", ("linear", "gelu")] == 6
    assert report.fused["attention", ("scaled_dot_product_attention",)] == 6


@pytest.mark.model
def test_minilm_under_torch_compile(encoder):
    model, inputs = encoder
    with braze.runtime.profile() as times:
        result = torch.compile(model, backend="braze")(**inputs)
    assert_near(result.to_tuple(), model(**inputs).to_tuple())
    assert {"linear", "fused"} <= set(times)


@pytest.mark.model
def test_minilm_keeps_its_embeddings_in_int8(encoder):
    model, inputs = encoder
    quantised = braze.fuse(copy.deepcopy(model), quantization="int8")
    weights = inputs["attention_mask"][..., None]
    ours, exact = ((x(**inputs).last_hidden_state * weights).sum(1) for x in (quantised, model))
    assert torch.cosine_similarity(ours, exact).mean() >= 0.999


@pytest.mark.model
def test_smollm2_generates_with_its_cache():
    model = load(transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct")
    prompt = torch.arange(1000, 1020)[None]
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    with braze.fuse() as report:
        result = model.generate(prompt, **options)
    expected = model.generate(prompt, **options)
    assert torch.equal(result.sequences, expected.sequences)
    assert_near(result.logits, expected.logits)
    assert report.fused_ops > 3000


@pytest.mark.model
@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_image_classifiers(name):
    model = load(transformers.AutoModelForImageClassification, name)
    pixels = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with settings.override(fusion_min_elements=None), braze.fuse() as report:
        result = model(pixels).logits
    assert_near(result, model(pixels).logits)
    assert report.fused_ops > 10
