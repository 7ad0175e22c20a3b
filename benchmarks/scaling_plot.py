"""Draws the reports of `benchmarks.scaling --out`: a panel for each case, with the speed against the hosts."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

_TITLES = {"flux": "A step of FLUX.1", "t5": "One prompt of T5-XXL", "vae": "A VAE decode"}
_OUR_COLOURS, _PEER_COLOUR = ("#1f6fb2", "#e08214", "#4d9221"), "#666666"


def draw(axes, rows):
    """Every speed is over ours on one host, so a peer's line shows both its speed and its scaling."""
    alone, by_engine = rows[0], defaultdict(list)
    for row in sorted(rows[1:], key=lambda row: row["hosts"]):
        by_engine[row["engine"]].append(row)
    counts = sorted({row["hosts"] for row in rows})
    axes.plot(counts, counts, color="#cccccc", linewidth=1, label="linear")
    colours = iter(_OUR_COLOURS)
    for engine, found in by_engine.items():
        hosts = [row["hosts"] for row in found]
        if "predicted" not in found[0]:
            axes.plot(hosts, [alone["seconds"] / row["seconds"] for row in found], "s-", c=_PEER_COLOUR, label=engine)
            continue
        colour = next(colours)
        measured = [row["ratio"] for row in found]
        predicted = [alone["predicted"] / row["predicted"] for row in found]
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
    panels = defaultdict(list)
    for report in (json.loads(path.read_text()) for path in arguments.reports):
        for row in report["rows"]:
            hosts = f"{report['cores']}-core hosts at {report['megabits'] / 1000:g} Gbit/s"
            panels[f"{_TITLES[row['case']]}, {hosts}"].append(row)
    figure = Figure(figsize=(5 * len(panels), 4), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        axes.set_title(title, fontsize=10)
        draw(axes, rows)
    figure.savefig(arguments.out, dpi=90)


if __name__ == "__main__":
    main()
