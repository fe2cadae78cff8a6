"""Unmodified models from transformers match eager PyTorch."""

import copy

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

pytestmark = pytest.mark.model


@pytest.fixture(autouse=True)
def _inference():
    with torch.inference_mode():
        yield


def load(kind, name):
    with torch.inference_mode(False):
        return kind.from_pretrained(name, dtype=torch.float32)


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.fixture(scope="module")
def encoder():
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    inputs = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    return load(transformers.AutoModel, ENCODER), dict(inputs)


def test_minilm(encoder):
    model, inputs = encoder
    for _ in range(3):
        with braze.fuse() as report:
            result = model(**inputs)
        assert_near(result.to_tuple(), model(**inputs).to_tuple())
    assert report.fused["matmul", ("linear", "gelu")] == 6
    assert report.fused["attention", ("scaled_dot_product_attention",)] == 6


def test_minilm_under_torch_compile(encoder):
    model, inputs = encoder
    with braze.runtime.profile() as times:
        result = torch.compile(model, backend="braze")(**inputs)
    assert_near(result.to_tuple(), model(**inputs).to_tuple())
    assert {"linear", "fused"} <= set(times)


def test_minilm_keeps_its_embeddings_in_int8(encoder):
    model, inputs = encoder
    quantised = braze.fuse(braze.quantize(copy.deepcopy(model), "int8"))
    weights = inputs["attention_mask"][..., None]
    ours, exact = ((x(**inputs).last_hidden_state * weights).sum(1) for x in (quantised, model))
    assert torch.cosine_similarity(ours, exact).mean() >= 0.999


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


@pytest.mark.parametrize("name", ["google/vit-base-patch16-224", "microsoft/resnet-50"])
def test_image_classifiers(name):
    model = load(transformers.AutoModelForImageClassification, name)
    pixels = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with settings.override(fusion_min_elements=None), braze.fuse() as report:
        result = model(pixels).logits
    assert_near(result, model(pixels).logits)
    assert report.fused_ops > 10
