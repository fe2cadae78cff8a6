"""OpenAI's response objects, whole or as chunks of a stream."""

import time
import uuid
from collections import Counter
from typing import Any

from braze.llm.outputs import Logprob
from braze.llm.text.tokenizer import Tokenizer
from braze.server.bodies import Body
from braze.server.job import Delta, Job, Scored

Json = dict[str, Any]

_LOWEST = -9999.0  # JSON has no infinity; OpenAI uses this.


class Reply:
    """Formats the answer to one request."""

    def __init__(self, body: Body, model: str, tokenizer: Tokenizer) -> None:
        self._is_chat, self._streams = body.is_chat, body.stream
        self._top_count, self._tokenizer = body.top_count(), tokenizer
        self._offsets: Counter[int] = Counter()  # of each choice's next token in its text
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if body.is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_kind if body.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def openings(self, job: Job) -> list[Json]:
        """The chunks with which a chat's stream names the speaker of each choice."""
        delta = {"role": "assistant", "content": ""}
        return [
            self._head | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
            for index in range(len(job.sequences) if self._is_chat else 0)
        ]

    def of(self, deltas: list[Delta], ended: Job | None = None) -> Json:
        """A chunk, or the whole answer. It reports the usage of a job that has `ended`."""
        reply = self._head | {"choices": [self._choice(delta) for delta in deltas]}
        if ended is not None:
            prompt, cached, generated = ended.usage()
            reply["usage"] = {
                "prompt_tokens": prompt,
                "completion_tokens": generated,
                "total_tokens": prompt + generated,
                "prompt_tokens_details": {"cached_tokens": cached},
            }
        return reply

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {
            "index": delta.choice,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
        }
        if not self._is_chat:
            choice["text"] = delta.text
        elif self._streams:
            choice["delta"] = {"content": delta.text}
        else:
            choice["message"] = {"role": "assistant", "content": delta.text}
        if self._top_count is not None:
            choice["logprobs"] = (self._chat_logprobs if self._is_chat else self._text_logprobs)(
                delta
            )
        return choice

    def _chat_logprobs(self, delta: Delta) -> Json:
        def entry(token: int, logprob: Logprob) -> Json:
            data = list(self._tokenizer.token_bytes(token))
            return {"token": self._name(token, logprob), "logprob": _finite(logprob), "bytes": data}

        content = [
            entry(scored.token, scored.logprobs[scored.token])
            | {"top_logprobs": [entry(*each) for each in _ranked(scored)[: self._top_count]]}
            for scored in delta.scored
        ]
        return {"content": content}

    def _text_logprobs(self, delta: Delta) -> Json:
        result: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for scored in delta.scored:
            chosen = scored.logprobs[scored.token]
            top = {
                self._name(token, logprob): _finite(logprob) for token, logprob in _ranked(scored)
            }
            result["tokens"].append(self._name(scored.token, chosen))
            result["token_logprobs"].append(_finite(chosen))
            result["top_logprobs"].append(top)
            result["text_offset"].append(self._offsets[delta.choice])
            # A character counts at its first byte.
            starts = (byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(scored.token))
            self._offsets[delta.choice] += sum(starts)
        return result

    def _name(self, token: int, logprob: Logprob) -> str:
        """Parts of characters would otherwise all look alike."""
        if "\ufffd" not in logprob.decoded_token:
            return logprob.decoded_token
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._tokenizer.token_bytes(token))


def _ranked(scored: Scored) -> list[tuple[int, Logprob]]:
    return sorted(scored.logprobs.items(), key=lambda item: item[1].rank)


def _finite(logprob: Logprob) -> float:
    return max(_LOWEST, logprob.logprob)
