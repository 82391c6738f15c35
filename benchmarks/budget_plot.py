"""The chart of the budget benchmark: a panel for each model, a line for each contender."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.results import Result


def plot(results: Sequence[Result], path: Path) -> None:
    """A later result replaces an earlier one of the same case and contender."""
    latest = {(result["case"], result["contender"]): result for result in results}
    lines = defaultdict(list)
    for (case, contender), result in latest.items():
        label = re.sub(r":(memory_)?budget=[^:]*", "", contender).replace(":checkpoint=True", ", layers checkpointed")
        lines[case, label].append((result["allocated_gib"], result["step_ms"]))
    cases = list(dict.fromkeys(case for case, _ in lines))
    labels = sorted({label for _, label in lines})

    figure = Figure(figsize=(5.5 * len(cases), 4), layout="constrained")
    panels = dict(zip(cases, figure.subplots(1, len(cases), squeeze=False)[0], strict=True))
    for (case, label), points in sorted(lines.items()):
        style = labels.index(label)
        memory, time = zip(*sorted(points), strict=True)
        panels[case].plot(memory, time, color=f"C{style}", marker="sDo^vP"[style % 6], label=label)
    for case, panel in panels.items():
        panel.set(title=case, xlabel="peak allocated memory (GiB)", ylabel="forward + backward (ms)")
        panel.set(xlim=(0, 1.08 * panel.dataLim.xmax), ylim=(0, 1.08 * panel.dataLim.ymax))
        panel.grid(alpha=0.3)
        panel.legend()
    figure.suptitle(results[-1]["machine"], fontsize="small")
    figure.savefig(path)
