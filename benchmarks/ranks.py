"""A model on two ranks against one process, on the same cores, with int8 weights.

Run `python -m benchmarks.ranks`.
"""

import argparse
from contextlib import ExitStack
from functools import partial

from benchmarks import harness
from benchmarks.llm.models import TITLES
from benchmarks.llm.speed import tokens_per_second
from benchmarks.llm.worker import Worker
from benchmarks.llm.workloads import WARM_UP, WORKLOADS

ALONE = "One process"
TENSOR = {"tensor_parallel_size": 2}
LAYOUTS = {
    ALONE: {},
    "Tensor": TENSOR,
    "Tensor, with overlap": TENSOR | {"settings": {"overlap": True}},
    "Tensor, through gloo": TENSOR | {"settings": {"fused_allreduce": 0}},
    "Pipeline": {"pipeline_parallel_size": 2},
    "Data": {"data_parallel_size": 2, "enable_expert_parallel": False},
}
MIXTURE_LAYOUTS = {"Expert": {"data_parallel_size": 2, "enable_expert_parallel": True}}
TIMED = [WORKLOADS[key] for key in ("prefill", "decode", "batch")]


def main() -> None:
    layouts = LAYOUTS | MIXTURE_LAYOUTS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(TITLES), default="360m")
    parser.add_argument("--layouts", nargs="+", choices=list(layouts), default=list(LAYOUTS))
    parser.add_argument("--rounds", type=harness.positive, default=5)
    options = parser.parse_args()
    with ExitStack() as stack:
        workers = {}
        for name in dict.fromkeys([ALONE, *options.layouts]):
            worker = Worker(
                "benchmarks.llm.engines.braze:Engine", options.model, "int8", **layouts[name]
            )
            workers[name] = stack.enter_context(worker)
            tokens_per_second(options.model, worker, WARM_UP, 0)
        rows = {name: [name] for name in workers}
        for workload in TIMED:
            runs = {
                name: partial(tokens_per_second, options.model, worker, workload)
                for name, worker in workers.items()
            }
            speeds = harness.medians(harness.interleave(runs, options.rounds))
            for name, speed in speeds.items():
                rows[name].append(f"{speed:,.1f} ({speed / speeds[ALONE]:.2f})")
        whole = workers[ALONE].call("weight_bytes")
        for name, worker in workers.items():
            rows[name].append(f"{worker.call('largest_share_bytes') / whole:.0%}")
    title = f"{TITLES[options.model]}: tokens per second, and the ratio to one process"
    header = ["Layout", *(workload.title for workload in TIMED), "Most weights on a rank"]
    print(harness.table(title, header, rows.values()))
    print(harness.describe_machine(["torch"]))


if __name__ == "__main__":
    main()
