import os
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace

import pytest
import torch

from fusecut.dialects.target import Target, assuming, tuned
from fusecut.frontend.cache import key
from fusecut.runtime.graphs import replayer
from tests.simt import EMULATED

_AVAILABLE = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
_WANTED = os.environ.get("FUSECUT_TEST_DEVICES", "cpu,cuda").replace(",", " ").split()


@pytest.fixture(params=[name for name in _AVAILABLE if name in _WANTED])
def device(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture
def thread_blocks(device):
    """A GPU, or the CPU in the role of one."""
    with (
        assuming(Target(cpu=replace(EMULATED.cpu, has_tensor_cores=True, multiprocessors=2)))
        if device == "cpu"
        else nullcontext()
    ):
        yield device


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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    cases = Counter[str]()
    for item in items:
        cases[test := item.nodeid.partition("[")[0]] += 1
        if (mark := item.get_closest_marker("slow_after")) and cases[test] > mark.args[0]:
            item.add_marker(pytest.mark.slow)


def pytest_configure(config: pytest.Config) -> None:
    # TF32 convolutions would magnify last-bit differences between eager's kernels and ours.
    torch.backends.cudnn.allow_tf32 = False
