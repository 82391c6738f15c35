"""The table that ends a benchmark. Only results that passed their check enter a ratio."""

from collections.abc import Sequence
from statistics import geometric_mean

from benchmarks.contenders import INDUCTOR_MODES
from benchmarks.results import Result

# Summarized as a fraction of the baseline's, so lower is better.
COSTS = ("allocated_gib", "reserved_gib", "first_step_s")


def print_rows(rows: Sequence[Sequence[str]], text_columns: int) -> None:
    """Align the first `text_columns` and the last column left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for *cells, last in rows:
        aligned = [(str.ljust if i < text_columns else str.rjust)(cell, widths[i]) for i, cell in enumerate(cells)]
        print("  ".join([*aligned, last]).rstrip())


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"


def _check(result: Result) -> str:
    error = f"{result['error']:.1e}/{result['limit']:.1e}" if "error" in result else ""
    return " ".join(filter(None, [result["status"], error, result.get("note")]))


def _baselines(results: Sequence[Result], time: str) -> dict[str, dict[str, Result]]:
    """By case, the results of the first contender, of Inductor, and of the fastest of Inductor's settings."""
    passed = [result for result in results if result["status"] == "ok"]
    contenders = {result["contender"] for result in results}
    baselines = {
        name: {result["case"]: result for result in passed if result["contender"] == name}
        for name in (results[0]["contender"], "inductor")
        if name in contenders
    }
    if len(contenders & set(INDUCTOR_MODES)) > 1:
        slowest_first = sorted(passed, key=lambda result: -result[time])
        baselines["best inductor"] = {r["case"]: r for r in slowest_first if r["contender"] in INDUCTOR_MODES}
    return baselines


def _ratios(results: Sequence[Result], baseline: dict[str, Result], key: str) -> list[float]:
    return [
        result[key] / baseline[result["case"]][key]
        for result in results
        if result["status"] == "ok" and result.get(key) and baseline.get(result["case"], {}).get(key)
    ]


def _speed(ratios: Sequence[float]) -> str:
    return f"{1 / geometric_mean(ratios):.2f}x" if ratios else "-"


def _print_geomeans(results: Sequence[Result], baselines: dict[str, dict[str, Result]], time: str) -> None:
    costs = [key for key in COSTS if any(key in result for result in results)]
    rows = []
    for name, baseline in baselines.items():
        for contender in dict.fromkeys(result["contender"] for result in results):
            own = [result for result in results if result["contender"] == contender]
            times = _ratios(own, baseline, time)
            if times and contender not in baselines.keys() & {name, results[0]["contender"]}:
                shares = [_ratios(own, baseline, key) for key in costs]
                cells = [f"{geometric_mean(share):.2f}" if share else "-" for share in shares]
                rows.append([contender, name, _speed(times), _speed([max(times)]), *cells, f"{len(times)}/{len(own)}"])
    if rows:
        print()
        print_rows([["geomean of", "against", "speed", "worst", *costs, "cases"], *rows], text_columns=2)


def print_table(title: str, results: Sequence[Result], time: str, columns: Sequence[str] = ()) -> None:
    if not results:
        return
    print(f"\n{title}")
    print(*{result["machine"] for result in results if "machine" in result})
    shown = [key for key in (time, *columns) if any(key in result for result in results)]
    baselines = _baselines(results, time)
    rows = [["case", "contender", *shown, *(f"vs {name}" for name in baselines), "check (error/limit)"]]
    for result in results:
        numbers = [_number(result.get(key)) for key in shown]
        speeds = [_speed(_ratios([result], baseline, time)) for baseline in baselines.values()]
        rows.append([result["case"], result["contender"], *numbers, *speeds, _check(result)])
    print_rows(rows, text_columns=2)
    if len({result["case"] for result in results}) > 1:
        _print_geomeans(results, baselines, time)
