"""A picture of a run's losses."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator


def loss_figure(history: Sequence[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(7, 4))  # not through pyplot, which would look for a display
    axes = figure.subplots()
    for key, label, style in [("loss", "training", ".-"), ("eval_loss", "held out", "o--")]:
        if points := [(entry["step"], entry[key]) for entry in history if key in entry]:
            axes.plot(*zip(*points, strict=True), style, label=f"{label}, ending at {points[-1][1]:.3f}")
    axes.set(xlabel="step", ylabel="loss in nats per token")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper right")
    figure.subplots_adjust(left=0.1, right=0.97, bottom=0.12, top=0.96)
    return figure


def save_loss_plot(history: Sequence[dict[str, Any]], file: Path) -> None:
    loss_figure(history).savefig(file, dpi=130)
