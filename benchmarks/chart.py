"""Draws the README's chart: `python -m benchmarks.chart reports/peers.json IMAGE`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.targets import INVARIANT

_PANELS = {
    "generate": "generate, SmolLM2-135M (tokens/s)",
    "embed": "embed, MiniLM-L6 (rows/s)",
}


def draw(report: Path, image: Path, cpu: str | None) -> None:
    measured = json.loads(report.read_text())
    results = measured["workloads"]
    for figures in results.values():
        for name in ("before", INVARIANT):
            figures.pop(name, None)
    bars = [len(results[workload]) for workload in _PANELS]
    figure = Figure(figsize=(7, 1.2 + 0.3 * sum(bars)), layout="constrained")
    figure.suptitle(
        f"{measured['threads']} threads of {cpu or measured['cpu']}\n"
        "16 adapters and float32, unless named",
        size=10,
    )
    panels = figure.subplots(len(_PANELS), height_ratios=bars)
    for axes, (workload, title) in zip(panels, _PANELS.items(), strict=True):
        rates = {name: figures["rate"] for name, figures in results[workload].items()}
        names = sorted(rates, key=rates.__getitem__)
        colours = ["#1f6feb" if name.startswith("raylora") else "#9aa4b2" for name in names]
        drawn = axes.barh(names, [rates[name] for name in names], color=colours)
        axes.bar_label(drawn, fmt="%.0f", padding=3)
        axes.set_title(title, loc="left", size=10, weight="bold")
        axes.set_xticks([])
        axes.margins(x=0.08)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(image, dpi=120)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("--cpu", help="its name, in place of the one in the report")
    draw(**vars(parser.parse_args()))
