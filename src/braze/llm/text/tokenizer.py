"""A model's tokenizer.json, and the tokens that end its answers."""

import re
from pathlib import Path

import tokenizers

from braze.errors import ArgumentError, ModelError
from braze.llm.sources.files import read_json, read_text

_PIECE = 1 << 14  # characters
_TOKENS_PER_CUT = 64  # More than cutting a text in two could add.
# Byte-level BPE spells these bytes with the letters from U+0100 on, and all others as Latin-1.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)


def special_tokens(folder: Path) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and the like."""
    fields = read_json(folder / "special_tokens_map.json", optional=True)
    fields |= read_json(folder / "tokenizer_config.json", optional=True)
    texts = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in fields.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _listed_eos_ids(path: Path) -> list[int]:
    fields = read_json(path, optional=True)
    value = fields.get("eos_token_id")
    if value is None and isinstance(fields.get("text_config"), dict):
        value = fields["text_config"].get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise ModelError(f"{path}: eos_token_id must be an integer or a list of them: {value!r}")
    return ids


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        text = read_text(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"{path} is damaged: {error}") from None
        # Left over from training in some files; they would change prompts silently.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        # Chat models often name their end-of-turn token in only one of these places.
        ids = _listed_eos_ids(folder / "config.json")
        ids += _listed_eos_ids(folder / "generation_config.json")
        named = self._tokenizer.token_to_id(special_tokens(folder).get("eos_token", ""))
        self.eos_ids = frozenset(ids if named is None else [*ids, named])

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(f"the prompt is not valid Unicode: {error}") from None
        encoding = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        # Text that was already put through a chat template brings its own BOS.
        is_doubled = encoding.special_tokens_mask[:2] == [1, 0] and ids[0] == ids[1]
        return ids[1:] if is_doubled else ids

    def far_exceeds(self, text: str, tokens: int) -> bool:
        """Whether a long text is surely over `tokens`, found without tokenising all of it."""
        count = 0
        for end in range(_PIECE, len(text), _PIECE):
            piece = self.encode(text[end - _PIECE : end], add_special_tokens=False)
            count += len(piece) - _TOKENS_PER_CUT
            if count > tokens:
                return True
        return False

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=True)
        return text

    def token_text(self, token_id: int) -> str:
        text: str = self._tokenizer.decode([token_id], skip_special_tokens=False)
        # SentencePiece drops the space of what it takes to be the first token.
        piece = self._tokenizer.id_to_token(token_id) or ""
        return " " * (piece.startswith("▁") and len(text) == len(piece) - 1) + text

    def token_bytes(self, token_id: int) -> bytes:
        """The token's UTF-8, even if that is only part of a character."""
        text, piece = self.token_text(token_id), self._tokenizer.id_to_token(token_id) or ""
        if "\ufffd" not in text or "\ufffd" in piece:
            return text.encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return bytes(ord(c) if ord(c) < 256 else _UNPRINTABLE[ord(c) - 256] for c in piece)
