"""Runs lit_tests/, so that pytest covers every pass."""

import subprocess
import sys
from pathlib import Path

from fusecut.pipelines.pipeline import PASSES

FOLDER = Path(__file__).parents[1] / "lit_tests"


def test_every_pass_has_a_lit_test():
    assert {path.stem for path in FOLDER.glob("*.mlir")} >= PASSES.keys()


def test_lit():
    command = [sys.executable, "-c", "from lit.main import main; main()", "--verbose", "--workers=2", str(FOLDER)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
