"""Run Braze and other CPU engines interleaved, and print speed, ratios and quality as Markdown."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import describe_machine, positive, progress
from benchmarks.llm import costs, quality, report, speed
from benchmarks.llm.engines import CONTENDERS, installed
from benchmarks.llm.models import CACHE, LARGE, TITLES, WIDE
from benchmarks.llm.workloads import WORKLOADS, workloads_for

COMPARISONS = ["quality", "settings", "speed"]
DEFAULT_ENGINES = [
    *("braze-int8", "ik-q8", "llama-q8", "openvino-int8"),
    *("braze-int4", "ik-q4km", "llama-q4km", "openvino-int4"),
]
# A figure, after the keys under which it goes in the results.
Figures = Iterator[tuple[tuple[str, ...], object]]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.llm",
        description=__doc__,
        epilog=f"Converted models, and the peers' KL and fastest settings, are kept in {CACHE}.",
    )

    def choose(flag: str, choices: list[str], text: str, default: list[str] | None = None) -> None:
        text = f"{text}, of: {', '.join(choices)} (default: {' '.join(default or ['all'])})"
        parser.add_argument(
            flag, nargs="+", choices=choices, default=default or choices, metavar="NAME", help=text
        )

    choose("--parts", [*COMPARISONS, *costs.PARTS], "what to measure", ["quality", "speed"])
    choose("--models", list(TITLES), "models", ["1.7b"])
    choose("--engines", list(CONTENDERS), "engines", DEFAULT_ENGINES)
    choose("--workloads", list(WORKLOADS), "workloads for speed")
    choose("--paths", list(quality.PATHS), "paths for quality")
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    parser.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="add each figure to this file when it is measured, and report all that it holds",
    )
    return parser


def engines_for(model: str, arguments: argparse.Namespace) -> list[str]:
    return [
        name
        for name in arguments.engines
        if model not in LARGE or CONTENDERS[name].module in ("braze", "llama_cpp")
    ]


def measure_quality(model: str, names: list[str], paths: list[str]) -> Figures:
    for name in names if model != WIDE else []:  # Its weights are random.
        for key, figure in quality.measure(model, CONTENDERS[name], paths):
            progress(f"{model}: {CONTENDERS[name].title}, {quality.PATHS.get(key, key)}: {figure}")
            yield ("quality", model, name, key), figure


def measure(part: str, model: str, arguments: argparse.Namespace, results: dict) -> Figures:
    names = engines_for(model, arguments)
    if part == "quality":
        yield from measure_quality(model, names, arguments.paths)
    elif part in costs.PARTS:
        yield (part, model), costs.PARTS[part][1](model, arguments.rounds)
    else:
        keys = [key for key in workloads_for(model) if key in arguments.workloads]
        settings = {name: speed.fastest_settings(model, CONTENDERS[name], keys) for name in names}
        for name, fastest in settings.items():
            progress(f"{model}: {CONTENDERS[name].title} is timed with {fastest}")
        if part == "settings":
            return
        for key, figures in speed.measure(model, settings, keys, arguments.rounds):
            print(report.workload_table(model, key, figures), flush=True)
            yield ("speed", model, key), figures
        if any(CONTENDERS[name].is_peer for name in names):  # Which peers count depends on KL.
            known = results.get("quality", {}).get(model, {})
            missing = [name for name in names if report.kl_of(name, known) is None]
            yield from measure_quality(model, missing, ["prefill"])


def starting_results(arguments: argparse.Namespace) -> dict:
    """Finds every peer now, and not after an hour of measuring the others."""
    results = {"machine": describe_machine(["braze", "torch", "transformers"]), "peers": {}}
    if arguments.json and arguments.json.exists():
        saved = json.loads(arguments.json.read_text())
        if saved.get("machine") != results["machine"]:
            raise SystemExit(f"{arguments.json} is from another machine or other versions.")
        results = saved
    if set(arguments.parts) & set(COMPARISONS):
        names = (name for model in arguments.models for name in engines_for(model, arguments))
        for package in (CONTENDERS[name].package for name in names if CONTENDERS[name].is_peer):
            version = installed.version(package)
            if results["peers"].setdefault(package, version) != version:
                raise SystemExit(f"{arguments.json} is from another version of {package}.")
    return results


def main() -> None:
    parser = make_parser()
    arguments = parser.parse_args()
    try:
        results = starting_results(arguments)
    except installed.MissingPeerError as error:
        parser.error(f"{error} Or leave it out of --engines.")
    try:
        for part in arguments.parts:
            for model in arguments.models:
                for (*parents, key), figure in measure(part, model, arguments, results):
                    node = results
                    for parent in parents:
                        node = node.setdefault(parent, {})
                    node[key] = figure
                    if arguments.json:
                        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    finally:  # A failure or Ctrl-C keeps what was already measured.
        print("\n".join(report.tables(results)))


if __name__ == "__main__":
    main()
