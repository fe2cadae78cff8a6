"""Draw one model's speeds, from the JSON that `python -m benchmarks.llm` saved."""

import argparse
import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.llm.engines import CONTENDERS
from benchmarks.llm.models import TITLES
from benchmarks.llm.report import kl_of, median_speeds
from benchmarks.llm.workloads import WORKLOADS

BRAZE_COLOUR, PEER_COLOUR = "#d9661f", "#9aa5b1"


def label(name: str, quality: dict) -> str:
    kl = kl_of(name, quality)
    return CONTENDERS[name].title + ("" if kl is None else f" (KL {kl:.2g})")


def draw_panel(axes: Axes, speeds: dict[str, float], names: list[str], quality: dict) -> None:
    labels = [label(name, quality) for name in names]
    colours = [PEER_COLOUR if CONTENDERS[name].is_peer else BRAZE_COLOUR for name in names]
    bars = axes.barh(labels, [speeds.get(name, 0) for name in names], color=colours, height=0.7)
    axes.bar_label(
        bars, [f"{speeds[name]:.0f}" if name in speeds else "" for name in names], padding=3
    )
    axes.set(xticks=[], ylim=(len(names) - 0.5, -0.5))
    axes.margins(x=0.2)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: dict, model: str) -> Figure:
    """A row of panels for each width of weights, and a column for each workload."""
    measured, quality = results["speed"][model], results.get("quality", {}).get(model, {})
    speeds = {key: median_speeds(measured[key]) for key in WORKLOADS if key in measured}
    by_bits: dict[int, list[str]] = {}
    for name, contender in CONTENDERS.items():
        if any(name in each for each in speeds.values()):
            by_bits.setdefault(contender.bits, []).append(name)

    figure = Figure(figsize=(10, 1.5 * len(by_bits) + 0.6), layout="constrained")
    figure.suptitle(TITLES[model], x=0.005, ha="left", weight="bold")
    grid = figure.subplots(len(by_bits), len(speeds), sharey="row", squeeze=False)
    for panels, (bits, names) in zip(grid, by_bits.items(), strict=True):
        for axes, key in zip(panels, speeds, strict=True):
            axes.set_title(f"{WORKLOADS[key].title}, {bits} bits", loc="left", fontsize=9)
            draw_panel(axes, speeds[key], names, quality)
    machine = results["machine"].partition(". Python")[0]
    note = f"Tokens per second; longer is faster. KL is from fp32; lower is better. {machine}."
    figure.supxlabel(note, fontsize=8)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llm.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    parser.add_argument("--model", choices=list(TITLES), default="1.7b", help="default: 1.7b")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    if arguments.model not in results.get("speed", {}):
        parser.error(f"{arguments.results} holds no speeds for {arguments.model}")
    # With a fixed salt and no date, the same figures give the same file.
    with mpl.rc_context({"font.size": 9, "svg.hashsalt": "braze"}):
        draw(results, arguments.model).savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
