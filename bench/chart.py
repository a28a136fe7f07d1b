"""Sums up what run.py has measured, as a table and a chart. By itself: `python bench/chart.py speed.json speed.png`."""

import json
import sys
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

Results = dict[str, Any]

TITLES = {
    "gemm": "Matrix product, bf16",
    "fp8": "Matrix product, FP8",
    "blockwise": "FP8 with scales for blocks",
    "fused": "Bias and GELU; SwiGLU",
    "grouped": "Grouped products",
    "attention": "Attention",
    "training": "Attention with gradients",
    "variants": "Windowed, capped attention",
    "decode": "Decoding",
    "rows": "Softmax and RMS norm",
}
COLOURS = {"rested": "#2a6f97", "sustained": "#e09f3e"}


def fastest_peer(rates: dict[str, float]) -> str:
    return max((who for who in rates if who != "Hocket"), key=rates.__getitem__)


def ratio(rates: dict[str, float]) -> float:
    return rates["Hocket"] / rates[fastest_peer(rates)]


def ratios(cases: Results, mode: str) -> list[float]:
    return [ratio(case[mode]) for case in cases.values() if mode in case]


def peers(cases: Results) -> str:
    return ", ".join(sorted({fastest_peer(case["rested"]) for case in cases.values()}, key=str.lower))


def table(results: Results) -> str:
    lines = ["| Family | Cases | Rested | Worst | Sustained | Worst | Fastest peers |", "| --- " * 7 + "|"]
    for name, cases in results["families"].items():
        columns = [ratios(cases, mode) for mode in COLOURS]
        figures = [f"{summary(each):.2f}" if each else "" for each in columns for summary in (geometric_mean, min)]
        lines.append(f"| {' | '.join([f'`{name}`', str(len(cases)), *figures, peers(cases)])} |")
    return "\n".join(lines)


def draw(results: Results, path: Path) -> None:
    families = {name: cases for name, cases in results["families"].items() if name in TITLES}
    figure = Figure(figsize=(8.5, 1.1 + 0.42 * len(families)), layout="constrained")
    axes = figure.subplots()
    for shift, (mode, colour) in zip((-0.19, 0.19), COLOURS.items(), strict=True):
        rows = [(row + shift, each) for row, cases in enumerate(families.values()) if (each := ratios(cases, mode))]
        means = [geometric_mean(each) for _, each in rows]
        axes.barh([row for row, _ in rows], means, 0.36, color=colour, label=mode)
        for (row, each), mean in zip(rows, means, strict=True):
            axes.plot(each, [row] * len(each), "|", color="black", markersize=4, alpha=0.6)
            axes.text(0.02, row, f"{mean:.2f}", va="center", fontsize=8, color="white", weight="bold")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(families)), [f"{TITLES[name]}\n({peers(cases)})" for name, cases in families.items()])
    axes.tick_params(labelsize=8)
    axes.invert_yaxis()
    axes.set_xlabel("Speed over the fastest peer. Bars are geometric means, and ticks are cases.", fontsize=9)
    axes.set_title(f"hocket.ops, untuned, on an {results['device']}", fontsize=10)
    axes.legend(loc="upper right", frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
