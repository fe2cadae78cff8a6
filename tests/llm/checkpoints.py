"""Small random checkpoints, and transformers' view of them."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS = 256, 257
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}]{{ message.content }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
# No width is a multiple of the quantisation block.
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 261,
    "hidden_size": 96,
    "intermediate_size": 168,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1280,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def byte_tokenizer():
    """A token for each byte, so that random output is full of broken characters."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    return tokenizer


def random_weights(config):
    generator = torch.Generator().manual_seed(0)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    query, key = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    weights = {}

    def linear(name, outputs, inputs, bias=False):
        weights[f"{name}.weight"] = torch.randn(outputs, inputs, generator=generator) / inputs**0.5
        if bias:
            weights[f"{name}.bias"] = torch.randn(outputs, generator=generator) / 4

    def norm(name):
        weights[f"{name}.weight"] = 1 + torch.rand(hidden, generator=generator)

    linear("model.embed_tokens", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm")
        norm(f"{layer}.post_attention_layernorm")
        attention = {"q": (query, hidden), "k": (key, hidden), "v": (key, hidden)}
        for name, shape in (attention | {"o": (hidden, query)}).items():
            linear(f"{layer}.self_attn.{name}_proj", *shape, config.get("attention_bias"))
        mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        for name, shape in mlp.items():
            linear(f"{layer}.mlp.{name}_proj", *shape, config.get("mlp_bias"))
    norm("model.norm")
    if not config.get("tie_word_embeddings"):
        linear("lm_head", config["vocab_size"], hidden)
    return weights


def write_checkpoint(folder, *, dtype=torch.float32, shards=1, **changes):
    config = CONFIG | changes
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))

    weights = {name: tensor.to(dtype) for name, tensor in random_weights(config).items()}
    if shards == 1:
        save_file(weights, folder / "model.safetensors")
        return folder
    files = {name: f"model-{place % shards}.safetensors" for place, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_tokens(count, seed=0):
    return torch.randint(256, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def prompt_of(count, seed=0):
    return {"prompt_token_ids": random_tokens(count, seed)}


def load_oracle(model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)


def oracle_logits(oracle, token_ids):
    return oracle(torch.tensor([token_ids])).logits[0]


def mean_kl(expected, actual):
    expected, actual = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return float((expected.exp() * (expected - actual)).sum(-1).mean())
