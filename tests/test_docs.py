"""The examples in the README and the manual run."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

import fusecut

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: examples
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (examples := re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL))
}


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.slow_after(3)
def test_examples_leave_a_model_that_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for example in PAGES[page]:
        # A one-line example takes a model for granted.
        names = {"fusecut": fusecut, "model": torch.nn.Linear(4, 4)}
        exec(example, names)
        width = next(weight for weight in names["model"].parameters() if weight.dim() == 2).shape[1]
        assert names["model"](torch.ones(2, 3, width)).isfinite().all()
