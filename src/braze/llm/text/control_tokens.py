"""The tokens that give a chat its structure, which only the chat template may write."""

import os
import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from operator import itemgetter

import tokenizers
from tokenizers import AddedToken

from braze.llm.text.backend import encode

_BRACKETED = re.compile(r"<.+>|\[.+\]")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches as the library finds added tokens: the leftmost, and of those the longest."""
    return re.compile(_trie(sorted(texts)) or "(?!)")


def _trie(texts: list[str]) -> str:
    """A flat list of a thousand reserved tokens would be tried in full at every bracket."""
    branches = []
    for _, group in groupby(filter(None, texts), key=itemgetter(0)):
        prefix = os.path.commonprefix(alike := list(group))  # noqa: RUF071 - not paths
        branches.append(re.escape(prefix) + _trie([text[len(prefix) :] for text in alike]))
    return f"(?:{'|'.join(branches)}){'?' if '' in texts else ''}" if branches else ""


class ControlTokens:
    """Special tokens, and added tokens that are markers too, such as Qwen's `<tool_call>`.

    Other added tokens are words: Gemma's `<table>` and its runs of newlines, say.
    """

    def __init__(self, backend: tokenizers.Tokenizer, template: str) -> None:
        self._backend = backend
        self._added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        words = backend.get_vocab_size(with_added_tokens=False)
        self.ids = {
            token.content: token_id
            for token_id, token in self._added.items()
            if token.special
            or (token_id >= words and _BRACKETED.fullmatch(token.content))
            or (token.content in template and re.search(r"[^\w\s▁]", token.content))
        }
        self.pattern = any_of(self.ids)
        # Unlike special tokens, these show in a model's text.
        self.visible = {text for text, each in self.ids.items() if not self._added[each].special}
        self._id_set = frozenset(self.ids.values())
        self._secret = secrets.token_hex(16)

    def encode(self, text: str, markers: list[re.Match[str]]) -> list[int]:
        """The ids of `text`, with a control token at each of `markers` and nowhere else."""
        if [each.span() for each in self.pattern.finditer(text)] == [m.span() for m in markers]:
            ids: list[int] = encode(self._backend, text).ids
            # A normaliser can make a control token out of other characters.
            if sum(token in self._id_set for token in ids) <= len(markers):
                return ids
        parts, end = [], 0
        for marker in markers:
            parts += [text[end : marker.start()], self._alias(marker[0])]
            end = marker.end()
        aliased, real_ids = self._aliased
        ids = []
        for token in encode(aliased, "".join([*parts, text[end:]])).ids:
            ids += [real_ids[token]] if token in real_ids else self._as_text(token)
        return ids

    def _alias(self, content: str) -> str:
        return f"\0{self._secret}{self.ids[content]}\0"

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that knows control tokens only by secret names, and the real added ids."""
        aliased = tokenizers.Tokenizer(self._backend.model)  # The vocabulary is shared.
        for step in ("normalizer", "pre_tokenizer"):
            if (value := getattr(self._backend, step)) is not None:
                setattr(aliased, step, value)
        tokens = dict(self._added)
        for content, token_id in self.ids.items():
            strips = {"lstrip": tokens[token_id].lstrip, "rstrip": tokens[token_id].rstrip}
            tokens[token_id] = AddedToken(self._alias(content), normalized=False, **strips)
        aliased.add_tokens(list(tokens.values()))
        real_ids = {token.content: token_id for token_id, token in tokens.items()}
        added = aliased.get_added_tokens_decoder()
        return aliased, {token_id: real_ids[token.content] for token_id, token in added.items()}

    def _as_text(self, token_id: int) -> list[int]:
        """Merges can reach a control token that is in the vocabulary. Spell such a one out."""
        model = self._backend.model
        if token_id not in self._id_set:
            return [token_id]
        content = self._added[token_id].content
        if content == getattr(model, "unk_token", None):
            return [token_id]
        return [token.id for character in content for token in model.tokenize(character)]
