"""A checkpoint's own head for multi-token prediction, against transformers' layer for it."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from braze import LLM, runtime
from braze.errors import ModelError
from braze.llm.engine.speculation.mtp import MtpDrafter
from tests.llm.checkpoints import prompt_of
from tests.llm.families import write_family
from tests.llm.families_experts import EXPERT_FAMILIES
from tests.llm.families_hybrid import HYBRIDS
from tests.llm.test_speculation import EXACT, LONG, counting, drafting, plain

CASES = EXPERT_FAMILIES | HYBRIDS
MTP = {"method": "mtp", "num_speculative_tokens": 3}
# transformers' names for the head's own parts: as DeepSeek and GLM store them, and as Qwen does.
PARTS = {
    "enorm": ("enorm", "pre_fc_norm_embedding"),
    "hnorm": ("hnorm", "pre_fc_norm_hidden"),
    "eh_proj": ("eh_proj", "fc"),
    "post_norm": ("shared_head.norm", "norm"),
}


def write_with_head(folder, name):
    """The head's layer is layer 1 of the model, with weights of its own in all that attends."""
    from transformers.modeling_layers import MtpLayer

    model = write_family(folder, name, CASES)
    config, block, is_qwen = model.config, model.model.layers[1], name.startswith("qwen")
    head = MtpLayer(config, type(block), type(model.model.norm), 1).eval().requires_grad_(False)
    head.mtp_block.load_state_dict(block.state_dict())
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(3)
    outer = "mtp." if is_qwen else f"model.layers.{config.num_hidden_layers}."
    layer = "mtp.layers.0." if is_qwen else outer
    own = {
        label.replace("model.layers.1.", layer): tensor.clone()
        for label, tensor in tensors.items()
        if label.startswith("model.layers.1.")
    }
    for label, weight in head.named_parameters():
        part, _, rest = label.partition(".")
        if part in PARTS or "self_attn.q" in label or "self_attn.k" in label:
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(noise / weight.shape[-1] ** 0.5 if weight.ndim > 1 else 1 + noise / 3)
            stored = f"{outer}{PARTS[part][is_qwen]}.{rest}" if part in PARTS else layer + rest
            own[stored] = weight.clone()
    save_file(tensors | own, folder / "with head")
    (folder / "with head").replace(folder / "model.safetensors")
    return model, head


def oracle_logits(model, head, tokens, drafts):
    """For the token after `tokens` and `drafts`. Each draft takes the state that it came from."""
    base = model.model
    states = base(torch.tensor([tokens[:-1]])).last_hidden_state
    for depth in range(len(drafts) + 1):
        embedded = base.embed_tokens(torch.tensor([tokens[1:] + drafts[:depth]]))
        count = embedded.shape[1]
        positions, mask = torch.arange(count)[None], torch.full((count, count), -torch.inf).triu(1)
        is_mrope = "mrope_section" in model.config.rope_parameters
        angles = base.rotary_emb(embedded, positions.expand(3, 1, -1) if is_mrope else positions)
        last = head(embedded, states, angles, mask[None, None], positions, None)[:, -1:]
        states = torch.cat((states, last), 1)
    return model.lm_head(last)[0, 0]


@pytest.mark.parametrize(
    "name",
    ["deepseek_v3", "glm4_moe", "qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)],
)
def test_each_draft_has_the_logits_of_transformers_layer(tmp_path, monkeypatch, name):
    model, head = write_with_head(tmp_path, name)
    guess, seen = MtpDrafter.guess, []

    def watched(drafter, drafts):
        guesses = guess(drafter, drafts)
        for draft, row in zip(guesses, drafter._runner.logits, strict=False):
            seen.append((draft.sequence.token_ids[:], draft.tokens[:], row.clone()))
        return guesses

    monkeypatch.setattr(MtpDrafter, "guess", watched)
    # Few tokens are allowed, so that a random head is often right. Both prompts share a page.
    params = replace(LONG, max_tokens=12, allowed_token_ids=[5, 6], temperature=5)
    shared = prompt_of(40)["prompt_token_ids"]
    prompts = [{"prompt_token_ids": shared + [9] * count} for count in (1, 19)]
    with LLM(tmp_path, **EXACT, speculative_config=MTP) as llm:
        compiled = runtime.compile_count()
        with drafting(), counting(llm) as counts:
            results = llm.generate(prompts, params)
        assert runtime.compile_count() == compiled
        with plain(llm):
            assert llm.generate(prompts, params) == results
    assert results[1].num_cached_tokens == 32
    assert counts[0] >= counts[1] > 8
    assert {len(drafts) for _, drafts, _ in seen} == {0, 1, 2}
    for tokens, drafts, logits in seen[:6] + seen[-4:]:
        expected = oracle_logits(model, head, tokens, drafts)
        torch.testing.assert_close(logits, expected, atol=0.03, rtol=0)


def test_a_checkpoint_that_was_saved_without_its_head(tmp_path):
    write_family(tmp_path, "glm4_moe", CASES)
    with pytest.raises(ModelError, match="holds no MTP head"):
        LLM(tmp_path, **EXACT, speculative_config=MTP)
