from pathlib import Path

from fusecut.pipelines.pipeline import PASSES

FOLDER = Path(__file__).parents[1] / "lit_tests"


def test_every_pass_has_a_lit_test():
    assert {path.stem for path in FOLDER.glob("*.mlir")} >= PASSES.keys()
