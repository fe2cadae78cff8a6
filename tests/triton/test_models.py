"""Whole models on the Triton backend, against transformers and eager PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F

import braze
import braze.sparse as sp
from braze import settings
from braze.sparse.transformer import SparseTransformerBlock
from tests.llm.checkpoints import (
    load_oracle,
    mean_kl,
    oracle_logits,
    random_tokens,
    write_checkpoint,
)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::braze.errors.BrazeWarning")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


def names(launches):
    return {launch["name"].split("_")[0] for launch in launches}


def test_llama_gives_the_logits_and_tokens_of_transformers(folder, device, launches):
    oracle, prompt = load_oracle(folder), random_tokens(40)
    with braze.LLM(folder, quantization="none", device=device, max_model_len=128) as llm:
        logits = llm.logits(prompt).cpu()
        params = braze.SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
        [result] = llm.generate({"prompt_token_ids": prompt}, params)  # The last steps replay.
    tokens = list(result.outputs[0].token_ids)
    expected = oracle_logits(oracle, prompt + tokens)
    torch.testing.assert_close(logits, expected[:40], atol=0.02, rtol=0)  # The cache is float16.
    assert tokens == expected[39:-1].argmax(-1).tolist()
    assert names(launches) >= {"embedding", "linear", "rotary", "write", "attend", "sample"}


def test_int8_llama_is_close_to_transformers(folder, device):
    prompt = random_tokens(20)
    with braze.LLM(folder, quantization="int8", device=device, max_model_len=128) as llm:
        logits = llm.logits(prompt).cpu()
    assert mean_kl(oracle_logits(load_oracle(folder), prompt), logits) < 0.005


@torch.no_grad()
def test_sparse_block(device, launches):
    torch.manual_seed(0)
    coords = (torch.rand(2, 6, 6, 6) < 0.3).nonzero().int()
    features = torch.randn(len(coords), 32)
    block = torch.nn.Sequential(
        sp.SparseConv3d(32, 32, 3),
        sp.SparseGroupNorm(4, 32),
        sp.SparseSiLU(),
        SparseTransformerBlock(32, 2, attn_mode="windowed", window_size=4, shift_window=0),
        SparseTransformerBlock(32, 2, qk_rms_norm=True),
    )
    with settings.override(backend="reference"):
        expected = block(sp.SparseTensor(features, coords)).feats
    actual = copy.deepcopy(block).to(device)(
        sp.SparseTensor(features.to(device), coords.to(device))
    )
    torch.testing.assert_close(actual.feats.cpu(), expected, atol=1e-4, rtol=1e-4)
    assert names(launches) >= {"neighbour", "sparse", "group", "attend", "head", "linear"}


@torch.no_grad()
def test_fused_chain(device, launches):
    torch.manual_seed(0)
    x, weight, gain = (torch.randn(size).to(device) for size in ((3, 21, 70), (70, 70), (70,)))

    def chain():
        hidden = F.gelu(F.linear(x, weight) * 0.1) + x
        hidden = hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6) * gain
        return hidden.masked_fill(x > 1, -torch.inf).softmax(-1)

    for _ in range(3):  # A plan is made, then recorded, then repeated.
        with settings.override(fusion_min_elements=0), braze.fuse() as report:
            actual = chain()
        torch.testing.assert_close(actual, chain())
        assert report.fused_ops >= 10
    assert names(launches) == {"linear", "fused"}
