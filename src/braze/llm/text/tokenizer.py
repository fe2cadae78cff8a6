"""Text to tokens and back, as the model was trained."""

import re
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from tokenizers.decoders import DecodeStream

from braze.errors import ContextLengthError, StateError
from braze.llm.sampling.grammar import Vocabulary
from braze.llm.text.backend import build_backend, encode
from braze.llm.text.chat_options import ChatOptions
from braze.llm.text.control_tokens import ControlTokens, any_of
from braze.llm.text.stop_strings import StopStrings
from braze.llm.text.tokenizer_files import TokenizerFiles

if TYPE_CHECKING:
    from braze.llm.text.chat import Chat
    from braze.llm.text.chat_template import Messages
    from braze.llm.text.replies.reply import Reply

_CACHED_TEMPLATES = 8
_PIECE = 1 << 14  # characters
_TOKENS_PER_CUT = 64  # More than cutting a text in two could add.
_USUAL_CHARACTERS_PER_TOKEN = 4
_REPLACEMENT = "\ufffd"  # What part of a character decodes to.
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# Byte-level BPE spells these bytes with the letters from U+0100 on, and all others as Latin-1.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)


class Tokenizer:
    """A model's vocabulary and chat template. Several threads may share one."""

    def __init__(self, files: TokenizerFiles) -> None:
        self._backend = build_backend(files)
        self._files = replace(files, tokenizer_json="")  # It takes tens of megabytes.
        self._added = self._backend.get_added_tokens_decoder()
        self._special = {each.content: id_ for id_, each in self._added.items() if each.special}
        self._special_pattern = any_of(self._special)
        self.special_ids = frozenset(self._special.values())
        named = self._backend.token_to_id(files.named_tokens().get("eos_token", ""))
        self.eos_ids = files.eos_ids if named is None else files.eos_ids | {named}
        # Stands for earlier text: SentencePiece drops the space of what it takes to come first.
        self._earlier_text: list[int] = encode(self._backend, "a").ids
        self._chats: dict[str, Chat] = {}  # by their templates' sources
        self._fragments: dict[int, bytes | None] = {}
        self._stop_strings: WeakValueDictionary[tuple[str, ...], StopStrings]
        self._stop_strings = WeakValueDictionary()

    def encode(
        self, text: str, *, add_special_tokens: bool = True, limit: int | None = None
    ) -> list[int]:
        """The ids of a raw prompt, in which the text of a special token is that token.

        A text that is surely over `limit` tokens is refused before all of it is tokenised. The
        caller checks the exact count.
        """
        self._refuse_far_over(text, limit)
        encoding = encode(self._backend, text, add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        # Text that was already put through a chat template brings its own BOS.
        is_doubled = (
            len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[:2] == [1, 0]
        )
        return ids[1:] if is_doubled else ids

    def prepare_chat(
        self, messages: "Messages", options: ChatOptions, *, limit: int | None = None
    ) -> tuple[str, list[int], "Reply"]:
        """The prompt for a conversation, its ids, and its reply. `limit` is as in `encode`.

        Only what the template itself writes becomes a control token.
        """
        options.check()
        chat = self._chat(self._files.template_for(options))
        return chat.encode(messages, options, lambda text: self._refuse_far_over(text, limit))

    def encode_chat(
        self, messages: "Messages", *, limit: int | None = None
    ) -> tuple[str, list[int]]:
        """The prompt for a plain conversation's next answer, and its ids."""
        return self.prepare_chat(messages, ChatOptions(), limit=limit)[:2]

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=True)
        return text

    def token_text(self, token_id: int) -> str:
        """The token's text in the middle of a text. Part of a character reads as U+FFFD."""
        return self.token_bytes(token_id).decode(errors="replace")

    def token_bytes(self, token_id: int) -> bytes:
        """The token's UTF-8 in the middle of a text, even if that is only part of a character."""
        return self._fragment(token_id) or self._stream(self._earlier_text, token_id)

    def bytes_after(self, previous: int | None, token_id: int) -> bytes:
        """What the token adds to a text that ends with `previous`, or that it begins."""
        if fragment := self._fragment(token_id):
            return fragment
        if previous is None:
            return self._stream([], token_id)
        is_whole = self._fragment(previous) is None
        return self._stream([previous] if is_whole else self._earlier_text, token_id)

    def stop_strings(self, stops: tuple[str, ...]) -> StopStrings:
        """Prepared once for all the completions that have these `stops` at the same time."""
        prepared = self._stop_strings.get(stops)
        if prepared is None:
            prepared = StopStrings(stops, self._special_pattern, self._special)
            self._stop_strings[stops] = prepared
        return prepared

    def vocabulary(self, size: int) -> Vocabulary:
        """The first `size` tokens, for grammars."""
        decode, earlier = self._backend.decode, self._earlier_text
        skip = len(decode(earlier, skip_special_tokens=False))
        texts = (decode([*earlier, each], skip_special_tokens=False)[skip:] for each in range(size))
        tokens = [
            self.token_bytes(each) if _REPLACEMENT in text else text.encode()
            for each, text in enumerate(texts)
        ]
        eos_ids = {each for each in self.eos_ids if 0 <= each < size}
        return Vocabulary(tokens, {*self._control_tokens.ids.values(), *eos_ids}, eos_ids)

    def for_transformers(self) -> Any:
        """A copy, as a tokenizer of transformers'."""
        try:
            from transformers import PreTrainedTokenizerFast
        except ImportError:
            raise StateError(
                "get_tokenizer() needs transformers: pip install transformers"
            ) from None
        named = self._files.named_tokens()
        named = {k: v for k, v in named.items() if self._backend.token_to_id(v) is not None}
        settings = self._files.tokenizer_config
        return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
            tokenizer_object=self._backend,  # It makes the copy.
            chat_template=self._files.named_templates()
            if self._files.tool_use_template
            else self._files.chat_template,
            name_or_path=self._files.origin,
            extra_special_tokens=[each for each in self._special if each not in named.values()],
            **{k: settings[k] for k in ("model_max_length", "padding_side") if k in settings},
            **named,
        )

    def _stream(self, context: list[int], token_id: int) -> bytes:
        stream = DecodeStream(context, skip_special_tokens=False)
        return (stream.step(self._backend, token_id) or "").encode()

    def _fragment(self, token_id: int) -> bytes | None:
        """The bytes of a token that decodes to U+FFFD or, having no entry, to nothing.

        `DecodeStream` would hold a run of these back, and decode all of it again at each step.
        """
        if token_id in self._fragments:
            return self._fragments[token_id]
        text = self._backend.decode([token_id], skip_special_tokens=False)
        piece = self._backend.id_to_token(token_id)
        if piece is None:
            data = b""
        elif _REPLACEMENT not in text:
            data = None
        elif byte := _BYTE_TOKEN.fullmatch(piece):
            data = bytes.fromhex(byte[1])
        elif token_id in self._added or _REPLACEMENT in piece:
            data = piece.replace("▁", " ").encode()
        else:
            data = bytes(ord(c) if ord(c) < 256 else _UNPRINTABLE[ord(c) - 256] for c in piece)
        self._fragments[token_id] = data
        return data

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self._backend, self._files.chat_template or "")

    def _chat(self, source: str) -> "Chat":
        from braze.llm.text.chat import Chat  # Plain prompts need no Jinja.

        if (chat := self._chats.get(source)) is None:
            is_own = source == self._files.chat_template
            tokens = self._control_tokens if is_own else ControlTokens(self._backend, source)
            chat = Chat(source, self._files, tokens, self.eos_ids)
            self._chats = dict(list(self._chats.items())[-_CACHED_TEMPLATES:]) | {source: chat}
        return chat

    @cached_property
    def _longest_token(self) -> int:
        # `get_vocab` would hold the GIL throughout.
        token_ids = chain(range(self._backend.get_vocab_size(with_added_tokens=False)), self._added)
        return max(len(self._backend.id_to_token(token_id) or "") for token_id in token_ids)

    def _refuse_far_over(self, text: str, limit: int | None) -> None:
        """Counts piece by piece, so a refusal costs no more than a prompt that fits."""
        if limit is None or len(text) <= limit * _USUAL_CHARACTERS_PER_TOKEN:
            return
        swallows_space = any(token.lstrip or token.rstrip for token in self._added.values())

        @cache  # The texts with the fewest tokens for their length are runs, whose pieces repeat.
        def fewest_tokens(piece: str) -> int:
            piece = piece.strip() if swallows_space else piece
            count = len(encode(self._backend, piece))
            # Characters that the vocabulary lacks, and drops, count as if in its longest token.
            return max(count - _TOKENS_PER_CUT, len(piece) // self._longest_token)

        total = 0
        for end in range(_PIECE, len(text), _PIECE):
            total += fewest_tokens(text[end - _PIECE : end])
            if total > limit:
                raise ContextLengthError(
                    f"the prompt has {len(text):,} characters, which is far more than the "
                    f"context's {limit} tokens (max_model_len)"
                )
