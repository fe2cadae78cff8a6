"""The parts of sampling that run on the host. `ops.sample` does the rest."""

from hashlib import blake2b

import torch

from braze.llm.outputs import Logprob
from braze.llm.sampling.params import SamplingParams
from braze.llm.sequence import Sequence
from braze.llm.text.tokenizer import Tokenizer


def next_uniform(sequence: Sequence) -> float:
    """The random number in [0, 1) that picks the sequence's next token.

    It is a hash of the seed and the position, so batching, pre-emption and interrupts cannot
    shift it. Its 24 bits are exact in float32.
    """
    counter = b"%d %d %d" % (sequence.seed, sequence.index, sequence.generated)
    return int.from_bytes(blake2b(counter, digest_size=3).digest()) / 2**24


def has_penalties(params: SamplingParams) -> bool:
    return bool(
        params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    )


def penalized(logits: torch.Tensor, sequence: Sequence) -> torch.Tensor:
    """Repetition counts the prompt and the output; presence and frequency only the output."""
    params = sequence.params
    history = torch.tensor(sequence.token_ids)
    # Counted on the host, which would otherwise wait to learn the result's size.
    counted = torch.unique(history[sequence.prompt_length :], return_counts=True)
    tokens, output, counts = (each.to(logits.device) for each in (history, *counted))
    result, seen = logits.clone(), logits[tokens]
    penalty = params.repetition_penalty
    result[tokens] = torch.where(seen > 0, seen / penalty, seen * penalty).nan_to_num()
    result[output] -= params.presence_penalty + params.frequency_penalty * counts
    return result


def top_logprobs(
    logits: torch.Tensor, chosen: int, count: int, tokenizer: Tokenizer
) -> dict[int, Logprob]:
    """The chosen token and the `count` likeliest, before penalties and temperature."""
    logprobs = logits.log_softmax(0)
    values, tokens = logprobs.topk(min(count, len(logprobs)))
    ranked = {chosen: (float(logprobs[chosen]), int((logits > logits[chosen]).sum()) + 1)}
    for rank, (token, value) in enumerate(zip(tokens.tolist(), values.tolist(), strict=True), 1):
        ranked[token] = value, rank
    return {
        token: Logprob(value, rank, tokenizer.token_text(token))
        for token, (value, rank) in ranked.items()
    }
