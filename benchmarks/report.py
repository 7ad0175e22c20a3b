"""The table and the plot of a comparison."""

import itertools

OURS = "meta-backend"


def _work(row):
    return row["model"], row["batch"], row["tokens"]


def _is_rival(ours, peer):
    """The same weight type, or a peer that cannot run that type and is left with floats."""
    if peer["engine"] == OURS or _work(peer) != _work(ours) or peer["cores"] != ours["cores"]:
        return False
    return peer["type"] == ours["type"] or (peer["engine"] == "transformers" and ours["type"] != "F32")


def add_ratios(rows):
    for row in rows:
        if row["engine"] == OURS:
            rivals = [peer for peer in rows if _is_rival(row, peer)]
            row["speedup_over"] = {f"{p['engine']} {p['type']}": p["median_ms"] / row["median_ms"] for p in rivals}


def table(report):
    machine = report["machine"]
    lines = [f"{machine['cpu']}, {machine['cores']} cores; one core's peak GFLOPS: {machine['core_peak_gflops']}"]
    lines += ["", f"Each core's, while all are busy: {machine['all_busy_gflops']}"]
    for (model, batch, tokens), rows in itertools.groupby(sorted(report["rows"], key=_work), _work):
        lines += ["", f"{model}, {batch} x {tokens} tokens", ""]
        lines += ["| engine | weights | ms (least to most) | of peak | error | peak MB | load s | speed-up over |"]
        lines += ["|---|---|--:|--:|--:|--:|--:|---|"]
        for r in rows:
            memory = f"{r['peak_bytes'] / 1e6:.0f}" + (
                f" (actors {r['actor_bytes'] / 1e6:.0f})" if r["actor_bytes"] else ""
            )
            cells = (
                f"{r['engine']} {r['layout']}",
                r["type"],
                f"{r['median_ms']:.0f} ({min(r['samples_ms']):.0f} to {max(r['samples_ms']):.0f})",
                "" if r["share_of_peak"] is None else f"{r['share_of_peak']:.0%}",
                "" if r["error"] is None else f"{r['error']:.2e}",
                memory,
                f"{r['load_seconds']:.1f}",
                ", ".join(f"{peer} {ratio:.2f}x" for peer, ratio in r.get("speedup_over", {}).items()),
            )
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, *(f"\nfailed: {failure}" for failure in report["failures"]), ""])


def plot(report, path):
    from matplotlib.figure import Figure

    works = [(work, list(rows)) for work, rows in itertools.groupby(sorted(report["rows"], key=_work), _work)]
    columns = min(len(works), 3)
    lines, bars = -(-len(works) // columns), max(len(rows) for _, rows in works)
    figure = Figure(figsize=(5.5 * columns, lines * (1.2 + 0.2 * bars)), layout="constrained")
    for index, ((model, batch, tokens), rows) in enumerate(works, 1):
        axes = figure.add_subplot(lines, columns, index)
        medians = [row["median_ms"] for row in rows]
        spread = [[abs(pick(row["samples_ms"]) - row["median_ms"]) for row in rows] for pick in (min, max)]
        labels = [f"{row['engine']} {row['layout']}  {row['type']}" for row in rows]
        colours = ["#1f6fb2" if row["engine"] == OURS else "#b5b5b5" for row in rows]
        axes.barh(labels, medians, xerr=spread, color=colours, error_kw={"linewidth": 0.8})
        axes.set(
            title=f"{model}, {batch} x {tokens} tokens", xlabel="ms (shorter is better)", ylim=(len(rows) - 0.4, -0.6)
        )
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{report['machine']['cpu']}, {report['machine']['cores']} cores", fontsize=9)
    figure.savefig(path, dpi=90)
