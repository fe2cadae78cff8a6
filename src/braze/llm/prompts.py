"""From what a caller gives, a text, token ids or a conversation, to a checked `Prompt`."""

from collections.abc import Mapping
from typing import Any

from braze.errors import ArgumentError, ArgumentTypeError, ContextLengthError
from braze.llm.engine.request import checked_token_ids
from braze.llm.engine.sequence import Prompt
from braze.llm.images import Vision, shrunk
from braze.llm.text.chat_options import ChatOptions
from braze.llm.text.messages import read_messages
from braze.llm.text.tokenizer import Tokenizer
from braze.runtime.memory import if_out_of_memory


class Prompts:
    """`truncate` keeps only that many of a prompt's last tokens; -1 keeps as many as fit."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, max_model_len: int, vision: Vision | None
    ) -> None:
        self.vision = vision
        self._tokenizer, self._vocab_size, self._max_length = tokenizer, vocab_size, max_model_len

    def with_limit(self, limit: int) -> "Prompts":
        """For prompts of up to `limit` tokens."""
        return Prompts(self._tokenizer, self._vocab_size, limit + 1, self.vision)

    def text(self, prompt: object, truncate: int | None = None) -> Prompt:
        """A string, or a mapping with "prompt" or "prompt_token_ids". With both, the ids count."""
        fields = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        text, has_ids = fields.get("prompt"), "prompt_token_ids" in fields
        if fields.keys() - {"prompt", "prompt_token_ids"} or not (
            isinstance(text, str) or (has_ids and text is None)
        ):
            raise ArgumentTypeError(
                f"a prompt is a string or {{'prompt_token_ids': [...]}}, not {prompt!r:.80}"
            )
        token_ids = fields.get("prompt_token_ids", [])
        if text and not has_ids:
            token_ids = self._tokenizer.encode(text, limit=self._limit(truncate))
        return Prompt(text, self.checked(token_ids, truncate))

    def chat(
        self, messages: Any, most_pixels: int | None, options: ChatOptions, truncate: int | None
    ) -> Prompt:
        """Images are scaled down, if need be, to share `most_pixels`."""
        vision = self.vision
        conversation, pictures = read_messages(messages, sees=vision is not None)
        if pictures and truncate is not None:
            raise ArgumentError("truncate_prompt_tokens cannot cut a conversation with images")
        text, token_ids, reply = self._tokenizer.prepare_chat(
            conversation, options, limit=self._limit(truncate)
        )
        token_ids = self.checked(token_ids, truncate)
        continues_turn = conversation[-1]["role"] == "tool"
        if vision is None or not pictures:
            return Prompt(text, token_ids, (), reply, continues_turn)
        if most_pixels is not None:
            pictures = [shrunk(each, most_pixels // len(pictures)) for each in pictures]
        with if_out_of_memory(
            "the device ran out of memory while it encoded an image; give fewer or smaller images, "
            "or load the model with a smaller kv_cache_tokens (--kv-cache-tokens)"
        ):
            token_ids, images = vision.insert(token_ids, pictures, self._max_length)
        return Prompt(text, token_ids, images, reply, continues_turn)

    def checked(self, values: object, truncate: int | None = None, room: int = 1) -> list[int]:
        """Token ids that leave `room` tokens of the context for the output."""
        token_ids = checked_token_ids(values, self._vocab_size, "the prompt")
        if not token_ids:
            raise ArgumentError("the prompt is empty")
        if truncate is not None:
            token_ids = token_ids[-(self._max_length - room if truncate == -1 else truncate) :]
        if len(token_ids) + room > self._max_length:
            raise ContextLengthError(
                f"the prompt has {len(token_ids)} tokens, but the context holds "
                f"{self._max_length} (max_model_len){', the output included' if room else ''}"
            )
        return token_ids

    def _limit(self, truncate: int | None) -> int | None:
        return self._max_length if truncate is None else None
