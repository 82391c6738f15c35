"""Compares a compiled function with eager, and tells what ran."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import fusecut
from fusecut.dialects.ir.graph import Node
from fusecut.frontend import record
from fusecut.runtime import trace


@dataclass
class Observed:
    record: record.Record
    launches: list[str]

    def nodes(self, half: str | None = None) -> list[Node]:
        """The ops of the final IR that do any work, in `forward`, `backward` or both."""
        halves = [item for graph in self.record.graphs for item in graph.module.functions.items()]
        return [node for name, body in halves if half in (None, name) for node in body.nodes if not node.is_view]

    def inner_ops(self, half: str | None = None) -> list[Node]:
        """The same, with each kernel's ops in its place."""
        return [op for node in self.nodes(half) for op in (node.body.nodes if node.body else [node])]

    def ops(self, half: str | None = None) -> Counter[str]:
        return Counter(node.name for node in self.nodes(half))

    def in_pytorch(self) -> set[str]:
        return {name for name in self.ops() if not name.startswith("fusecut.")}

    @property
    def copies(self) -> int:
        """Copies of whole tensors that mutations needed."""
        return self.ops()["fusecut.clone"] + self.ops()["fusecut.write_back"]


@contextmanager
def observing() -> Iterator[Observed]:
    with record.recording() as recorded, trace.recording() as launches:
        yield Observed(recorded, launches)


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _whole_storage(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage())


def _sharing(found: Sequence[Tensor]) -> list[int]:
    """For each tensor, the first one that has its storage."""
    storages = [t.untyped_storage().data_ptr() if t.layout == torch.strided and t.numel() else id(t) for t in found]
    return [storages.index(storage) for storage in storages]


def _strides(tensor: Tensor) -> list[int]:
    is_laid_out = tensor.layout == torch.strided and tensor.numel()
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1] if is_laid_out else []


def _gradients(outputs: Any, inputs: Any) -> Sequence[Tensor | None]:
    roots, wanted = ([t for t in tensors(tree) if t.requires_grad] for tree in (outputs, inputs))
    if not roots or not wanted:
        return ()
    generator = torch.Generator().manual_seed(1)
    tangents = [torch.randn(root.shape, generator=generator).to(root) for root in roots]
    return torch.autograd.grad(roots, wanted, tangents, allow_unused=True)


def assert_same_call(
    compiled: Callable[..., Any], fn: Callable[..., Any], make_args: Callable[[], Sequence[Any]], **tolerances: float
) -> None:
    """One call of each on arguments of its own: values, dtypes, strides, aliasing, inputs' storages and gradients."""
    runs = []
    for each in (compiled, fn):
        torch.manual_seed(0)
        args = make_args()
        runs.append((args, each(*args)))
    (args, actual), (eager_args, expected) = runs
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    for ours, eager in zip(tensors(actual), tensors(expected), strict=True):
        assert (_strides(ours), ours.requires_grad) == (_strides(eager), eager.requires_grad)
    assert _sharing(tensors((args, actual))) == _sharing(tensors((eager_args, expected)))
    storages = ([_whole_storage(t) for t in tensors(each) if t.layout == torch.strided] for each in (args, eager_args))
    torch.testing.assert_close(*storages, equal_nan=True, **tolerances)
    gradients = _gradients(actual, args), _gradients(expected, eager_args)
    torch.testing.assert_close(*gradients, equal_nan=True, **tolerances)


def check(
    fn: Callable[..., Any],
    make_args: Callable[[], Sequence[Any]],
    *,
    kernels: bool = True,
    tolerance: float | None = None,
    **options: Any,
) -> Observed:
    """Compiles `fn` whole and compares it with eager. With `kernels`, at least one must have run."""
    compiled = fusecut.compile(fn, fullgraph=True, **options)
    with observing() as observed:
        assert_same_call(compiled, fn, make_args, **({"rtol": tolerance, "atol": tolerance} if tolerance else {}))
    assert observed.record.graphs and not observed.record.reasons
    assert observed.launches or not kernels
    return observed


def noise(device: str, *shape: int, grad: bool = False, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.randn(shape, device=device).to(dtype).requires_grad_(grad)
