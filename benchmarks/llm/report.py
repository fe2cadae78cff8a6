"""Markdown tables of results, which are keyed by part and then by model."""

from collections.abc import Iterator

from benchmarks.harness import medians, table
from benchmarks.llm.costs import PARTS
from benchmarks.llm.engines import CONTENDERS
from benchmarks.llm.models import TITLES
from benchmarks.llm.workloads import workloads_for

KL_ALLOWANCE = 2  # An 8-bit peer whose KL is over this many times Q8_0's is no like-for-like peer.
RIVALS = {"braze-int8": ["llama-q8"], "braze-int4": ["llama-q4", "onnx-int4"]}
QUALITY_BASELINES = {8: "llama-q8", 4: "llama-q4"}


def best_speeds(workload_results: dict) -> dict[str, float]:
    """Each contender's median at its fastest setting."""
    return {
        name: max(speed for setting, speed in medians(settings).items() if setting != "limit")
        for name, settings in workload_results.items()
    }


def too_lossy(name: str, quality: dict) -> bool:
    if not CONTENDERS[name].is_8_bit_peer:
        return False
    kl, baseline = (quality.get(key, {}).get("prefill") for key in (name, "llama-q8"))
    return kl is not None and baseline is not None and kl > KL_ALLOWANCE * baseline


def speed_rows(results: dict, quality: dict) -> dict[str, str]:
    """One workload's cells, by row label."""
    cells = {}
    for name, settings in results.items():
        for setting, speed in medians(settings).items():
            if setting != "limit":
                label = CONTENDERS[name].title + ("" if setting == "default" else f", {setting}")
                spread = f"{min(settings[setting]):.1f}-{max(settings[setting]):.1f}"
                cells[label + " †" * too_lossy(name, quality)] = f"**{speed:.1f}** ({spread})"
    return cells


def ratio_rows(results: dict, quality: dict) -> dict[str, str]:
    speeds = best_speeds(results)
    peers = [
        name for name in speeds if CONTENDERS[name].is_8_bit_peer and not too_lossy(name, quality)
    ]
    cells = {}
    for name in (name for name in speeds if not CONTENDERS[name].is_peer):
        title, speed = CONTENDERS[name].title, speeds[name]
        for rival in (rival for rival in RIVALS.get(name, []) if rival in speeds):
            cells[f"{title} over {CONTENDERS[rival].title}"] = f"{speed / speeds[rival]:.2f}"
        if name == "braze-int8" and peers:
            best = max(peers, key=speeds.get)
            cell = f"{speed / speeds[best]:.2f} ({CONTENDERS[best].title})"
            cells[f"{title} over the best 8-bit peer"] = cell
        limit = medians(results[name])["limit"] if "limit" in results[name] else None
        if limit:
            cells[f"{title}, share of the limit"] = f"{speed / limit:.0%} of {limit:.1f} tokens/s"
    return cells


def from_columns(title: str, columns: dict[str, dict[str, str]]) -> str:
    labels = dict.fromkeys(label for cells in columns.values() for label in cells)
    rows = [[label, *(cells.get(label, "") for cells in columns.values())] for label in labels]
    return table(title, ["", *columns], rows)


def speed_tables(model: str, results: dict, quality: dict) -> Iterator[str]:
    columns = {workloads_for(model)[key].title: value for key, value in results.items()}
    yield from_columns(
        f"{TITLES[model]}: tokens per second, median (range)",
        {title: speed_rows(column, quality) for title, column in columns.items()},
    )
    if any(too_lossy(name, quality) for column in columns.values() for name in column):
        yield f"† KL over {KL_ALLOWANCE} times Q8_0's, so not counted as the best 8-bit peer.\n"
    ratios = {title: ratio_rows(column, quality) for title, column in columns.items()}
    if any(ratios.values()):
        yield from_columns(f"{TITLES[model]}: ratios", ratios)
        yield "The limit is peak arithmetic for prefill, and memory bandwidth for decode.\n"


def quality_table(model: str, quality: dict) -> str:
    columns: dict[str, dict[str, str]] = {}
    for name, paths in quality.items():
        contender = CONTENDERS[name]
        baseline = QUALITY_BASELINES.get(contender.bits)
        for path, kl in paths.items():
            cell = f"{kl:.3g}"
            if baseline != name and path in quality.get(baseline, {}):
                cell += f" ({kl / quality[baseline][path]:.2f} x {CONTENDERS[baseline].format})"
            columns.setdefault(f"Through {path}", {})[contender.title] = cell
    return from_columns(f"{TITLES[model]}: mean KL from transformers in fp32", columns)


def tables(results: dict) -> Iterator[str]:
    yield f"{results['machine']} Rounds: {results['rounds']}, interleaved.\n"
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
