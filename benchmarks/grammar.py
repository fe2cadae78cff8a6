"""What a grammar costs: decoding with it, against as many free tokens in the same process."""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import braze
from benchmarks.harness import describe_machine, interleave, positive, table
from benchmarks.llm.models import TITLES, checkpoint

TOKENS = 96
_PERSON = {
    "name": {"type": "string"},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["engineer", "teacher", "nurse"]},
    "about": {"type": "string"},
}
_RECORD = {"properties": _PERSON, "required": list(_PERSON), "additionalProperties": False}
# They run long, and timing stops when a sequence ends, so every step has the whole batch.
FORMS = {
    "JSON schema": {
        "json": {"type": "array", "items": {"type": "object", **_RECORD}, "minItems": 9}
    },
    "Regex that counts words": {"regex": r"([A-Z][a-z]+( [a-z]+){2,9}\. ){40}"},
    "Free text, as beside tools": {"grammar": "start: /(?s:.*)/ <|im_start|> %json {}"},
}


def step_seconds(llm: braze.LLM, form: dict | None, batch: int, seed: int) -> float:
    """The mean time of a decode step, with the making of its masks."""
    structure = form and braze.StructuredOutputsParams(**form)
    params = braze.SamplingParams(
        n=batch,
        max_tokens=TOKENS,
        temperature=0.7,
        seed=seed,
        ignore_eos=form is None,
        structured_outputs=structure,
    )
    prompt = llm.prepare_chat([{"role": "user", "content": "Describe some people."}])
    sequences = llm.new_request(prompt, params).sequences
    llm.engine.add(sequences)
    while not all(each.generated for each in sequences):
        llm.engine.step(offline=True)
    steps, start = 0, time.perf_counter()
    while not any(each.finish_reason for each in sequences):
        llm.engine.step(offline=True)
        steps += 1
    seconds = time.perf_counter() - start
    llm.engine.cancel(sequences)
    return seconds / steps


def compile_seconds(llm: braze.LLM, form: dict) -> float:
    prompt, start = llm.prepare_prompt("a"), time.perf_counter()
    structure = braze.StructuredOutputsParams(**form)
    llm.new_request(prompt, braze.SamplingParams(structured_outputs=structure))
    return time.perf_counter() - start


def steps_beside_compiling(llm: braze.LLM) -> tuple[float, list[float]]:
    """The time that another thread takes to compile a large schema, and each step's meanwhile."""
    fields = {f"field_{number}": {"type": "object", **_RECORD} for number in range(300)}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    stream = llm.stream("Once", braze.SamplingParams(max_tokens=None, ignore_eos=True))
    next(stream)
    with ThreadPoolExecutor(1) as pool:
        compiling, times = (
            pool.submit(compile_seconds, llm, {"json": schema}),
            [time.perf_counter()],
        )
        while len(times) < 2 or not compiling.done():
            llm.engine.step()
            times.append(time.perf_counter())
    stream.close()
    return compiling.result(), [end - start for start, end in pairwise(times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["135m", "360m"], default="135m")
    parser.add_argument("--rounds", type=positive, default=9)
    options = parser.parse_args()
    llm = braze.LLM(checkpoint(options.model), device="cpu", speculative_config={"method": "none"})
    start = time.perf_counter()
    llm.prepare_grammars()
    indexing = time.perf_counter() - start
    rows = {name: [name, f"{compile_seconds(llm, FORMS[name]) * 1e3:.1f} ms"] for name in FORMS}
    for batch in (1, 16):
        sides = {"none": None, **FORMS}
        runs = {name: partial(step_seconds, llm, form, batch) for name, form in sides.items()}
        samples = interleave(runs, options.rounds)
        for name in FORMS:
            shares = (
                free / held for free, held in zip(samples["none"], samples[name], strict=True)
            )
            rows[name].append(f"{statistics.median(shares):.1%}")
    print(describe_machine(["torch", "llguidance"]), end="\n\n")
    title = f"{TITLES[options.model]}: decode speed as a share of that with no grammar"
    print(table(title, ["Grammar", "Compiling", "One sequence", "16 sequences"], rows.values()))
    print(f"Indexing the vocabulary, once: {indexing:.2f} s")
    seconds, steps = steps_beside_compiling(llm)
    print(
        f"A schema of 1,500 properties compiles in {seconds:.2f} s. Another request's steps "
        f"meanwhile: median {statistics.median(steps) * 1e3:.0f} ms, most {max(steps) * 1e3:.0f} ms"
    )


if __name__ == "__main__":
    main()
