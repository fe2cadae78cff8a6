"""Small tokenizers of each kind that the families use, saved as published models save them."""

import json
from functools import cache

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from braze.llm.text.tokenizer import Tokenizer
from braze.llm.text.tokenizer_files import TokenizerFiles

KINDS = ("bytes", "prepend", "metaspace", "gemma")
CHATML = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content | trim + '<|im_end|>\\n' }}"
    "{% endfor %}<|im_start|>assistant\n"
)
SPECIAL = ("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>")
_WORDS = "the cat and the user saw a system, an assistant and é <b> in the end | start im s"
_CLASSES = {"bytes": "GPT2Tokenizer", "gemma": "GemmaTokenizer"}


def _trained(pre_tokenizer, alphabet=()):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=list(alphabet), show_progress=False)
    tokenizer.train_from_iterator([_WORDS], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [tuple(pair) for pair in model["merges"]]


def _numbered(pieces):
    return {piece: token_id for token_id, piece in enumerate(pieces)}


@cache
def _tokenizer_json(kind):
    if kind == "bytes":  # As Qwen's, Llama 3's and Granite's
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
        pieces, merges = _trained(byte_level, pre_tokenizers.ByteLevel.alphabet())
        tokenizer = tokenizers.Tokenizer(models.BPE(_numbered(pieces), merges))
        tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    else:
        pieces, merges = _trained(pre_tokenizers.Metaspace(), "A")
        words = ["\n\n", "<table>"] if kind == "gemma" else []
        pieces = [*SPECIAL[:3], *(f"<0x{byte:02X}>" for byte in range(256)), *words, *pieces]
        options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
        tokenizer = tokenizers.Tokenizer(models.BPE(_numbered(pieces), merges, **options))
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        strip = [] if kind == "gemma" else [decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps + strip)
        spaces = normalizers.Replace(" ", "▁")
        if kind == "prepend":  # As Llama 2's
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
        elif kind == "metaspace":  # As Mistral's
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            tokenizer.normalizer = spaces
            tokenizer.add_tokens([AddedToken(word, normalized=False) for word in words])
    tokenizer.add_special_tokens(list(SPECIAL))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    bos = ("<s>", tokenizer.token_to_id("<s>"))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [bos])
    return tokenizer.to_str()


def library_tokenizer(kind):
    return tokenizers.Tokenizer.from_str(_tokenizer_json(kind))


def write_tokenizer(folder, kind, **config):
    (folder / "tokenizer.json").write_text(_tokenizer_json(kind), "utf-8")
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>"}
    fields = {"tokenizer_class": _CLASSES.get(kind, "LlamaTokenizer"), "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | fields | config))
    return folder


def load(folder):
    return Tokenizer(TokenizerFiles.from_folder(folder))


def tokenizer_of(kind, template=CHATML):
    files = TokenizerFiles(
        kind, _tokenizer_json(kind), {"bos_token": "<s>"}, chat_template=template
    )
    return Tokenizer(files)
