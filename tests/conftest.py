import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack

import pytest
import torch

from fusecut.dialects.target import tuned
from fusecut.frontend.cache import key
from fusecut.runtime.graphs import replayer

_AVAILABLE = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
_WANTED = os.environ.get("FUSECUT_TEST_DEVICES", "cpu,cuda").replace(",", " ").split()


@pytest.fixture(params=[name for name in _AVAILABLE if name in _WANTED])
def device(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture
def tune():
    """Sets fields of `Tuning` for the rest of the test."""
    with ExitStack() as undo:
        yield lambda **thresholds: undo.enter_context(tuned(**thresholds))


@pytest.fixture(autouse=True)
def fresh_compiler() -> Iterator[None]:
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
    replayer._threads.clear()


@pytest.fixture(autouse=True)
def own_graph_cache(monkeypatch: pytest.MonkeyPatch) -> None:
    """Tests patch the compiler, which no key shows. They still share compiled kernels."""
    salt = uuid.uuid4().hex
    monkeypatch.setattr(key, "code_version", lambda: salt)


def pytest_configure(config: pytest.Config) -> None:
    # TF32 convolutions would magnify last-bit differences between eager's kernels and ours.
    torch.backends.cudnn.allow_tf32 = False
