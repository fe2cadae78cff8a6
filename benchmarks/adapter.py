"""A model through the transformers adapter, against its native family in the same process."""

import argparse
import time
from functools import partial

import braze
from benchmarks.harness import describe_machine, interleave, medians, positive, table
from benchmarks.llm.models import TITLES, checkpoint


def speed(
    llm: braze.LLM, sequences: int, prompt_tokens: int, new_tokens: int, _round: int
) -> float:
    """Tokens a second, of the prompt and the answer together."""
    prompts = [{"prompt_token_ids": list(range(prompt_tokens))}] * sequences
    params = braze.SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
    start = time.perf_counter()
    llm.generate(prompts, params)
    return sequences * (prompt_tokens + new_tokens - 1) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["135m", "360m"], default="360m")
    parser.add_argument("--rounds", type=positive, default=7)
    options = parser.parse_args()
    load = partial(braze.LLM, checkpoint(options.model), device="cpu", enable_prefix_caching=False)
    sides = {name: load(model_impl=name) for name in ("braze", "transformers")}
    rows = []
    for title, *work in (
        ("Decode, one sequence", 1, 1, 64),
        ("Decode, 16 sequences", 16, 1, 16),
        ("Prefill, 512 tokens", 1, 512, 1),
    ):
        runs = {name: partial(speed, llm, *work) for name, llm in sides.items()}
        interleave(runs, 1)  # Each side records its graph.
        native, adapter = medians(interleave(runs, options.rounds)).values()
        rows.append([title, f"{native:,.1f}", f"{adapter:,.1f}", f"{adapter / native:.2f}"])
    print(describe_machine(["torch", "transformers"]), end="\n\n")
    title = f"{TITLES[options.model]} in int8: median tokens/s"
    print(table(title, ["Work", "Native", "Through transformers", "Ratio"], rows))


if __name__ == "__main__":
    main()
