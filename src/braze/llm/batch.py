"""A step's work as tensors, at addresses that never change, so that a graph can replay it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from braze.llm.kv_cache import PAGE_SIZE
from braze.llm.sampler import next_uniform
from braze.llm.scheduler import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS, Chunk

_MIN_TEMPERATURE = 1e-5  # Below this, dividing by it could overflow; the result is greedy anyway.
_FLOAT = torch.finfo(torch.float32)
_MAX_INT = torch.iinfo(torch.int32).max


@dataclass(frozen=True, slots=True)
class Batch:
    """What a model needs to know. Tokens are packed, one sequence after another."""

    token_ids: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    page_table: torch.Tensor
    query_starts: torch.Tensor
    context_lengths: torch.Tensor
    output_rows: torch.Tensor | None  # the tokens whose logits are wanted; None for all


class Sampling(NamedTuple):
    """The arguments of `ops.sample`, a row for each sequence."""

    temperature: torch.Tensor
    top_k: torch.Tensor
    top_p: torch.Tensor
    min_p: torch.Tensor
    uniform: torch.Tensor


class BatchBuffers:
    """Every input of a step, in one block: written on the host, and copied to a device at once."""

    def __init__(self, max_pages: int, device: torch.device) -> None:
        self._max_pages = max_pages
        tokens, sequences = MAX_STEP_TOKENS, MAX_STEP_SEQUENCES
        sizes = dict.fromkeys(("token_ids", "positions", "slots"), tokens)
        sizes |= dict.fromkeys(("context_lengths", "last_rows", *Sampling._fields), sequences)
        sizes |= {"query_starts": sequences + 1, "page_table": sequences * max_pages}

        def fields(block: torch.Tensor) -> dict[str, torch.Tensor]:
            parts = dict(zip(sizes, block.split_with_sizes(list(sizes.values())), strict=True))
            floats = ("temperature", "top_p", "min_p", "uniform")
            return parts | {name: parts[name].view(torch.float32) for name in floats}

        self._host_block = torch.zeros(sum(sizes.values()), dtype=torch.int32, device="cpu")
        self._block = self._host_block.to(device)
        self._host = {name: part.numpy() for name, part in fields(self._host_block).items()}
        self._fields = fields(self._block)
        self.token_ids = self._fields["token_ids"]

    def write(self, chunks: list[Chunk]) -> int:
        """Describe `chunks`, and return how many tokens they hold."""
        host = self._host
        token_ids, positions, slots = host["token_ids"], host["positions"], host["slots"]
        row = 0
        for place, (sequence, start, end) in enumerate(chunks):
            pages = sequence.pages
            for position in range(start, end):
                token_ids[row] = sequence.token_ids[position]
                positions[row] = position
                slots[row] = pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
                row += 1
            table_start = place * self._max_pages
            host["page_table"][table_start : table_start + len(pages)] = pages
            host["query_starts"][place + 1] = row
            host["context_lengths"][place] = end
            host["last_rows"][place] = row - 1

            params = sequence.params
            if params.temperature < _MIN_TEMPERATURE:
                host["temperature"][place] = 0
                host["top_p"][place] = 1
            else:
                host["temperature"][place] = min(params.temperature, _FLOAT.max)
                host["top_k"][place] = min(max(params.top_k, 0), _MAX_INT)
                host["top_p"][place] = max(params.top_p, _FLOAT.tiny)
                host["min_p"][place] = params.min_p
                host["uniform"][place] = next_uniform(sequence)
        if self._block is not self._host_block:
            used = len(self._block) - (MAX_STEP_SEQUENCES - len(chunks)) * self._max_pages
            self._block[:used] = self._host_block[:used]
        return row

    def batch(self, tokens: int, sequences: int, outputs: int) -> Batch:
        """With logits wanted for every token, or else for the last of the first `outputs`."""
        fields = self._fields
        return Batch(
            token_ids=fields["token_ids"][:tokens],
            positions=fields["positions"][:tokens],
            slots=fields["slots"][:tokens],
            page_table=fields["page_table"].view(-1, self._max_pages)[:sequences],
            query_starts=fields["query_starts"][: sequences + 1],
            context_lengths=fields["context_lengths"][:sequences],
            output_rows=None if outputs == tokens else fields["last_rows"][:outputs],
        )

    def sampling(self, rows: slice) -> Sampling:
        return Sampling(*(self._fields[name][rows] for name in Sampling._fields))
