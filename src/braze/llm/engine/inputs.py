"""A step's inputs as tensors, at addresses that never change, so that a graph can replay it."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from braze.llm.cache.spec import PAGE_SIZE, Retention
from braze.llm.cache.storage import LayerCache, PagedCache, RecurrentCache, Tensors
from braze.llm.engine.plan import Chunk
from braze.llm.layers.batch import Batch
from braze.llm.limits import MAX_STEP_SEQUENCES, MAX_STEP_TOKENS
from braze.llm.sampling.constraints import mask_words
from braze.llm.sampling.sampler import SamplingRows, SamplingSpec
from braze.runtime.arithmetic import round_up
from braze.runtime.memory import allocate


class Shape(NamedTuple):
    """All that a step's graph depends on. Padding to fewer shapes would cost a CPU real time."""

    tokens: int
    sequences: int
    sampled: int  # rows of logits that give a token
    outputs: int  # all rows of logits
    replica_rows: tuple[tuple[int, int], ...]
    has_adapters: bool
    has_masks: bool


class TokenMasks:
    """The tokens that each sampled row may draw. Only a step that has a mask touches them."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._host = allocate((MAX_STEP_SEQUENCES, mask_words(vocab_size)), torch.int32)
        self._bytes = self._host.numpy().reshape(-1).view("uint8").data
        self._everything = b"\xff" * (4 * mask_words(vocab_size))
        self.rows = self._host.to(device)

    def write(self, chunks: Sequence[Chunk]) -> bool:
        """`chunks` are those that are sampled. Returns whether any has a mask."""
        size = len(self._everything)
        if not size or not any(chunk.has_masks for chunk in chunks):
            return False
        row = 0
        for chunk in chunks:
            unused = [None] * (chunk.draws - len(chunk.drafts) - 1)
            for mask in (*unused, chunk.allowed, *chunk.drafts):
                self._bytes[row * size : (row := row + 1) * size] = mask or self._everything
        if self.rows is not self._host:
            self.rows[:row] = self._host[:row]
        return True


class StepInputs:
    """Every input of a step, in one block: written on the host, and copied to a device at once."""

    def __init__(self, pools: Sequence[Retention], max_pages: int, device: torch.device) -> None:
        self._pools, self._max_pages = list(pools), max_pages
        tokens, sequences, count = MAX_STEP_TOKENS, MAX_STEP_SEQUENCES, len(pools)
        starts = round_up(sequences + 1, 4)  # Triton compiles anew for an unaligned address.
        shapes: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(("token_ids", "positions", "output_rows"), (tokens,)),
            "output_positions": (tokens,),
            **dict.fromkeys(("token_adapters", "output_adapters"), (tokens,)),
            **dict.fromkeys(("context_lengths", *SamplingRows._fields), (sequences,)),
            **dict.fromkeys(("query_starts", "output_starts"), (starts,)),
            "slots": (count, tokens),
            **dict.fromkeys(("sources", "targets"), (count, sequences)),
            "page_tables": (sequences, count, max_pages),  # Last, so unused rows need no copy.
        }
        sizes = [torch.Size(shape).numel() for shape in shapes.values()]

        def fields(block: torch.Tensor) -> dict[str, torch.Tensor]:
            floats = ("temperature", "top_p", "min_p", "uniform")
            return {
                name: (part.view(torch.float32) if name in floats else part).view(shape)
                for (name, shape), part in zip(
                    shapes.items(), block.split_with_sizes(sizes), strict=True
                )
            }

        self._host_block = torch.zeros(sum(sizes), dtype=torch.int32, device="cpu")
        self._block = self._host_block.to(device)
        self._host = {name: part.numpy() for name, part in fields(self._host_block).items()}
        self._fields = fields(self._block)

    def write(
        self,
        chunks: Sequence[Chunk],
        tables: Sequence[Sequence["array[int]"]],
        samplings: Sequence[SamplingSpec],
        adapters: Sequence[int],
    ) -> tuple[int, int]:
        """Describe `chunks`, each with its page tables. Returns the count of tokens and outputs."""
        host, has_adapters = self._host, any(adapters)
        row = outputs = 0
        for place, chunk in enumerate(chunks):
            start, count = chunk.start, len(chunk.token_ids)
            end, rows = start + count, slice(row, row + count)
            host["token_ids"][rows] = chunk.token_ids
            host["positions"][rows] = range(start, end)
            if has_adapters:
                host["token_adapters"][rows] = adapters[place]
                host["output_adapters"][outputs : outputs + chunk.outputs] = adapters[place]
            for pool, table in enumerate(tables[place]):
                if self._pools[pool].is_recurrent:
                    host["sources"][pool, place], host["targets"][pool, place] = chunk.states or (
                        table[(start - 1) // PAGE_SIZE] if start else -1,
                        table[(end - 1) // PAGE_SIZE],
                    )
                    continue
                host["page_tables"][place, pool, : len(table)] = table
                host["slots"][pool, rows] = [
                    table[each // PAGE_SIZE] * PAGE_SIZE + each % PAGE_SIZE
                    for each in range(start, end)
                ]
            row += count
            host["query_starts"][place + 1] = row
            host["context_lengths"][place] = end
            is_drawn = chunk.draws > 0
            for output in range(row - chunk.outputs, row):
                host["output_rows"][outputs] = output
                host["output_positions"][outputs] = position = end - row + output
                if is_drawn:
                    self._write_sampling(outputs, samplings[place], position + 1)
                outputs += 1
            host["output_starts"][place + 1] = outputs
        if self._block is not self._host_block:
            unused = (MAX_STEP_SEQUENCES - len(chunks)) * len(self._pools) * self._max_pages
            used = len(self._block) - unused
            self._block[:used] = self._host_block[:used]
        return row, outputs

    def batch(self, shape: Shape) -> Batch:
        fields, tokens, sequences = self._fields, shape.tokens, shape.sequences
        return Batch(
            token_ids=fields["token_ids"][:tokens],
            positions=fields["positions"][:tokens],
            query_starts=fields["query_starts"][: sequences + 1],
            context_lengths=fields["context_lengths"][:sequences],
            output_rows=None if shape.outputs == tokens else fields["output_rows"][: shape.outputs],
            output_positions=fields["output_positions"][: shape.outputs],
            output_starts=fields["output_starts"][: sequences + 1],
        )

    def adapters(self, shape: Shape) -> list[torch.Tensor]:
        """The adapter of each token and of each output, if any sequence has one."""
        counts = {"token_adapters": shape.tokens, "output_adapters": shape.outputs}
        return [self._fields[name][:count] for name, count in counts.items() if shape.has_adapters]

    def cache(self, shape: Shape, retention: Retention, tensors: Tensors) -> LayerCache:
        fields, pool, sequences = self._fields, self._pools.index(retention), shape.sequences
        if retention.is_recurrent:
            return RecurrentCache(
                tensors, *(fields[each][pool, :sequences] for each in ("sources", "targets"))
            )
        table = fields["page_tables"][:sequences, pool]
        return PagedCache(tensors, table, fields["slots"][pool, : shape.tokens])

    def sampling(self, rows: slice) -> SamplingRows:
        return SamplingRows(*(self._fields[name][rows] for name in SamplingRows._fields))

    def _write_sampling(self, row: int, sampling: SamplingSpec, position: int) -> None:
        host = self._host
        host["temperature"][row] = sampling.temperature
        if sampling.temperature:
            host["top_k"][row] = sampling.top_k
            host["top_p"][row] = sampling.top_p
            host["min_p"][row] = sampling.min_p
            host["uniform"][row] = sampling.uniform(position)
