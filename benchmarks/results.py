"""The two files that a benchmark appends to: its results as JSON lines, and a log."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Result = dict[str, Any]


def read_results(path: Path) -> list[Result]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _append(path: Path, text: str) -> None:
    # One unbuffered write, so that the entries of concurrent workers do not interleave.
    with path.open("ab", buffering=0) as file:
        file.write(text.encode())


@dataclass(frozen=True)
class Recorder:
    results_path: Path
    run: str

    @property
    def log_path(self) -> Path:
        return self.results_path.with_name("log.txt")

    def record(self, case: str, contender: str, result: Result) -> None:
        _append(self.results_path, json.dumps({"run": self.run, "case": case, "contender": contender} | result) + "\n")

    def log(self, title: str, text: str) -> None:
        _append(self.log_path, f"===== {self.results_path.stem} {title}\n{text.rstrip()}\n\n")

    def read(self) -> list[Result]:
        return [result for result in read_results(self.results_path) if result["run"] == self.run]
