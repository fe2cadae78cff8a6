"""A small random checkpoint of any causal-LM type of transformers, and a comparison with it."""

import copy
import dataclasses
from unittest import mock

import torch

from braze import SamplingParams
from tests.llm.checkpoints import BOS, CONFIG, EOS, byte_tokenizer, edit_json, random_tokens

WINDOW = 11
HIDDEN, INNER = CONFIG["hidden_size"], CONFIG["intermediate_size"]
HEADS, HEAD = CONFIG["num_attention_heads"], 16
MOST_PARAMETERS = 20_000_000
TOLERANCE = 1e-3

_LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_blocks")
# What each field becomes, if the config has it and it is set. The widths are those of CONFIG
# wherever they can be, so that all types share kernels.
_VALUES = {
    CONFIG["vocab_size"]: "vocab_size vocab_size_per_layer_input decoder_vocab_size "
    "unpadded_vocab_size",
    HIDDEN: "hidden_size n_embd d_model emb_dim embed_dim embedding_size word_embed_proj_dim "
    "embedding_dim lru_width input_embedding_size output_embedding_size "
    "hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size",
    INNER: "intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff "
    "moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size d_inner "
    "intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size dim_ff "
    "moe_shared_expert_intermediate_size prefix_dense_intermediate_size "
    "shared_experts_intermediate_size mlp_only_intermediate_size",
    HEADS: "num_attention_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads linear_num_value_heads linear_num_heads swa_num_attention_heads",
    2: "o_groups num_key_value_heads num_kv_heads kv_n_heads linear_num_key_heads "
    "num_experts_per_tok "
    "moe_topk moe_top_k moe_k top_k_experts num_global_key_value_heads "
    "swa_num_key_value_heads encoder_layers zero_expert_num",
    HEAD: "head_dim v_head_dim qk_nope_head_dim kv_channels dim_head d_head global_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim swa_head_dim "
    "mamba_d_head mamba_head_dim mamba_headdim hidden_size_per_layer_input",
    8: "qk_rope_head_dim rotary_dim state_size mamba_d_state ssm_state_size chunk_size "
    "mamba_chunk_size laurel_rank",
    32: "kv_lora_rank q_lora_rank o_lora_rank",
    12: "mamba_n_heads mamba_num_heads",
    24: "index_n_heads",  # With few, many keys tie at a score of 0.
    5: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group first_k_dense_replace num_dense_layers n_groups mamba_n_groups "
    "n_shared_experts",
    WINDOW: "sliding_window window_size attention_chunk_size attention_window_size index_topk "
    "sliding_window_size local_attention",
    CONFIG["max_position_embeddings"]: "max_position_embeddings n_positions max_seq_len",
}
_SMALL = {name: value for value, names in _VALUES.items() for name in names.split()}
_ALWAYS = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}
_ALWAYS |= {"n_shared_experts", "sliding_window"}
_TOKENS = {"bos_token_id": BOS, "eos_token_id": EOS}
_TOWER = {"num_hidden_layers": 1, "depth": 1, "image_size": 32, "patch_size": 16}

# Where those rules give a config that contradicts itself, or leave a feature off.
_MIXED = ["sliding_attention", "full_attention"]
_SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": _MIXED * 2, "num_kv_shared_layers": 2}
_INDEXER = {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": HEAD}
_SMALL_WINDOWS = {
    "swa_num_attention_heads": HEADS,
    "swa_num_key_value_heads": HEADS,
    "swa_head_dim": 24,
}
_SMALL_WINDOWS |= {"swa_qk_nope_head_dim": HEAD, "swa_v_head_dim": HEAD, "head_dim": 24}
_SMALL_WINDOWS |= {"swa_q_lora_rank": 32, "swa_kv_lora_rank": 32}
_ASSISTANT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_ASSISTANT |= {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": 2}
_ASSISTANT |= {"vocab_size": CONFIG["vocab_size"]}
_CHANGES = {
    "blt": {"encoder_hash_byte_group_vocab": 101, "patch_in_forward": False},
    "cohere_compass_text": {
        "layer_types": _MIXED,
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 2, 2]}
            for kind in _MIXED
        },
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 500.0, "clip_qkv": 2.0}},
    "dots3_note_text": _SMALL_WINDOWS,
    "dory": {
        "num_hidden_layers": 3,
        "layer_types": [*_MIXED, _MIXED[0]],
        "n_input_layers": 1,
        "n_output_layers": 1,
        "initializer_range": 0.3,  # Its scales are divided by this.
    },
    "falcon_h1": {"mamba_d_ssm": 2 * HIDDEN},
    "gemma3n_text": _SHARED_KEYS | {"activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
    "gemma4_assistant": {"text_config": _ASSISTANT},
    "gemma4_text": _SHARED_KEYS,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 12},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 16, "indexer_compress_ratio": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},  # It rounds widths up.
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", *["hybrid"] * 2]},
    # Only its prompts clamp the step size at this, so transformers would disagree with itself.
    "zamba2": {"time_step_min": 1e-9},
    "zaya": {"num_experts_per_tok": 1},
}


def _fields(default):
    """The changes that make a default config small."""
    own = vars(default)
    own = {name: own.get(stored) for name, stored in default.attribute_map.items()} | own
    given = {field.name for field in dataclasses.fields(default)}
    fields = {
        name: value
        for name, value in _SMALL.items()
        if name in given and (own.get(name) or name in _ALWAYS) and type(own.get(name) or 0) is int
    }
    for name, value in own.items():
        if name.endswith(("_token_id", "_token_index")) and name in given and value is not None:
            fields[name] = _TOKENS.get(name, 1 if value == 1 else EOS + 1 + (name[:3] != "pad"))
    if "kv_lora_rank" in fields and "qk_rope_head_dim" in fields:  # Latent attention has no groups.
        fields.pop("head_dim", None)
        fields["num_key_value_heads"] = HEADS
    for name in ("is_decoder", "causal", "use_sliding_window"):
        if name in given:
            fields[name] = True
    if "use_sliding_window" in given:
        fields |= {"sliding_window": WINDOW, "max_window_layers": 1}

    # Keep a layer of each kind.
    counts = [name for name in _LAYERS if name in given and own.get(name)]
    depth = own[counts[0]] if counts else None
    lists = {k: v for k, v in own.items() if isinstance(v, list | tuple) and len(v) == depth}
    kinds = [repr([each[index] for each in lists.values()]) for index in range(depth or 0)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:5]
    kept = [kept[0], *kept] if len(kept) == 1 else kept
    fields |= dict.fromkeys(counts, len(kept))
    for name, each in lists.items():
        if name in given and len(set(map(repr, each))) > 1:
            small = _SMALL.get(name)
            fields[name] = [small or each[index] for index in kept]

    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            is_tower = name in ("vision_config", "audio_config")
            tower = {k: v for k, v in _TOWER.items() if is_tower and type(vars(part).get(k)) is int}
            kind = {"model_type": part.model_type} if part.model_type else {}
            changes = {} if is_tower else _CHANGES.get(part.model_type, {})
            fields[name] = kind | _fields(part) | tower | changes
    return fields


def write_small_model(folder, model_type, **changes):
    """Write the checkpoint, and return transformers' model of it."""
    from transformers import CONFIG_MAPPING, AutoModelForCausalLM

    kind = CONFIG_MAPPING[model_type]
    fields = (
        {} if model_type == "gemma4_assistant" else _fields(kind())
    )  # Its defaults are invalid.
    fields |= _CHANGES.get(model_type, {}) | changes
    config = kind(**copy.deepcopy(fields))
    with torch.device("meta"):
        count = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    assert count <= MOST_PARAMETERS, f"{count:,} parameters"
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype="float32")
    randomize(model)
    model.save_pretrained(folder)
    if type(model.config) is not kind:  # The model kept only its text part.
        config.architectures = [type(model).__name__]
        config.save_pretrained(folder)
    edit_json(folder / "config.json", model_type=model_type)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return model


@torch.no_grad()
def randomize(model):
    """Every branch adds as much as the embedding, and nothing that starts at 0 or 1 stays there."""
    tables = [each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)]
    for name, weight in model.eval().named_parameters():
        noise = torch.randn_like(weight.float())
        if any(weight is each for each in tables):
            weight.copy_(noise / 2)
        elif weight.ndim > 1 and "norm" not in name:
            weight.copy_(noise / weight.shape[-1] ** 0.5)
        elif weight.is_floating_point():
            weight.add_(noise / 4)
    for name, buffer in model.state_dict().items():
        if name.endswith("correction_bias"):
            buffer.normal_(std=0.1)
    model.requires_grad_(False)


def expected_logits(oracle, token_ids, *, half_keys):
    """Paged keys and values are float16, which alone could send a token to another expert."""
    from transformers import AttentionInterface

    def rounding(_interface, _name, eager):
        def attend(module, query, key, value, *args, **kwargs):
            key, value = (x.half().float() if half_keys else x for x in (key, value))
            return eager(module, query, key, value, *args, **kwargs)

        return attend

    with mock.patch.object(AttentionInterface, "get_interface", rounding), torch.no_grad():
        return oracle(input_ids=torch.tensor([token_ids]), use_cache=False).logits[0]


def largest_error(llm, oracle, *, half_keys):
    """Of any token's logits, over their spread: in one step, in chunks, and in batched decoding."""
    prompts = [random_tokens(count, seed=count) for count in (45, 28, 29)]
    prompts.append(prompts[0][:40])  # This one may hit the prefix cache.
    pairs = [(prompts[0], llm.logits(prompts[0]).cpu())]
    params = [
        SamplingParams(
            max_tokens=count, temperature=0, ignore_eos=True, logprobs=CONFIG["vocab_size"]
        )
        for count in (24, 24, 5, 5)
    ]
    with mock.patch.object(llm.engine.scheduler.pace, "tokens", return_value=16):
        results = llm.generate([{"prompt_token_ids": each} for each in prompts], params)
    for prompt, result in zip(prompts, results, strict=True):
        output = result.outputs[0]
        rows = [[row[token].logprob for token in range(len(row))] for row in output.logprobs]
        pairs.append(([*prompt, *output.token_ids[:-1]], torch.tensor(rows)))
    errors = []
    for token_ids, actual in pairs:
        expected = expected_logits(oracle, token_ids, half_keys=half_keys)[-len(actual) :]
        errors.append((actual - expected).std(dim=1) / expected.std(dim=1))
    return float(torch.cat(errors).max())
