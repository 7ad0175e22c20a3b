"""Draws the reports of `benchmarks.scaling --out`: a panel for each case, with the speed against the hosts."""

import argparse
import itertools
import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

_TITLES = {"flux": "A step of FLUX.1", "t5": "One prompt of T5-XXL", "vae": "A VAE decode"}
_OUR_COLOURS, _PEER_COLOUR = ("#1f6fb2", "#e08214", "#4d9221"), "#666666"


class Point(NamedTuple):
    """Its speeds are over ours on one host in the same run, so a peer's line shows both its speed and its scaling."""

    hosts: int
    measured: float
    predicted: float | None = None


def points_of(rows):
    """Each point of one case in one run, with its engine. The first row, which is ours on one host, gives none."""
    alone, *others = rows
    for row in others:
        if "predicted" in row:
            yield row["engine"], Point(row["hosts"], row["ratio"], alone["predicted"] / row["predicted"])
        else:
            yield row["engine"], Point(row["hosts"], alone["seconds"] / row["seconds"])


def draw(axes, by_engine):
    counts = sorted({1, *(point.hosts for points in by_engine.values() for point in points)})
    axes.plot(counts, counts, color="#cccccc", linewidth=1, label="linear")
    colours = iter(_OUR_COLOURS)
    for engine, points in by_engine.items():
        hosts, measured, predicted = zip(*sorted(points), strict=True)
        if None in predicted:
            axes.plot(hosts, measured, "s-", color=_PEER_COLOUR, label=engine)
            continue
        colour = next(colours)
        axes.plot([1, *hosts], [1, *measured], "o-", color=colour, label=f"ours, {engine}")
        axes.plot([1, *hosts], [1, *predicted], ":", color=colour, label=f"ours, {engine}, predicted")
    axes.set(xticks=counts, xlabel="hosts", ylabel="speed, over ours on one host", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("scaling.png"))
    arguments = parser.parse_args()
    panels = defaultdict(lambda: defaultdict(list))
    for report in (json.loads(path.read_text()) for path in arguments.reports):
        hosts = f"{report['cores']}-core hosts at {report['megabits'] / 1000:g} Gbit/s"
        for case, rows in itertools.groupby(report["rows"], lambda row: row["case"]):
            for engine, point in points_of(rows):
                panels[f"{_TITLES[case]}, {hosts}"][engine].append(point)
    figure = Figure(figsize=(5 * len(panels), 4), layout="constrained")
    for axes, (title, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        axes.set_title(title, fontsize=10)
        draw(axes, lines)
    figure.savefig(arguments.out, dpi=90)


if __name__ == "__main__":
    main()
