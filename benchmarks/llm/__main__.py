"""Run Braze and other CPU engines interleaved, and print speed, ratios and quality as Markdown."""

import argparse
import json
import time
from pathlib import Path

from benchmarks.harness import describe_machine, positive, progress
from benchmarks.llm import costs, quality, report, speed
from benchmarks.llm.engines import CONTENDERS
from benchmarks.llm.models import CACHE, LARGE, TITLES, WIDE
from benchmarks.llm.workloads import WORKLOADS, workloads_for

PARTS = ["speed", "quality", *costs.PARTS]
PACKAGES = [
    "braze",
    "torch",
    "transformers",
    "llama-cpp-python",
    "onnxruntime-genai",
    "ctranslate2",
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.llm",
        description=__doc__,
        epilog=f"Converted models and the peers' KL are kept in {CACHE}.",
    )

    def choose(flag: str, choices: list[str], text: str) -> None:
        text = f"{text}, of: {', '.join(choices)} (default: all)"
        parser.add_argument(
            flag, nargs="+", choices=choices, default=choices, metavar="NAME", help=text
        )

    choose("--parts", PARTS, "what to measure")
    choose("--models", list(TITLES), "models")
    choose("--engines", list(CONTENDERS), "engines for speed and quality")
    choose("--workloads", list(WORKLOADS), "workloads for speed")
    choose("--paths", ["prefill", "decode"], "paths for quality")
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    parser.add_argument(
        "--every-pair",
        action="store_true",
        help="time every engine on every workload; otherwise 4-bit engines run decode only, "
        "and braze-none is measured for quality only",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the figures here")
    return parser.parse_args()


def speed_plan(model: str, arguments: argparse.Namespace) -> dict[str, list[str]]:
    def is_timed(name: str, workload: str) -> bool:
        bits = CONTENDERS[name].bits
        if model in LARGE and not name.startswith(("braze", "llama")):
            return False
        return (
            arguments.every_pair
            or bits == 8
            or (bits == 4 and workload == "decode" and model not in LARGE)
        )

    plan = {
        workload: [name for name in arguments.engines if is_timed(name, workload)]
        for workload in workloads_for(model)
        if workload in arguments.workloads
    }
    return {workload: names for workload, names in plan.items() if names}


def measure(part: str, model: str, arguments: argparse.Namespace) -> dict:
    if part == "speed":
        return speed.measure(model, speed_plan(model, arguments), arguments.rounds)
    if part == "quality" and model in LARGE and model != WIDE:
        names = [name for name in arguments.engines if name in ("braze-int8", "llama-q8")]
        return quality.measure(model, names, [each for each in arguments.paths if each != "decode"])
    if model in LARGE:
        return {}
    if part == "quality":
        return quality.measure(model, arguments.engines, arguments.paths)
    return costs.PARTS[part][1](model, arguments.rounds)


def add_peer_quality(results: dict) -> None:
    """Which 8-bit peer is best depends on their KL, even in a run that asks only for speed."""
    for model, workloads in results.get("speed", {}).items():
        timed = {name for contenders in workloads.values() for name in contenders}
        peers = [name for name in CONTENDERS if name in timed and CONTENDERS[name].is_8_bit_peer]
        if model != WIDE and set(peers) - {"llama-q8"}:
            known = results.setdefault("quality", {}).setdefault(model, {})
            for name, kl in quality.measure(model, ["llama-q8", *peers], ["prefill"]).items():
                known.setdefault(name, {}).update(kl)


def main() -> None:
    arguments = parse_arguments()
    results = {"machine": describe_machine(PACKAGES), "rounds": arguments.rounds}
    try:
        for part in arguments.parts:
            for model in arguments.models:
                began = time.perf_counter()
                if figures := measure(part, model, arguments):
                    results.setdefault(part, {})[model] = figures
                    progress(f"{model}: {part} took {time.perf_counter() - began:.0f} s in all")
        add_peer_quality(results)
    finally:  # A failure or Ctrl-C keeps what was already measured.
        print("\n".join(report.tables(results)))
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
