"""Markdown tables of results, which are keyed by part and then by model."""

import statistics
from collections.abc import Iterator

from benchmarks.harness import table
from benchmarks.llm.costs import PARTS
from benchmarks.llm.engines import CONTENDERS
from benchmarks.llm.models import TITLES
from benchmarks.llm.quality import PATHS
from benchmarks.llm.workloads import WORKLOADS

KL_ALLOWANCE = 2  # A peer whose KL is over this many times Braze's is no like-for-like peer.
BASELINES = {"braze-int8": "llama-q8", "braze-int4": "llama-q4km"}


def median_speeds(results: dict) -> dict[str, float]:
    """One workload's, in the order of `CONTENDERS`."""
    return {
        name: statistics.median(results[name]["speeds"]) for name in CONTENDERS if name in results
    }


def kl_of(name: str, quality: dict) -> float | None:
    return quality.get(name, {}).get("prefill")


def over_fastest(ours: str, peers: list[str], speeds: dict[str, float]) -> str:
    if not peers:
        return "no such peer"
    fastest = max(peers, key=speeds.get)
    return f"**{speeds[ours] / speeds[fastest]:.2f}** ({CONTENDERS[fastest].title})"


def ratio_rows(results: dict, quality: dict) -> dict[str, str]:
    """One workload's cells, by row label."""
    speeds, cells = median_speeds(results), {}
    peers = [name for name in speeds if CONTENDERS[name].is_peer]
    for name in (name for name in speeds if name not in peers):
        ours = CONTENDERS[name]
        if peers and all(kl_of(each, quality) is not None for each in [name, *peers]):
            allowed = KL_ALLOWANCE * kl_of(name, quality)
            close = [each for each in peers if kl_of(each, quality) <= allowed]
            label = f"{ours.format} over the fastest peer within {KL_ALLOWANCE} times its KL"
            cells[label] = over_fastest(name, close, speeds)
        if alike := [each for each in peers if CONTENDERS[each].bits == ours.bits]:
            label = f"{ours.format} over the fastest {ours.bits}-bit peer, of any KL"
            cells[label] = over_fastest(name, alike, speeds)
        if (baseline := BASELINES.get(name)) in speeds:
            label = f"{ours.format} over {CONTENDERS[baseline].title}"
            cells[label] = f"{speeds[name] / speeds[baseline]:.2f}"
        if limits := results[name].get("limits"):
            share = speeds[name] / statistics.median(limits)
            cells[f"{ours.format}, share of the limit"] = f"{share:.0%}"
    return cells


def from_columns(title: str, columns: dict[str, dict[str, str]]) -> str:
    labels = dict.fromkeys(label for cells in columns.values() for label in cells)
    rows = [[label, *(cells.get(label, "") for cells in columns.values())] for label in labels]
    return table(title, ["", *columns], rows)


def workload_table(model: str, key: str, results: dict) -> str:
    """Every round of one workload."""
    rows = [
        [
            CONTENDERS[name].title,
            results[name]["setting"],
            f"{speed:.1f}",
            ", ".join(f"{each:.1f}" for each in results[name]["speeds"]),
        ]
        for name, speed in median_speeds(results).items()
    ]
    title = f"{TITLES[model]}: {WORKLOADS[key].title}"
    return table(title, ["", "Setting", "Tokens/s", "Rounds"], rows)


def speed_tables(model: str, results: dict, quality: dict) -> Iterator[str]:
    workloads = {each.title: results[key] for key, each in WORKLOADS.items() if key in results}
    speeds = {
        title: {CONTENDERS[name].title: f"{x:.1f}" for name, x in median_speeds(column).items()}
        for title, column in workloads.items()
    }
    yield from_columns(f"{TITLES[model]}: tokens per second", speeds)
    ratios = {title: ratio_rows(column, quality) for title, column in workloads.items()}
    if any(ratios.values()):
        yield from_columns(f"{TITLES[model]}: Braze beside its peers", ratios)


def quality_table(model: str, quality: dict) -> str:
    columns = {}
    for key, title in ({"bytes": "Weights, MB"} | PATHS).items():
        figures = {name: quality[name][key] for name in CONTENDERS if key in quality.get(name, {})}
        for name, figure in figures.items():
            cell = f"{figure / 1e6:,.1f}" if key == "bytes" else f"{figure:.3g}"
            if (baseline := BASELINES.get(name)) in figures:
                cell += f" ({figure / figures[baseline]:.3f} x {CONTENDERS[baseline].format})"
            columns.setdefault(title, {})[CONTENDERS[name].title] = cell
    return from_columns(f"{TITLES[model]}: size and accuracy", columns)


def tables(results: dict) -> Iterator[str]:
    versions = "".join(f" {name} {version}." for name, version in results["peers"].items())
    yield f"{results['machine']}{versions}\n"
    for model, speeds in results.get("speed", {}).items():
        yield from speed_tables(model, speeds, results.get("quality", {}).get(model, {}))
    for model, quality in results.get("quality", {}).items():
        yield quality_table(model, quality)
    for part, (title, _) in PARTS.items():
        columns = {
            TITLES[model]: {label: f"{value:.2f}" for label, value in figures.items()}
            for model, figures in results.get(part, {}).items()
        }
        if columns:
            yield from_columns(title, columns)
