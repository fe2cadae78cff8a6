"""Texts and pairs to tokens, framed and cut as sentence-transformers has transformers do it."""

import base64
import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenizers import normalizers, pre_tokenizers, processors

from braze.errors import ArgumentError, ModelError
from braze.llm.pooling.pipeline import TransformerSettings
from braze.llm.text.tokenizer import Tokenizer
from braze.llm.text.tokenizer_files import TokenizerFiles

if TYPE_CHECKING:
    from braze.llm.text.chat_template import ChatTemplate

_TOKENS_PER_CUT = 128  # More than cutting a text could change: WordPiece's longest word has 100.
_CHARACTERS_PER_TOKEN = 8  # A guess, which grows for a text that has fewer tokens.
_BATCH_CHARACTERS = 1 << 18  # While it is being made, a token takes hundreds of bytes.
_DEFAULT_CLASSES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}


class Cut(NamedTuple):
    """How long a text or pair may be, and what is done with a longer one."""

    limit: int
    keeps_end: bool

    def keep(self, items: Any, count: int) -> Any:
        return items[max(len(items) - count, 0) :] if self.keeps_end else items[:count]


class Piece(NamedTuple):
    """A text and its plain ids. Of a text far over the limit, only enough to be over it."""

    text: str
    token_ids: list[int]


class Tokens(NamedTuple):
    token_ids: list[int]
    was_cut: bool
    second_start: int | None = None  # Tokens from here on have type 1.


class _Frame(NamedTuple):
    """The special tokens around one text or two."""

    before: list[int]
    between: list[int]
    after: list[int]
    first_type: int | None  # How many of them have type 0, if any token has another.


class PoolingTokenizer(Tokenizer):
    def __init__(
        self, files: TokenizerFiles, settings: TransformerSettings, model_type: str
    ) -> None:
        super().__init__(files)
        config, self._settings = files.tokenizer_config, settings
        named = str(config.get("tokenizer_class") or _DEFAULT_CLASSES.get(model_type))
        kind = named.removesuffix("Fast").removesuffix("Tokenizer")
        try:
            self._follow_class(kind, files)
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"{files.origin}: tokenizer_config.json does not fit tokenizer.json: {error}"
            ) from None
        if settings.do_lower_case:
            steps = [normalizers.Lowercase(), self._backend.normalizer]
            self._backend.normalizer = normalizers.Sequence([x for x in steps if x is not None])
        longest = config.get("model_max_length")
        is_count = isinstance(longest, int | float) and 1 <= longest < 1 << 31
        self.max_length = settings.max_seq_length or (int(longest or 0) if is_count else None)
        self.keeps_end = config.get("truncation_side") == "left"
        inputs = config.get("model_input_names")
        self._has_types = "token_type_ids" in inputs if inputs else kind in ("Bert", "DistilBert")
        self._as_messages = settings.modality_config.get("message")

    def check_pairs(self, token_types: int) -> None:
        """Refuse a reranker whose pairs would lose a text, or need a type that it does not have."""
        origin = self._files.origin
        if self._as_messages:
            pairs = ["a", "b"], ["c", "b"], ["a", "c"]
            if len({tuple(self._render(pair, "")) for pair in pairs}) < len(pairs):
                raise ModelError(
                    f"the chat template of {origin} does not show both the role query and the "
                    "role document"
                )
        elif self._frames[1].first_type is not None and token_types < 2:
            raise ModelError(f"{origin}: type_vocab_size is 1, but the tokenizer gives two types")

    def _follow_class(self, kind: str, files: TokenizerFiles) -> None:
        """For these classes, transformers takes little but the vocabulary from tokenizer.json."""
        backend, config, named = self._backend, files.tokenizer_config, files.named_tokens()

        def token(name: str, default: str) -> tuple[str, int]:
            text = named.get(f"{name}_token", default)
            if (token_id := backend.token_to_id(text)) is None:
                raise ValueError(f"its {name}_token {text!r} has no id")
            return text, token_id

        if kind == "Bert":
            backend.normalizer = normalizers.BertNormalizer(
                handle_chinese_chars=config.get("tokenize_chinese_chars", True),
                strip_accents=config.get("strip_accents"),
                lowercase=config.get("do_lower_case", True),
            )
            backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
            ends = token("sep", "[SEP]"), token("cls", "[CLS]")
            backend.post_processor = processors.BertProcessing(*ends)
        elif kind == "Roberta":
            adds_space = config.get("add_prefix_space", False)
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
        elif kind == "XLMRoberta":
            stored = json.loads(backend.normalizer.__getstate__()) if backend.normalizer else {}
            tables = [x.get("precompiled_charsmap") for x in stored.get("normalizers", [stored])]
            steps = [normalizers.Precompiled(base64.b64decode(each)) for each in tables if each]
            backend.normalizer = normalizers.Sequence(steps)
            scheme = "always" if config.get("add_prefix_space", True) else "never"
            backend.pre_tokenizer = pre_tokenizers.Sequence(
                [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
            )

    def pieces(self, texts: Iterable[str], prompt: str, cut: Cut) -> Iterator[Piece]:
        """Each of `texts` after `prompt`. Other threads run meanwhile."""
        enough = cut.limit + _TOKENS_PER_CUT
        size = enough * _CHARACTERS_PER_TOKEN
        prompt = "" if self._as_messages else prompt  # There, it is a message of its own.
        for batch in _batches(prompt + text for text in texts):
            for text, piece in zip(batch, self._encode(batch, size, cut), strict=True):
                found = piece
                while len(found.text) < len(text) and len(found.token_ids) < enough:
                    [found] = self._encode([text], 4 * len(found.text), cut)
                yield found

    def shortened(self, texts: Iterable[str], cut: Cut) -> Iterator[str]:
        """Each text, up to the end of the last token that `cut` keeps."""
        for text, token_ids in self.pieces(texts, "", cut):
            if len(token_ids) <= cut.limit:
                yield text
                continue
            [encoding] = self._backend.encode_batch([text], add_special_tokens=False)
            spans = cut.keep(encoding.offsets, cut.limit)
            yield text[spans[0][0] :] if cut.keeps_end else text[: spans[-1][1]]

    def _encode(self, texts: list[str], characters: int, cut: Cut) -> list[Piece]:
        texts = [cut.keep(text, characters) for text in texts]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [Piece(text, each.ids) for text, each in zip(texts, encodings, strict=True)]

    def join(self, pieces: list[Piece], prompt: str, cut: Cut, *, framed: bool) -> Tokens:
        """One text, or a pair, in which the longer text gives way first."""
        if self._as_messages:
            return self._join_messages([each.text for each in pieces], prompt, cut)
        frame = self._frames[len(pieces) - 1] if framed else _Frame([], [], [], None)
        room = cut.limit - len(frame.before) - len(frame.between) - len(frame.after)
        if room < len(pieces):
            raise ArgumentError(f"a limit of {cut.limit} leaves no room beside the special tokens")
        first, second = pieces[0].token_ids, pieces[1].token_ids if len(pieces) > 1 else []
        if was_cut := len(first) + len(second) > room:
            shorter = min(len(first), len(second), room // 2)
            kept = shorter if len(first) <= len(second) else room - shorter
            first, second = cut.keep(first, kept), cut.keep(second, room - kept)
        token_ids = [*frame.before, *first, *frame.between, *second, *frame.after]
        start = None if frame.first_type is None else frame.first_type + len(first)
        return Tokens(token_ids, was_cut, start)

    def prompt_length(self, prompt: str) -> int:
        """The tokens that pooling leaves out, in a model that excludes its prompt."""
        if self._as_messages or not prompt:
            return 0
        token_ids = self._backend.encode(prompt).ids
        return len(token_ids) - (bool(token_ids) and token_ids[-1] in self.special_ids)

    @cached_property
    def _frames(self) -> list[_Frame]:
        """Found by example, since a limit set on the backend would hold for every thread."""
        frames = []
        for pair in (None, "a"):
            encoding = self._backend.encode("a", pair)
            ids, owners, types = encoding.ids, encoding.sequence_ids, encoding.type_ids
            start, length = owners.index(0), owners.count(0)
            second = owners.index(1) if 1 in owners else start + length
            after = ids[second + owners.count(1) :]
            first_type = types.count(0) - length if self._has_types and any(types) else None
            frames.append(_Frame(ids[:start], ids[start + length : second], after, first_type))
        return frames

    def _join_messages(self, texts: list[str], prompt: str, cut: Cut) -> Tokens:
        """Through the chat template. A cut spares its ending, which is what such a model reads."""
        token_ids = self._render(texts, prompt)
        if len(token_ids) <= cut.limit:
            return Tokens(token_ids, was_cut=False)
        samples = [self._render([filler] * len(texts), prompt)[::-1] for filler in ("0", "1 2 3 4")]
        ending = list(commonprefix(samples))[: cut.limit][::-1]  # noqa: RUF071 - not paths
        return Tokens(cut.keep(token_ids, cut.limit)[: cut.limit - len(ending)] + ending, True)

    def _render(self, texts: list[str], prompt: str) -> list[int]:
        assert self._as_messages is not None
        roles = ["query", "document"] if len(texts) > 1 else ["user"]
        turns = [*([("system", prompt)] if prompt else []), *zip(roles, texts, strict=True)]
        is_flat = self._as_messages.format == "flat"
        messages = [
            {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]}
            for role, text in turns
        ]
        processing = self._settings.processing_kwargs
        variables = {"add_generation_prompt": False} | (
            processing.chat_template if processing else {}
        )
        return self._control_tokens.encode(
            *self._template.render(messages, variables, lambda _: None)
        )

    @cached_property
    def _template(self) -> "ChatTemplate":
        """On its own, since a chat would fit the messages to it first."""
        from braze.llm.text.chat_template import ChatTemplate  # Plain texts need no Jinja.

        files = self._files
        if files.chat_template is None:
            raise ModelError(f"{files.origin} reads texts as messages, but has no chat template")
        return ChatTemplate(files.chat_template, files, self._control_tokens)


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text) + 1
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
