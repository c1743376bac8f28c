"""Latency and bandwidth against size."""

import pathlib

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from report.figures import OURS, Curve, spell_size

STYLES = {OURS: ("#0b57d0", "-", 2.4), "copy": ("#777777", ":", 1.4)}
OTHER_COLOURS = ["#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#a6761d", "#66a61e"]


def plot(path: pathlib.Path, title: str, by_ranks: dict[int, dict[str, Curve]]) -> None:
    """A row of two panels for each number of ranks."""
    figure = Figure(figsize=(10, 0.4 + 3.2 * len(by_ranks)), layout="constrained")
    figure.suptitle(title)
    names = dict.fromkeys(name for curves in by_ranks.values() for name in curves)
    others = [name for name in names if name not in STYLES]
    panels = figure.subplots(len(by_ranks), 2, squeeze=False)
    for (ranks, curves), (latency, bandwidth) in zip(by_ranks.items(), panels, strict=True):
        for name, curve in curves.items():
            colour, dashes, width = STYLES.get(name) or (
                OTHER_COLOURS[others.index(name) % len(OTHER_COLOURS)],
                "--",
                1.4,
            )
            style = {"color": colour, "linestyle": dashes, "linewidth": width, "label": name}
            latency.plot(list(curve), list(curve.values()), **style)
            bandwidth.plot(
                list(curve), [size / time / 1000 for size, time in curve.items()], **style
            )
        latency.set(yscale="log", ylabel="microseconds a call", title=f"{ranks} ranks: latency")
        bandwidth.set(
            ylim=(0, None), ylabel="size / time, in GB/s", title=f"{ranks} ranks: bandwidth"
        )
        latency.legend(frameon=False)
        latency.yaxis.set_major_formatter("{x:,g}")
        latency.yaxis.set_minor_formatter(NullFormatter())
        for panel in (latency, bandwidth):
            panel.set_xscale("log", base=2)
            panel.xaxis.set_major_formatter(FuncFormatter(lambda size, _: spell_size(int(size))))
            panel.tick_params(labelsize=8)
            panel.grid(alpha=0.25)
    # Text stays text, and the same times give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "userbuffers"}):
        figure.savefig(path, metadata={"Date": None})
