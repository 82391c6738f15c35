"""The chart of the model benchmark: speed and memory relative to the best of Inductor's settings."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.contenders import INDUCTOR_MODES
from benchmarks.results import Result


def plot(results: Sequence[Result], path: Path) -> None:
    """A later result replaces an earlier one of the same case and contender."""
    latest = {(result["case"], result["contender"]): result for result in results}
    cases = sorted(case for case, contender in latest if contender == "fusecut")
    best = {
        case: min((latest[case, mode] for mode in INDUCTOR_MODES if (case, mode) in latest), key=lambda r: r["step_ms"])
        for case in cases
    }
    speeds = [best[case]["step_ms"] / latest[case, "fusecut"]["step_ms"] for case in cases]
    memories = [latest[case, "fusecut"]["reserved_gib"] / best[case]["reserved_gib"] for case in cases]

    figure = Figure(figsize=(10, 1.3 + len(cases) / 4), layout="constrained")
    titles = "speed (higher is better)", "peak reserved memory (lower is better)"
    for panel, ratios, title in zip(figure.subplots(1, 2, sharey=True), (speeds, memories), titles, strict=True):
        panel.bar_label(panel.barh(cases[::-1], ratios[::-1]), fmt="%.2f", padding=3)
        panel.axvline(1, color="black", linewidth=1)
        panel.set(title=title, xlabel="fusecut relative to Inductor's best setting", xlim=(0, 1.12 * max(*ratios, 1)))
    figure.suptitle(results[-1]["machine"], fontsize="small")
    figure.savefig(path)
