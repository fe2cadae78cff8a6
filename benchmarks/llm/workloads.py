"""What is timed, and the token ids that every engine is given.

All tokens come from english.txt: a verbatim copy of the GNU General Public License, version 3
(copyright 2007 Free Software Foundation, Inc.), whose notice allows that. It is here as a sample
of English, and licenses nothing in this project.
"""

import functools
import random
from dataclasses import dataclass, replace
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.llm.models import LARGE, WIDE, checkpoint

TEXT = Path(__file__).with_name("english.txt")


@dataclass(frozen=True)
class Workload:
    """With no `steps`, the prefill is timed, up to its first token. Otherwise only the steps are.

    The first `kept` tokens of each prompt are the same in every round, so that an engine can
    keep their keys and values instead of repeating a prefill that is not timed.
    """

    title: str
    prompt_tokens: int
    steps: int = 0
    sequences: int = 1
    kept: int = 0

    @property
    def timed_tokens(self) -> int:
        return self.sequences * (self.steps or self.prompt_tokens)

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.steps + 1


WORKLOADS = {
    "prefill": Workload("Prefill 512", 512),
    "decode": Workload("Decode", 8, steps=128),
    "long": Workload("Decode after 2,048", 2048, steps=64, kept=2047),
    "batch": Workload("16 sequences", 32, steps=32, sequences=16, kept=31),
}
FEWER_STEPS = {WIDE: {"decode": 16}, "1.7b": {"decode": 32, "long": 32, "batch": 16}}
WARM_UP = Workload("Warm-up", 32, steps=4)


def workloads_for(model: str) -> dict[str, Workload]:
    """Larger models take fewer steps, each of which is longer."""
    steps = FEWER_STEPS.get(model, {})
    return {
        key: replace(workload, steps=steps.get(key, workload.steps))
        for key, workload in WORKLOADS.items()
        if model not in LARGE or key in ("prefill", "decode")
    }


@functools.cache
def text_tokens(model: str) -> list[int]:
    tokenizer = Tokenizer.from_file(str(checkpoint(model) / "tokenizer.json"))
    return tokenizer.encode(TEXT.read_text(), add_special_tokens=False).ids


def prompts(model: str, workload: Workload, round_number: int) -> list[list[int]]:
    """Passages of the text: the same for every engine, and different in every round."""
    tokens = text_tokens(model)
    tokens = tokens * (workload.prompt_tokens // len(tokens) + 1)  # The longest prompts repeat it.

    def passage(length: int, *seed: object) -> list[int]:
        start = random.Random(repr((workload, *seed))).randrange(len(tokens) - length)
        return tokens[start : start + length]

    fresh = workload.prompt_tokens - workload.kept
    return [
        passage(workload.kept, sequence) + passage(fresh, sequence, round_number)
        for sequence in range(workload.sequences)
    ]
