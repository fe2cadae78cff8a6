"""Runs every causal-LM type of transformers through the adapter, and writes the docs' table.

`make sweep` runs it. Given some types, it only reports on those.
"""

import argparse
import gc
import os
import re
import resource
import sys
import tempfile
import textwrap
import warnings
from collections import defaultdict, deque
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from braze import LLM, settings
from braze.errors import ModelError
from braze.llm.models import FAMILIES
from tests.llm.small_models import TOLERANCE, largest_error, write_small_model

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
PROCESSES, CPU_SECONDS, MEMORY_BYTES = 3, 120, 8 << 30
PAGED, UNTRACED = "Paged", "Paged, with no launch graph"
OWN, BY_TOKEN = "Own cache", "Own cache, a token at a time"
REFUSED, FAILED = "Refused", "FAILED"
# AutoModelForCausalLM cannot build these here, so their config alone must get them refused.
NO_CHECKPOINT = "gemma3n", "musicgen", "musicgen_melody"


def check(model_type):
    """How the type runs, and a remark."""
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if model_type in NO_CHECKPOINT:
            oracle = transformers.CONFIG_MAPPING[model_type]().save_pretrained(name)
        else:
            oracle = write_small_model(Path(name), model_type)
        try:
            llm = LLM(name, model_impl="transformers", quantization="none", kv_cache_tokens=2048)
        except ModelError as error:
            return REFUSED, str(error).partition("through transformers: ")[2].replace(name, "it")
        said = " ".join(str(each.message) for each in caught if name in str(each.message))
        clues = {"token at a time": BY_TOKEN, "own cache": OWN, "no launch graph": UNTRACED}
        way = next((way for clue, way in clues.items() if clue in said), PAGED)
        error = largest_error(llm, oracle, half_keys=way in (PAGED, UNTRACED))
        return way if error < TOLERANCE else FAILED, f"error {error:.0e} {said.replace(name, 'it')}"


def start(model_type):
    """Check it in a child, so that a runaway ends only that. Gives a function that waits."""

    def work(pipe):
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        try:
            pipe.send(check(model_type))
        except Exception as error:
            pipe.send((FAILED, f"{error!r:.400}"))
        os._exit(0)

    def result():
        try:
            return ours.recv()
        except EOFError:
            return FAILED, "its process died"
        finally:
            child.join()

    context = get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=work, args=[theirs])
    child.start()
    theirs.close()
    return result


def sweep(model_types):
    running = deque()
    for model_type in model_types:
        running.append((model_type, start(model_type)))
        if len(running) == PROCESSES:
            yield running.popleft()
    yield from running


def table(results):
    groups = defaultdict(list)
    for model_type, (way, remark) in results.items():
        reason, _, error = remark.partition(" (")
        if reason.endswith(("built", "on text")):  # Then transformers' own words say more.
            reason += f" ({error.partition(': ')[2].partition('.')[0]})"
        label = f"{REFUSED}: {reason}" if way == REFUSED else way
        groups[label].append(f"**`{model_type}`**" if model_type in FAMILIES else f"`{model_type}`")
    agreeing = sum(way != REFUSED for way, _ in results.values())
    order = dict.fromkeys([PAGED, UNTRACED, OWN, BY_TOKEN, *sorted(groups)])
    summary = (
        f"Of the {len(results)} causal-LM types in transformers {transformers.__version__}, "
        f"{agreeing} agree with it, and {len(results) - agreeing} are refused. "
        "Those in bold also have a native family."
    )
    rows = [f"| {x} | {len(groups[x])} | {', '.join(groups[x])} |" for x in order if groups[x]]
    return "\n".join([summary, "", "| Way | Types | `model_type` |", "|---|---:|---|", *rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="model_type")
    chosen = parser.parse_args().types
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    results = {}
    with settings.override(device="cpu", weight_cache_size=0):
        check("llama")  # The children inherit its imports and kernels.
        gc.freeze()
        for model_type, result in sweep(chosen or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
            way, remark = results[model_type] = result()
            print(f"{model_type}: {way}: {textwrap.shorten(remark, 400)}", flush=True)
        gc.unfreeze()
    if failed := [name for name, (way, _) in results.items() if way == FAILED]:
        sys.exit(f"Neither right nor refused: {', '.join(failed)}")
    if not chosen:
        between = re.compile(r"(?<=<!-- make sweep -->\n).*?(?=\n<!-- end -->)", re.DOTALL)
        PAGE.write_text(between.sub(lambda _: table(results), PAGE.read_text()))


if __name__ == "__main__":
    main()
