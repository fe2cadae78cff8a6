"""Small random models, saved by transformers and sentence-transformers, which are the oracle."""

import json
import random
import string

import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers, processors

from braze import LLM
from tests.llm.checkpoints import BOS, CONFIG, EOS, byte_tokenizer

WORDS = ["the", "of", "and", "license", "work", "copy", "free", "Free", "Work"]
SIZES = {name: CONFIG[name] for name in ("hidden_size", "intermediate_size", "num_hidden_layers")}
SIZES |= {"num_attention_heads": 6, "initializer_range": 0.1}
WIDTH = SIZES["hidden_size"]
ODD_TEXTS = [
    "",
    "  Héllo,  WORLD!\t\n",
    "東京 ﬁne\u200b \x00 😀 ",
    "a [SEP] b <pad> c </s> [PAD] <mask>",
    "x" * 150,
]


def text_of(words, seed=0):
    return " ".join(random.Random(seed).choices([*WORDS, "Zebra", "42,"], k=words))


TEXTS = [text_of(words, words) for words in (1, 3, 7, 12, 30, 100)] + ODD_TEXTS


def tokenizer_for(model_type):
    letters = string.ascii_letters + string.digits + ",!é東"
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if model_type == "bert":
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *letters]
        tokens += [f"##{each}" for each in letters]
        return transformers.BertTokenizer({token: id_ for id_, token in enumerate(tokens)})
    if model_type == "xlm-roberta":
        pieces = [*specials, "▁", *letters, *(f"▁{each}" for each in WORDS)]
        return transformers.XLMRobertaTokenizer([(each, -1.0) for each in pieces])
    if model_type == "roberta":
        tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())]
        return transformers.RobertaTokenizer({token: id_ for id_, token in enumerate(tokens)}, [])
    backend = byte_tokenizer()
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A $B </s>", [("<s>", BOS), ("</s>", EOS)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="</s>")


def write_transformer(folder, model_type, kind="AutoModel", chat_template=None, **fields):
    tokenizer = tokenizer_for(model_type)
    tokenizer.chat_template, tokenizer.model_max_length = chat_template, 64
    defaults = {"vocab_size": 261, "pad_token_id": tokenizer.pad_token_id, "num_labels": 1}
    defaults |= {"max_position_embeddings": 66 if "roberta" in model_type else 64}
    if "bert" not in model_type:
        defaults |= {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 1280}
    config = transformers.AutoConfig.for_model(model_type, **SIZES | defaults | fields)
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config)
    for each in model.parameters():
        if each.ndim == 1:  # Biases start at 0 and gains at 1, which would hide mistakes.
            each.data += torch.randn_like(each) / 4
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_old_layout(folder, pooling, *more, **settings):
    """As the models on the hub have it."""
    names = ["Transformer", "Pooling", *more]
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{name}" if n else ""}
        | {"type": f"sentence_transformers.models.{name}"}
        for n, name in enumerate(names)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    fields = {"word_embedding_dimension": WIDTH} | {f"pooling_mode_{x}": True for x in pooling}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(fields))
    return folder


def load(folder, **options):
    return LLM(folder, **{"quantization": "none", "device": "cpu"} | options)


def embed(llm, texts, **options):
    results = llm.embed(texts, **{"truncate_prompt_tokens": -1} | options)
    return np.array([each.outputs.embedding for each in results], np.float32)


def score(llm, queries, documents, **options):
    results = llm.score(queries, documents, **{"truncate_prompt_tokens": -1} | options)
    return np.array([each.outputs.score for each in results], np.float32)
