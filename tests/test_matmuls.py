"""The passes over matmuls: what they leave of a joint function, and that it computes what eager does."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from fusecut.dialects.ir.graph import Graph, Node
from fusecut.dialects.matmul import is_of_matrices
from fusecut.dialects.target import H100, Target, assuming, for_gpu, tuned
from fusecut.pipelines.matmul import (
    accumulate_matmuls,
    align_matmuls,
    copy_out_columns,
    form_matmuls,
    merge_matmuls,
    widen_matmuls,
)
from fusecut.pipelines.options import Options
from tests.matmul_graphs import DEVICE, evaluate, joint, with_gradients

aten = torch.ops.aten
ALL = (merge_matmuls, align_matmuls, widen_matmuls)


@pytest.fixture
def slow_math() -> Iterator[None]:
    """A GPU on which small matmuls are bound by arithmetic, as large ones are on a real one."""
    with assuming(Target(replace(H100, matrix_rate=1e9))):
        yield


def tensors(*shapes: Sequence[int], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    torch.manual_seed(0)
    return [(torch.randn(shape, device=DEVICE, dtype=dtype) / 2).requires_grad_() for shape in shapes]


def rewritten(function: Callable[..., Any], args: Sequence[Tensor], *passes: Any, device: str = "cuda:0") -> Graph:
    module = joint(function, *args, device=device)
    module.target = for_gpu(None)
    for rewrite in (form_matmuls, *passes):
        rewrite.run(module, Options())
    return module.functions["joint"]


def checked(function: Callable[..., Any], args: Sequence[Tensor], *passes: Any) -> Graph:
    graph = rewritten(function, args, *passes)
    strides = [output.layout.strides for output in rewritten(function, args).outputs]
    assert [output.layout.strides for output in graph.outputs] == strides
    for actual, expected in zip(evaluate(graph, args), with_gradients(function, *args), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert (actual.float() - expected.float()).norm() <= 2e-2 * expected.float().norm()
    return graph


def ops(graph: Graph, *targets: Any) -> list[Node]:
    return [node for node in graph.nodes if node.name in map(str, targets)]


def matmuls(graph: Graph) -> list[Node]:
    return list(filter(is_of_matrices, graph.nodes))


def shapes(graph: Graph) -> list[tuple[Any, ...]]:
    return sorted((*node.args[0].layout.sizes, node.result.layout.sizes[1]) for node in matmuls(graph))


def head(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight, bias).float().logsumexp(-1)


HEAD = (2, 12, 16), (37, 16), (37,)


@pytest.mark.usefixtures("slow_math")
class TestAlign:
    def test_all_three_matmuls_share_the_padding(self) -> None:
        graph = checked(head, tensors(*HEAD), align_matmuls)
        assert shapes(graph) == [(24, 16, 40), (24, 40, 16), (40, 24, 16)]
        pads = ops(graph, aten.constant_pad_nd.default)
        assert len(pads) == 3  # weight, bias, gradient
        assert not ops(graph, aten.clone.default)
        # Even the bias's gradient reads the padded form, so nothing unpadded has to be stored.
        for pad in pads:
            readers = [n for n in graph.nodes if not n.is_view and pad.args[0].root in [v.root for v in n.operands]]
            assert readers == [pad]

    @pytest.mark.parametrize("use", [lambda y: y, lambda y: y.flatten().sin(), lambda y: y.cumsum(-1)])
    def test_a_result_that_needs_its_layout_is_copied(self, use: Callable[[Tensor], Tensor]) -> None:
        graph = checked(lambda x, w, b: use(F.linear(x, w, b)), tensors(*HEAD), align_matmuls)
        assert (24, 16, 40) in shapes(graph)
        assert any(not node.is_backward for node in ops(graph, aten.clone.default))

    def test_the_row_sum_of_a_softmax_gradient_is_as_wide_as_its_result(self) -> None:
        graph = checked(lambda x, w, b: F.linear(x, w, b).float().softmax(-1).square(), tensors(*HEAD), align_matmuls)
        assert {node.args[0].layout.sizes[-1] for node in ops(graph, aten.sum.dim_IntList) if node.args[1] != [0]} == {
            40
        }

    def test_odd_sizes_everywhere(self) -> None:
        args = tensors((13, 19), (19, 27), (11, 27))
        graph = checked(lambda x, a, b: F.linear((x @ a).tanh(), b)[2:, 1:].sin(), args, *ALL)
        for node in matmuls(graph):
            assert all(max(value.layout.strides) % 8 == 0 for value in (*node.operands, node.result))

    def test_an_odd_number_of_rows_needs_nothing(self) -> None:
        assert not ops(rewritten(head, tensors((13, 16), (40, 16), (40,)), align_matmuls), aten.constant_pad_nd.default)

    def test_not_on_a_cpu(self) -> None:
        assert (24, 16, 37) in shapes(rewritten(head, tensors(*HEAD), align_matmuls, device="cpu"))


@pytest.mark.parametrize(("rows", "columns"), [(8, 50257), (8192, 50304)])
def test_a_stored_weight_is_padded_only_for_many_rows(rows: int, columns: int) -> None:
    args = [torch.empty(size, 768, dtype=torch.bfloat16, device="meta") for size in (rows, 50257)]
    assert shapes(rewritten(lambda x, w: F.linear(x, w).sin(), args, align_matmuls)) == [(rows, 768, columns)]


def gated(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def attention(x: Tensor, *parameters: Tensor) -> Tensor:
    heads = [F.linear(x, w, b).view(2, 12, -1, 8).transpose(1, 2) for w, b in zip(parameters[:3], parameters[3:])]
    return F.scaled_dot_product_attention(heads[0], heads[1].sin(), heads[2]).sin().transpose(1, 2).flatten(2) + x


def recurrent(x: Tensor, weight: Tensor) -> Tensor:
    hidden = x[0]
    for step in range(1, len(x)):
        hidden = (F.linear(hidden, weight) / 4 + x[step]).tanh()
    return hidden


class TestMerge:
    def test_two_projections_and_their_gradients(self) -> None:
        graph = checked(gated, tensors((2, 12, 16), (32, 16), (32, 16)), merge_matmuls)
        assert shapes(graph) == [(24, 16, 64), (24, 64, 16), (64, 24, 16)]
        assert len(ops(graph, aten.cat.default)) == 2  # weights, gradients

    def test_attention_reads_parts_of_one_result(self) -> None:
        graph = checked(attention, tensors((2, 12, 16), *[(16, 16)] * 3, *[(16,)] * 3), *ALL)
        assert shapes(graph) == [(24, 16, 48), (24, 48, 16), (48, 24, 16)]
        assert [node.result.layout.sizes for node in ops(graph, aten.sum.dim_IntList)].count((1, 48)) == 1
        (wide,) = ops(graph, aten.mm.dtype)
        assert [gradient.root for gradient in graph.outputs[2:5]] == [wide.result] * 3

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_weights_stored_the_other_way(self, dtype: torch.dtype) -> None:
        args = tensors((24, 16), (16, 32), (16, 32), dtype=dtype)
        assert (24, 64, 16) in shapes(checked(lambda x, a, b: (x @ a).sin() * (x @ b), args, *ALL))

    def test_the_gradient_of_a_weight_over_many_steps(self) -> None:
        graph = checked(recurrent, tensors((11, 4, 16), (16, 16)), *ALL)
        assert [shape for shape in shapes(graph) if shape[0] == 16] == [(16, 40, 16)]

    def test_not_if_one_needs_the_other(self) -> None:
        graph = checked(lambda x, a: (x @ (x @ a).sin()).sin(), tensors((16, 16), (16, 16)), merge_matmuls)
        assert sum(not node.is_backward for node in matmuls(graph)) == 2

    def test_not_if_a_part_would_be_misaligned(self) -> None:
        assert len(shapes(rewritten(gated, tensors((24, 16), (20, 16), (20, 16)), merge_matmuls))) == 6

    def test_results_of_the_caller_stay_apart(self) -> None:
        graph = checked(lambda x, y, w: (x @ w, y @ w), [t.detach() for t in tensors(*[(16, 16)] * 3)], merge_matmuls)
        assert graph.outputs[0].root is not graph.outputs[1].root

    def test_not_if_joining_stored_weights_costs_more(self) -> None:
        args = [torch.empty(size, 4096, dtype=torch.bfloat16, device="meta") for size in (8, 8192, 8192)]
        assert len(shapes(rewritten(gated, args, merge_matmuls))) == 2


@pytest.mark.usefixtures("slow_math")
class TestCopyOut:
    @staticmethod
    def copies(function: Callable[[Tensor, Tensor, Tensor], Any], columns: Sequence[int] = (32, 64)) -> list[Any]:
        def fn(x: Tensor, weight: Tensor) -> Any:
            return function(*F.linear(x, weight).tensor_split(columns, -1))

        with tuned(min_copied_out_bytes=0):
            graph = checked(fn, tensors((32, 16), (96, 16)), copy_out_columns)
        return [node.result.layout.sizes for node in ops(graph, aten.clone.default) if not node.is_backward]

    def test_the_columns_that_a_call_reads(self) -> None:
        assert self.copies(lambda q, k, v: (q * 2) @ (k * 3) @ v) == [(32, 32)]
        assert self.copies(lambda q, k, v: (q * 2) @ k[:, :16] @ (v[:16] * 3)) == [(32, 16)]

    @pytest.mark.parametrize(
        "function",
        [
            lambda q, k, v: q.sin() @ (k * 3) @ v,
            lambda q, k, v: (q * 2) @ k @ v,
            lambda q, k, v: (q * 2) @ (k + v) @ v,
            lambda q, k, v: ((q * 2) @ (k * 3) @ v, v),
        ],
        ids=["backward needs the others", "most columns", "a kernel reads them too", "returned"],
    )
    def test_near_misses(self, function: Callable[..., Any]) -> None:
        assert not self.copies(function)


@pytest.mark.parametrize("pipeline", ["tma", ""])
def test_matmuls_that_are_bound_by_memory_add_to_each_other_only_where_they_are_generated(pipeline: str) -> None:
    args = [each.detach() for each in tensors((4096, 16), (16, 512), (4096, 16), (16, 512), dtype=torch.bfloat16)]
    with assuming(Target(replace(H100, matmul_pipeline=pipeline))):
        graph = checked(lambda x, v, y, w: x @ v + y @ w, args, accumulate_matmuls)
    assert len(ops(graph, aten.addmm.default)) == bool(pipeline)


THIN = {
    "columns in another order": (lambda t: [t[:, 16:32], t[:, :16]], [(1024, 512, 32)]),
    "scaled": (lambda t: [t[:, :16] * 2, t[:, 32:] * 3], [(1024, 512, 32)]),
    "transposed": (lambda t: list(t.view(48, 512)[:32].mT.mul(2).chunk(2, 1)), [(1024, 512, 32)]),
    "not from two matrices": (lambda t: [t[:, :16].sin(), t[:, 16:32].cos()], [(512, 512, 16)] * 2),
    "not misaligned": (lambda t: [t[:, :12], t[:, 12:24]], [(512, 512, 12)] * 2),
}


@pytest.mark.parametrize("name", THIN)
def test_thin_matmuls_become_blocks_of_one_result(name: str) -> None:
    def fn(x: Tensor, t: Tensor) -> list[Tensor]:
        return [(left.mT @ right).float() for left, right in zip((x.sin(), x.cos()), THIN[name][0](t))]

    args = [each.detach() for each in tensors((512, 512), (512, 48), dtype=torch.bfloat16)]
    assert shapes(checked(fn, args, merge_matmuls)) == THIN[name][1]


def test_layers_with_adapters_are_not_merged() -> None:
    def count(has_adapters: bool) -> int:
        def fn(x: Tensor, *weights: Tensor) -> list[Tensor]:
            layers, downs, ups = weights[:3], weights[3:6], weights[6:]
            added = (F.linear(F.linear(x, a), b) if has_adapters else 1 for a, b in zip(downs, ups))
            return [(F.linear(x, w) + each).sin() for w, each in zip(layers, added)]

        sizes = (576, 192, 192)
        shapes_ = [(4096, 576), *((n, 576) for n in sizes), *[(16, 576)] * 3, *((n, 16) for n in sizes)]
        args = [each.detach() for each in tensors(*shapes_, dtype=torch.bfloat16)]
        return shapes(rewritten(fn, args, merge_matmuls)).count((4096, 576, 960))

    assert (count(False), count(True)) == (1, 0)


class TestWiden:
    def test_only_a_gradient_that_no_kernel_reads(self) -> None:
        graph = checked(lambda x, w: F.linear(x.sin(), w).sin(), tensors((24, 16), (32, 16)), widen_matmuls)
        assert [node.result.layout.sizes for node in ops(graph, aten.mm.dtype)] == [(32, 16)]

    def test_a_cast_in_forward_is_of_the_rounded_matmul(self) -> None:
        args = [tensor.detach() for tensor in tensors((24, 16), (32, 16))]
        assert not ops(checked(lambda x, w: F.linear(x, w).float(), args, widen_matmuls), aten.mm.dtype)
