"""What a long compilation shows."""

import io
import sys

import pytest
import torch
from tqdm import tqdm

import fusecut
from fusecut.frontend import progress


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_shows_the_stages(is_terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(progress, "tqdm", lambda **settings: tqdm(**settings | {"delay": 0}))
    fusecut.compile(lambda x: x.sin() + 1)(torch.ones(4, requires_grad=True))
    shown = [f"fusecut: {stage}" in screen.getvalue() for stage in ("tracing", "fusing", "generating kernels")]
    assert shown == [is_terminal] * 3
