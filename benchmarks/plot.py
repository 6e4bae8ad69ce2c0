"""The ratios against their targets, as a picture."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.comparison import Speed

MET, MISSED, INK = "#2b7bba", "#e08a2e", "#222222"


def plot(results: Sequence[Speed], path: Path) -> None:
    figure = Figure(figsize=(8.5, 1.3 + 0.25 * len(results)), dpi=130, layout="constrained")
    axes = figure.subplots()
    rows = range(len(results))
    axes.barh(rows, [r.ratio for r in results], 0.7, color=[MET if r.met else MISSED for r in results])
    axes.scatter([r.target for r in results], rows, 170, INK, marker="|", linewidths=2, label="Target", zorder=3)
    axes.axvline(1, color=INK, linewidth=0.8, linestyle=":", label="mlagents_envs + ONNX Runtime")
    for row, result in enumerate(results):
        end = (max(result.ratio, result.target), row)
        axes.annotate(f"{result.ratio:.2f}x", end, (5, 0), textcoords="offset points", va="center", fontsize=8)
    axes.set_yticks(rows, [result.workload for result in results], fontsize=8, parse_math=False)
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.margins(x=0.08)
    axes.set_xlabel("Steps a second on one core, as a multiple of the peer's best")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False, fontsize=9)
    figure.savefig(path)
