"""Compiles a grammar in a process of its own first, since llguidance sets itself no limits there.

A long chain of rules overflows its stack, which would end the whole process. A few kilobytes of
`$ref` can ask for any time and memory. This file is also that process's script, so it imports
nothing of Braze's.
"""

import json
import subprocess
import sys
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence

CPU_SECONDS = 3
_WALL_SECONDS = 30  # for Windows, which has no limit on CPU time
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = (1 if sys.platform == "win32" else 4) << 20  # half of what a thread usually has
_SMALL_CHARACTERS, _SMALL_REFERENCES = 4096, 8


class Tokens:
    """What llguidance's `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokens: Sequence[bytes], special: Collection[int], eos: int | None) -> None:
        self.tokens, self.special_token_ids = tokens, list(special)
        self.eos_token_id = eos  # With None, llguidance adds an id.

    def __call__(self, text: str) -> list[int]:
        raise NotImplementedError("only forcing tokenises text")


def _is_small(source: str) -> bool:
    references = source.count("$ref") + source.count(r"\u00")  # An escape could spell one.
    return len(source) <= _SMALL_CHARACTERS and references <= _SMALL_REFERENCES


def failure(
    sources: Iterable[str], vocab_size: int, control_tokens: Mapping[int, str]
) -> str | None:
    """Why `sources` are not safe to compile here. A mistake in one shows when it is compiled."""
    large = [each for each in sources if not _is_small(each)]
    if not large:
        return None
    job = json.dumps([list(map(str, sys.path)), large, vocab_size, list(control_tokens.items())])
    command = sys.executable, "-P", __file__
    try:
        trial = subprocess.run(
            command, input=job.encode(), capture_output=True, timeout=_WALL_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return f"compiling it takes over {_WALL_SECONDS} s"
    except OSError as error:
        return f"the process that checks it did not start: {error}"
    if trial.returncode == 1:
        return f"the process that checks it failed: {trial.stderr.decode(errors='replace')[-200:]}"
    if trial.returncode:
        return (
            f"it is too large: compiling it takes over {CPU_SECONDS} s or {_MEMORY_BYTES >> 30} "
            "GiB, or its rules or '$ref's form too long a chain"
        )
    return None


def _main() -> None:
    sys.path[:], sources, vocab_size, control_tokens = json.load(sys.stdin.buffer)
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

    tokens = [b""] * vocab_size  # A grammar can name only the control tokens.
    for token_id, text in control_tokens:
        tokens[token_id] = text.encode()
    wrapper = TokenizerWrapper(Tokens(tokens, dict(control_tokens), None))
    tokenizer = LLTokenizer(wrapper, slices=[])
    if sys.platform != "win32":
        import resource

        limits = {resource.RLIMIT_CPU: CPU_SECONDS, resource.RLIMIT_CORE: 0}
        if sys.platform == "linux":
            limits[resource.RLIMIT_AS] = _MEMORY_BYTES
        for kind, most in limits.items():
            hard = resource.getrlimit(kind)[1]
            resource.setrlimit(kind, (most if hard < 0 else min(most, hard),) * 2)
    threading.stack_size(_STACK_BYTES)
    for source in sources:
        thread = threading.Thread(target=LLMatcher, args=(tokenizer, source))
        thread.start()
        thread.join()


if __name__ == "__main__":
    _main()
