"""Compiles a grammar in a process of its own first, since llguidance sets itself no limits there.

A long chain of rules overflows its stack, which would end the whole process. A few kilobytes of
`$ref` can ask for any time and memory. This file is also that process's script, so it imports
nothing that is slow to load.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Mapping, Sequence

from braze.system.memory import peak_resident_bytes
from braze.system.processes import THREAD_STACK_BYTES, limit_self, same_packages

CPU_SECONDS = 3
_WALL_SECONDS = 30
_WATCH_SECONDS = 0.005
_MEMORY_BYTES = 256 << 20
_ADDRESS_BYTES = 1 << 30  # Ends it early. Much address space is reserved and never used.
_STACK_BYTES = THREAD_STACK_BYTES // 2
_SMALL_CHARACTERS, _SMALL_REFERENCES = 4096, 8


class Tokens:
    """What llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokens: Sequence[bytes], special: Collection[int], eos: int | None) -> None:
        self.tokens, self.special_token_ids = tokens, list(special)
        self.eos_token_id = eos  # With None, llguidance adds an id.

    def __call__(self, text: str) -> list[int]:
        raise NotImplementedError("only forcing tokenises text")


class Failure(Exception):  # noqa: N818
    """Why a grammar is not safe to compile here."""


def is_small(source: str) -> bool:
    """Whether it needs no trial."""
    references = source.count("$ref") + source.count(r"\u00")  # An escape could spell one.
    return len(source) <= _SMALL_CHARACTERS and references <= _SMALL_REFERENCES


def run(sources: list[str], vocab_size: int, control_tokens: Mapping[int, str]) -> int:
    """The most bytes that compiling one took. Its mistakes do not show here."""
    if not sources:
        return 0
    job = json.dumps([sources, vocab_size, list(control_tokens.items())])
    command = sys.executable, "-P", __file__
    try:
        trial = subprocess.run(
            command,
            input=job.encode(),
            env=os.environ | same_packages(),
            capture_output=True,
            timeout=_WALL_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Failure(f"compiling it takes over {_WALL_SECONDS} s") from None
    except OSError as error:
        raise Failure(f"the process that checks it did not start: {error}") from None
    if trial.returncode == 1:
        reason = trial.stderr.decode(errors="replace")[-200:]
        raise Failure(f"the process that checks it failed: {reason}")
    if trial.returncode or (size := int(trial.stdout.split()[-1])) > _MEMORY_BYTES:
        raise Failure(
            f"it is too large: compiling it takes over {CPU_SECONDS} s or {_MEMORY_BYTES >> 20} "
            "MiB, or its rules or '$ref's form too long a chain"
        )
    return size


def _main() -> None:
    sources, vocab_size, control_tokens = json.load(sys.stdin.buffer)
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

    tokens = [b""] * vocab_size  # A grammar can name only the control tokens.
    for token_id, text in control_tokens:
        tokens[token_id] = text.encode()
    wrapper = TokenizerWrapper(Tokens(tokens, dict(control_tokens), None))
    tokenizer = LLTokenizer(wrapper, slices=[])
    limit_self(CPU_SECONDS, _ADDRESS_BYTES)
    threading.stack_size(_STACK_BYTES)
    before = peak = peak_resident_bytes()
    for source in sources:
        thread = threading.Thread(target=LLMatcher, args=(tokenizer, source))
        thread.start()
        while thread.is_alive():  # Only Linux enforces both limits itself.
            thread.join(_WATCH_SECONDS)
            peak = max(peak, peak_resident_bytes())
            if time.process_time() > CPU_SECONDS or peak - before > _MEMORY_BYTES:
                os._exit(2)
    sys.stdout.write(f"\n{max(peak, peak_resident_bytes()) - before}")


if __name__ == "__main__":
    _main()
