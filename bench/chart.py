"""Draws the race as paired bars."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

from .common import DECODE, PREFILL, Record
from .rows import RACED

OURS, THEIRS, INK, FAINT, EDGE = "#0969da", "#afb8c1", "#1f2328", "#59636e", "#d1d9e0"
BAR = 0.34  # of the distance between rows
TITLES = {"prefill": f"Prefill, {PREFILL} tokens", "decode": f"Decoding, {DECODE} tokens"}


def draw_phase(axes: Axes, phases: list[Record], title: str) -> None:
    longest = max(max(phase["lanec"], phase["peer"]) for phase in phases)
    for key, label, colour, ink, shift in (("lanec", "lanec", OURS, INK, -1), ("peer", "llama.cpp", THEIRS, FAINT, 1)):
        places = [row + shift * (BAR / 2 + 0.01) for row in range(len(phases))]
        bars = axes.barh(places, [phase[key] for phase in phases], BAR, color=colour, label=label)
        axes.bar_label(bars, fmt="{:,.0f}", padding=4, color=ink, fontsize=9)
    for row, phase in enumerate(phases):
        colour = OURS if phase["ratio"] >= 1 else FAINT
        axes.text(
            1.5 * longest, row, f"{phase['ratio']:.2f}×", ha="right", va="center", size=12, weight="bold", c=colour
        )
        if row:
            axes.axhline(row - 0.5, color=EDGE, linewidth=0.5)
    axes.set_title(title, loc="left", color=INK, fontsize=11, weight="bold")
    axes.set(xlim=(0, 1.5 * longest), ylim=(len(phases) - 0.5, -0.5), xticks=[], frame_on=False)
    axes.tick_params(length=0, pad=10, labelcolor=INK)


def draw(records: list[Record], caption: str, path: Path) -> None:
    height = 1.5 + 0.56 * len(records)  # inches
    figure = Figure(figsize=(9.6, height), facecolor="none")
    # The chart lies on its own card, as no one colour of text reads well on both a light and a dark page.
    corners = "round,pad=0,rounding_size=0.1"
    card = FancyBboxPatch((0.02, 0.02), 9.56, height - 0.04, corners, facecolor="white", edgecolor=EDGE, zorder=-1)
    card.set_transform(figure.dpi_scale_trans)
    figure.add_artist(card)
    margins = {"left": 0.18, "right": 0.97, "top": 1 - 1 / height, "bottom": 0.5 / height, "wspace": 0.1}
    panels = figure.subplots(1, 2, sharey=True, gridspec_kw=margins)
    for axes, (phase, title) in zip(panels, TITLES.items(), strict=True):
        draw_phase(axes, [record[phase] for record in records], title)
    panels[0].set_yticks(range(len(records)), [RACED[record["row"]].title.replace(", ", "\n") for record in records])
    top = 1 - 0.36 / height
    figure.text(0.03, top, "Tokens a second, on the same weights", va="center", size=14, weight="bold", color=INK)
    figure.text(0.03, 0.22 / height, caption, size=9, color=FAINT)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="center right", bbox_to_anchor=(0.98, top), ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "lanec"}):  # the same results give the same file
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
