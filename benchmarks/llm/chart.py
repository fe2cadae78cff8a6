"""Draw the 8-bit engines' speeds, from the JSON that `python -m benchmarks.llm` saved."""

import argparse
import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.llm.engines import CONTENDERS
from benchmarks.llm.models import TITLES, TRAINED
from benchmarks.llm.report import KL_ALLOWANCE, best_speeds, too_lossy
from benchmarks.llm.workloads import WORKLOADS

BRAZE_COLOUR, PEER_COLOUR = "#d9661f", "#9aa5b1"


def draw_panel(axes: Axes, speeds: dict[str, float], names: list[str], quality: dict) -> None:
    labels = [CONTENDERS[name].title + " †" * too_lossy(name, quality) for name in names]
    colours = [PEER_COLOUR if CONTENDERS[name].is_peer else BRAZE_COLOUR for name in names]
    bars = axes.barh(labels, [speeds.get(name, 0) for name in names], color=colours, height=0.7)
    axes.bar_label(
        bars, [f"{speeds[name]:.0f}" if name in speeds else "" for name in names], padding=3
    )
    axes.set(xticks=[], ylim=(len(names) - 0.5, -0.5))
    axes.margins(x=0.2)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(results: dict, models: list[str]) -> Figure:
    figure = Figure(figsize=(10, 1.7 * len(models) + 0.3), layout="constrained")
    note = (
        "Tokens per second; longer is faster. " + results["machine"].partition(". Python")[0] + "."
    )
    any_lossy = False
    for model, row in zip(models, figure.subfigures(len(models), squeeze=False).flat, strict=True):
        workloads, quality = results["speed"][model], results.get("quality", {}).get(model, {})
        timed = {name for contenders in workloads.values() for name in contenders}
        names = [name for name in CONTENDERS if name in timed and CONTENDERS[name].bits == 8]
        any_lossy |= any(too_lossy(name, quality) for name in names)
        row.suptitle(TITLES[model], x=0.005, ha="left", weight="bold")
        panels = row.subplots(1, len(workloads), sharey=True, squeeze=False).flat
        for axes, (key, contenders) in zip(panels, workloads.items(), strict=True):
            axes.set_title(WORKLOADS[key].title, loc="left", fontsize=10)
            draw_panel(axes, best_speeds(contenders), names, quality)
    if any_lossy:
        note += f" † KL from fp32 over {KL_ALLOWANCE} times Q8_0's."
    figure.supxlabel(note, fontsize=8)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llm.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    models = [model for model in results.get("speed", {}) if model in TRAINED]
    if not models:
        parser.error(f"{arguments.results} holds no speeds for {' or '.join(TRAINED)}")
    # With a fixed salt and no date, the same figures give the same file.
    with mpl.rc_context({"font.size": 9, "svg.hashsalt": "braze"}):
        draw(results, models).savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
