"""Per-op timings, as a table and as a trace for ui.perfetto.dev."""

import json
from collections import defaultdict
from collections.abc import Sequence

from meta_backend.backends.executable import Timing
from meta_backend.cli.display import print_table


def print_profile(timings: Sequence[Sequence[Timing]]) -> None:
    rows = []
    for rank, measured in enumerate(timings):
        by_op = defaultdict(list)
        for timing in measured:
            by_op[timing.op].append(timing)
        totals = {op: sum(timing.seconds for timing in calls) for op, calls in by_op.items()}
        for op in sorted(totals, key=totals.__getitem__, reverse=True):
            flops, seconds = sum(timing.flops for timing in by_op[op]), totals[op]
            share, speed = seconds / sum(totals.values()), f"{flops / seconds / 1e9:.0f}" if flops else ""
            rows.append((rank, op, len(by_op[op]), f"{seconds * 1e3:.2f}", f"{share:.1%}", speed))
    print_table((">device", "op", ">calls", ">ms", ">share", ">GFLOPS"), rows)


def perfetto_trace(timings: Sequence[Sequence[Timing]]) -> bytes:
    """Chrome's trace event format, with a process for each device. They share the host's clock."""
    origin = min(timing.start for measured in timings for timing in measured)
    events: list[dict[str, object]] = []
    for rank, measured in enumerate(timings):
        track = {"pid": rank + 1, "tid": rank + 1}
        events.append({"ph": "M", "name": "process_name", "args": {"name": f"device {rank}"}, **track})
        for t in measured:
            span = {"ts": (t.start - origin) * 1e6, "dur": t.seconds * 1e6}
            events.append({"ph": "X", "name": t.op, "args": {"tensors": t.detail, "flops": t.flops}, **span, **track})
    return json.dumps({"traceEvents": events}).encode()
