"""The tokenizer.json that gives llama.cpp's token ids for a GGUF file's vocabulary."""

import re
from typing import Any

import msgspec
from tokenizers.pre_tokenizers import ByteLevel

from braze.errors import warn_once
from braze.llm.sources.gguf.header import Header
from braze.llm.text.gguf_splitting import SPLITTINGS
from braze.llm.text.tokenizer_files import TokenizerFiles

_KEY = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_ADDED = (_UNKNOWN, _CONTROL, _USER_DEFINED)
_SPACE = "▁"
# Finding SentencePiece's merges costs the square of each token's length, and this bounds the sum.
_MAX_MERGE_WORK = 1 << 27

_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_ENDING_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file names only one EOS, so llama.cpp knows the other ends of an answer by their text.
_ENDINGS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<turn|>", "<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>"),
    *("<|return|>", "<|call|>", "<|tool_response>"),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
)
# Where the file does not call these control tokens they are text, as `</s>` is in HTML.
_ENDINGS_IF_CONTROL = ("</s>", "<eos>", "<EOT>", "<fim_pad>", "<reponame>")


def tokenizer_files(header: Header, embedding_rows: int) -> TokenizerFiles:
    vocabulary = _Vocabulary(header)
    if len(vocabulary.texts) > embedding_rows:
        raise header.error(
            f"there are {len(vocabulary.texts)} tokens, but {embedding_rows} rows of embedding"
        )
    named = {name: vocabulary.named_id(key) for name, key in _NAMED.items()}
    template = header.get("tokenizer.chat_template", str, "")
    return TokenizerFiles(
        origin=str(header.path),
        tokenizer_json=msgspec.json.encode(vocabulary.tokenizer_fields()).decode(),
        tokenizer_config={
            name: vocabulary.texts[token]
            for name, token in named.items()
            if token is not None and vocabulary.kinds[token] in _ADDED
        },
        eos_ids=vocabulary.endings,
        chat_template=template or None,
        tool_use_template=header.get("tokenizer.chat_template.tool_use", str, "") or None,
        chat_template_error=None
        if template
        else (
            f"{header.path} has no chat template (tokenizer.chat_template); give it plain text "
            "instead (`generate`, or --raw on the command line)"
        ),
    )


def _split(pattern: str, behavior: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


class _Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        model = header.get(_KEY + "model", str)
        if model not in ("gpt2", "llama", "gemma4"):
            raise header.error(
                f"unknown tokenizer {model!r:.80}. Braze reads gpt2 (byte-level BPE), llama "
                "(SentencePiece) and gemma4"
            )
        self._model = model
        texts = header.strings(_KEY + "tokens")
        self.texts = [text or f"[EMPTY_{token}]" for token, text in enumerate(texts)]
        self._ids = {text: token for token, text in enumerate(self.texts)}
        if len(self._ids) != len(texts):
            twice = next(text for token, text in enumerate(self.texts) if self._ids[text] != token)
            raise header.error(f"the vocabulary has {twice!r:.80} twice")
        self.kinds = header.numbers(_KEY + "token_type", len(texts)) or [_NORMAL] * len(texts)

        endings = {self.named_id(key) for key in _ENDING_KEYS} | set(map(self._ids.get, _ENDINGS))
        doubtful = (self._ids[text] for text in _ENDINGS_IF_CONTROL if text in self._ids)
        endings |= {token for token in doubtful if self.kinds[token] == _CONTROL}
        if "<|channel|>" in self._ids:  # In harmony, this ends the reasoning and not the reply.
            endings.discard(self._ids.get("<|end|>"))
        self.endings = frozenset(token for token in endings if token is not None)
        for token in (*self.endings, self.named_id("bos")):
            if token is not None:
                self.kinds[token] = _CONTROL

    def named_id(self, name: str) -> int | None:
        default = _SENTENCEPIECE_IDS.get(name, -1) if self._model == "llama" else -1
        token = self._header.get(f"{_KEY}{name}_token_id", int, default)
        return token if 0 <= token < len(self.texts) else None  # Converters write -1 for none.

    def tokenizer_fields(self) -> dict[str, Any]:
        # As in a tokenizer.json, the added tokens at the end lie beyond the base vocabulary, which
        # is how markers such as <tool_call> are known. The padding after them is no token at all.
        end = len(self.texts)
        while end and self.kinds[end - 1] == _UNUSED:
            end -= 1
        base = end
        while base and self.kinds[base - 1] in (*_ADDED, _UNUSED):
            base -= 1
        words = dict(zip(self.texts[:base], range(base), strict=True))
        fields = self._byte_level(words) if self._model == "gpt2" else self._sentencepiece(words)
        fields["model"] |= {"type": "BPE", "vocab": words}
        fields["added_tokens"] = [
            self._added_token(token)
            for token, kind in enumerate(self.kinds[:end])
            if kind in _ADDED or token >= base
        ]
        return fields

    def _added_token(self, token: int) -> dict[str, Any]:
        text, name = self.texts[token], self._header.get("general.name", str, "").lower()
        # Phi-3's markers swallow the space after them. No key says so; llama.cpp goes by the name.
        strips = ("phi-3" in name or "phi3" in name) and text not in (
            "<unk>",
            "<s>",
            "<|endoftext|>",
        )
        flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        special = self.kinds[token] != _USER_DEFINED
        return flags | {"id": token, "content": text, "special": special, "rstrip": strips}

    def _byte_level(self, words: dict[str, int]) -> dict[str, Any]:
        header = self._header
        if not (name := header.get(_KEY + "pre", str, "")):
            warn_once(
                f"{header.path} does not say how its text is split ({_KEY}pre). Braze uses "
                "llama.cpp's default, which may not be what the model was trained on; convert the "
                "model again"
            )
        if (splitting := SPLITTINGS.get(name or "default")) is None:
            raise header.error(
                f"unknown pre-tokenizer {name!r:.80}. Braze has {', '.join(SPLITTINGS)}"
            )
        if (scheme := header.get(_KEY + "metaspace.prepend_scheme", str, "never")) != "never":
            raise header.error(f"Braze cannot obey {_KEY}metaspace.prepend_scheme {scheme!r:.80}")
        flags = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        to_bytes = {"type": "ByteLevel", **flags}
        steps = [*(_split(each, "Isolated") for each in splitting.patterns), to_bytes]
        # Some vocabularies lack a few bytes. Those are dropped, and no merge crosses the gap.
        if absent := sorted(each for each in ByteLevel.alphabet() if each not in words):
            steps.append(_split(f"[{re.escape(''.join(absent))}]", "Removed"))
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "model": {"merges": self._listed_merges(words), "ignore_merges": splitting.whole_words},
            "post_processor": self._framing(splitting.adds_bos),
            "decoder": to_bytes,
        }

    def _sentencepiece(self, words: dict[str, int]) -> dict[str, Any]:
        """Gemma 4's differs in listing its merges, and in always wanting its BOS."""
        is_gemma = self._model == "gemma4"
        normalizers: list[Any] = [
            {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
        ]
        decoders: list[Any] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if self._header.get(_KEY + "add_space_prefix", bool, not is_gemma):
            normalizers.append({"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        unknown = self.named_id("unknown")
        has_unknown = unknown is not None and unknown < len(words)
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "model": {
                "merges": self._listed_merges(words) if is_gemma else self._merges_by_score(words),
                "byte_fallback": True,
                "unk_token": self.texts[unknown or 0] if has_unknown else None,
            },
            "post_processor": self._framing(adds_bos=True, insists=is_gemma),
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _listed_merges(self, words: dict[str, int]) -> list[tuple[str, str]]:
        """Of a merge that is listed twice, the first counts."""
        pairs = (x.partition(" ") for x in dict.fromkeys(self._header.strings(_KEY + "merges")))
        return [(a, b) for a, _, b in pairs if a in words and b in words and a + b in words]

    def _merges_by_score(self, words: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the token with the highest score."""
        if sum(len(text) ** 2 for text in words) > _MAX_MERGE_WORK:
            raise self._header.error("the vocabulary's tokens are far too long")
        count = len(self.texts)
        scores = self._header.numbers(_KEY + "scores", count) or [0.0] * count
        # Runs of spaces share one score, and the leftmost pair wins a tie. So a run grows from its
        # left, as it does if its longest tokens come first.
        runs = [text for text in words if not text.strip(_SPACE)]
        order = [text for text in words if text.strip(_SPACE)] + sorted(runs, reverse=True)
        order.sort(key=lambda text: -scores[words[text]])
        return [
            (left, right)
            for text in order
            for cut in range(len(text) - 1, 0, -1)
            if (left := text[:cut]) in words and (right := text[cut:]) in words
        ]

    def _framing(self, adds_bos: bool, insists: bool = False) -> dict[str, Any]:
        """The tokens that are put around a raw prompt."""
        around: dict[str, list[Any]] = {"bos": [], "eos": []}
        tokens = {}
        for name, default in (("bos", adds_bos), ("eos", False)):
            if self._header.get(f"{_KEY}add_{name}_token", bool, default) or (default and insists):
                if (token := self.named_id(name)) is None:
                    raise self._header.error(f"{_KEY}{name}_token_id is needed, and names no token")
                around[name] = [{"SpecialToken": {"id": name, "type_id": 0}}]
                tokens[name] = {"id": name, "ids": [token], "tokens": [self.texts[token]]}
        prompt, second = ({"Sequence": {"id": each, "type_id": 0}} for each in "AB")
        return {
            "type": "TemplateProcessing",
            "single": [*around["bos"], prompt, *around["eos"]],
            "pair": [prompt, second],
            "special_tokens": tokens,
        }
