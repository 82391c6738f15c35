"""The ops of a function as IREE dispatches. Each value that owns storage is one flat tensor of its extent."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fusecut.codegen.backends.loops.backend import variants_of_group
from fusecut.codegen.backends.loops.variants import make_variant
from fusecut.codegen.kernel import launch
from fusecut.codegen.kernel.interface import ERROR_WORD, Dispatch, Scalar
from fusecut.codegen.kernel.variant import Variant
from fusecut.codegen.standalone import library
from fusecut.codegen.standalone.errors import ExportError
from fusecut.codegen.standalone.text import Tensor, Text
from fusecut.dialects import facts
from fusecut.dialects.dtypes import KERNEL_DTYPES
from fusecut.dialects.ir import attributes as attr, graph
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.ir.graph import Graph, Node, Source, Value
from fusecut.dialects.ir.layout import Layout
from fusecut.dialects.target import Target

aten = torch.ops.aten
# What IREE's CUDA runtime passes to a kernel.
MAX_BINDINGS = 16


class Kernels:
    """The kernels of a module, each once."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.made: dict[object, Variant] = {}

    def variant(self, key: object, name: str, make: Callable[[str], Variant]) -> Variant:
        if key not in self.made:
            self.made[key] = make(f"{name}_{len(self.made)}")
        return self.made[key]

    def for_group(self, node: Node) -> Variant:
        group = variants_of_group(node, self.target)
        return self.variant(group, group.name, lambda name: make_variant(name, group.bodies, group.shared, None))

    def sources(self) -> list[str]:
        """Each names its pipeline layout alike, so the name is written out."""
        parts = (d.source.partition("\n") for variant in self.made.values() for d in variant.dispatches)
        return [body.replace("#layout", alias.removeprefix("#layout = ")) for alias, _, body in parts]


class Steps:
    def __init__(self, text: Text, kernels: Kernels, calls: library.Library) -> None:
        self.text, self.kernels, self.calls = text, kernels, calls
        self.storage: dict[Value, Tensor] = {}
        self.error_word: Tensor | None = None

    def run(self, node: Node) -> None:
        if node.target == graph.GROUP:
            self.launch(node)
        elif _only_allocates(node):
            for result in node.results:
                self.allocate(result)
        elif node.target == graph.CLONE:
            # IREE would drop a copy of its own, and then write the caller's input.
            source, layout = node.args[0], node.result.layout
            same = source.layout.addresses_like(layout)
            self.storage[node.result] = self.copy_of_span(source) if same else self.copy(source, layout)
        elif node.target != graph.COUNTER:
            self.library_call(node)

    def allocate(self, value: Value) -> None:
        self.storage[value] = self.text.allocate(value.layout.extent, value.layout.dtype)

    @contextmanager
    def loop(self, stop: Size, step: Size, changed: Sequence[Value]) -> Iterator[Size]:
        """Makes the steps in the block the body of a loop, which may give the values in `changed` new storage."""
        word = Value("any")
        self.storage[word] = self.error_word or self._new_error_word()
        carried = [*changed, word]
        with self.text.loop(stop, step, tensors := [self.storage[value] for value in carried]) as index:
            self.storage.update(zip(carried, tensors))
            self.error_word = self.storage[word]
            yield index
            tensors[:] = [*(self.storage[value] for value in changed), self.error_word]
        self.storage.update(zip(carried, tensors))
        self.error_word = self.storage[word]

    def raise_errors(self) -> None:
        """Fails the call if a CPU kernel has reported a failed check."""
        text = self.text
        if self.error_word:
            word = text.op(f"flow.tensor.load {self.error_word.name}[{text.size(0)}] : {self.error_word.type}")
            for code, (_, message) in launch.ERRORS.items():
                expected = text.op(f"arith.constant {code} : i32")
                text.lines.append(f'cf.assert {text.op(f"arith.cmpi ne, {word}, {expected} : i32")}, "{message}"')

    def span(self, value: Value) -> Tensor:
        """The storage from the value's first element to its last."""
        if value.offset == 0 and value.layout.extent == value.root.layout.extent:
            return self.storage[value.root]
        return self.copy_of_span(value)  # a kernel takes every buffer to be aligned, which a slice need not be

    def dense(self, value: Value) -> Tensor:
        """The elements in row-major order, in the value's shape."""
        layout = value.layout
        if layout.is_contiguous:
            return self.text.reshape(self.span(value), layout.sizes)
        wanted = Layout.contiguous(layout.sizes, layout.dtype, layout.device)
        return self.text.reshape(self.copy(value, wanted), layout.sizes)

    def copy_of_span(self, value: Value) -> Tensor:
        flat = Layout.contiguous([value.layout.extent], value.layout.dtype, value.layout.device)
        return self.copy(view(value, flat), flat)

    def copy(self, value: Value, layout: Layout) -> Tensor:
        """New storage with the value's elements in a dense `layout`."""
        if layout.dtype == value.layout.dtype:
            return self.apply(aten.clone.default, [value, None], layout)
        return self.apply(aten._to_copy.default, [value, layout.dtype, None, None, None, False, None], layout)

    def apply(self, op: Any, args: Sequence[Any], layout: Layout, attrs: Mapping[str, Any] | None = None) -> Tensor:
        """The storage of one op's result, from a kernel of its own. An update works in its first operand's."""
        operands = [arg for arg in args if isinstance(arg, Value)]
        wholes = {operand.root: operand.root.twin() for operand in operands}
        views = {v: Node(graph.VIEW, [wholes[v.root]], [Value(v.layout.at(v.offset))]) for v in operands}
        inner = {operand: node.result for operand, node in views.items()} | wholes
        last = Node(op, graph.remap(args, inner), [Value(layout.at(0))], attrs)
        nodes = [*(node for operand, node in views.items() if operand not in wholes), last]
        writes = {attr.WRITES: (0,)} if op == graph.UPDATE else {}
        body = Graph(list(wholes.values()), nodes, last.results)
        self.launch(group := Node(graph.GROUP, list(wholes), [last.result.twin()], writes, body=body))
        return self.storage[group.result]

    def launch(self, node: Node) -> None:
        first, writes = len(node.args), node.attrs.get(attr.WRITES) or [-1] * len(node.results)
        buffers = {
            number: self.span(node.args[written]) if written >= 0 else self.text.allocate(layout.extent, layout.dtype)
            for number, (layout, written) in enumerate(zip((r.layout for r in node.results), writes), first)
        }
        self.dispatch(self.kernels.for_group(node), node.args, buffers, first + len(node.results), node.source)
        self.storage.update((result, buffers[number]) for number, result in enumerate(node.results, first))

    def dispatch(
        self, variant: Variant, operands: Sequence[Value], written: dict[int, Tensor], arity: int, source: Source | None
    ) -> None:
        """`written` has the buffers that the kernel writes, by number, and gets their new values."""
        for number, workspace in enumerate(variant.workspaces, arity):
            written[number] = self.text.allocate(*workspace)
        for dispatch in variant.dispatches:
            if len(dispatch.bindings) > MAX_BINDINGS:
                raise ExportError.of(dispatch.name, source, f"it needs more than {MAX_BINDINGS} buffers")
            if ERROR_WORD in dispatch.bindings:
                written[ERROR_WORD] = self.error_word or self._new_error_word()
            self._dispatch(dispatch, operands, written)
            self.error_word = written.get(ERROR_WORD, self.error_word)

    def _new_error_word(self) -> Tensor:
        zero = self.text.op("arith.constant 0 : i32")
        return Tensor(self.text.op(f"flow.tensor.splat {zero} : tensor<1xi32>"), (1,), torch.int32)

    def _dispatch(self, dispatch: Dispatch, given: Sequence[Value], written: dict[int, Tensor]) -> None:
        """Bindings are the tensor operands in order, so each result is tied to the operand that gives its memory."""
        text = self.text
        words = [word for constant in dispatch.constants for word in self._words(constant, given)]
        tensors = [written.get(buffer) or self.span(given[buffer]) for buffer in dispatch.bindings]
        tied = {buffer: written[buffer] for buffer in dispatch.bindings if buffer in written}
        operands = ", ".join([*words, *(tensor.name for tensor in tensors)])
        types = ", ".join([*["i32"] * len(words), *map(text.shaped, tensors)])
        results = ", ".join(tensor.name + text.dims(tensor) for tensor in tied.values())
        entry = f"@{dispatch.name}::@{dispatch.name}[{text.size(dispatch.workgroups)}]"
        written.update((buffer, tensor._replace(name=text.fresh())) for buffer, tensor in tied.items())
        names = ", ".join(written[buffer].name for buffer in tied)
        text.lines.append(f"{names} = flow.dispatch {entry}({operands}) : ({types}) -> ({results})")

    def _words(self, constant: Scalar | Size, operands: Sequence[Value]) -> list[str]:
        if isinstance(constant, Scalar):
            counter = operands[constant.buffer].node
            assert counter is not None and counter.target == graph.COUNTER
            constant = int(counter.attrs[attr.VALUE])
        text = self.text
        whole = text.op(f"arith.index_cast {text.size(constant)} : index to i64")
        high = text.op(f"arith.shrui {whole}, {text.op('arith.constant 32 : i64')} : i64")
        return [text.op(f"arith.trunci {half} : i64 to i32") for half in (whole, high)]

    def library_call(self, node: Node) -> None:
        tensors = [
            self.dense(view(value, library.swapped(value.layout)) if library.reads_transposed(node, value) else value)
            for value in dict.fromkeys(node.operands)
        ]
        layout = node.result.layout
        result = Tensor("", layout.sizes, layout.dtype)
        names, types = ", ".join(tensor.name for tensor in tensors), ", ".join(tensor.type for tensor in tensors)
        name = self.text.op(f"func.call @{self.calls.function_for(node)}({names}) : ({types}) -> {result.type}")
        computed = Value(Layout.contiguous(layout.sizes, layout.dtype, layout.device))
        self.storage[computed] = self.text.flatten(result._replace(name=name))
        self.storage[node.result] = self.storage[computed] if layout.is_contiguous else self.copy(computed, layout)


def view(value: Value, layout: Layout) -> Value:
    """Another view that starts where `value` does."""
    return Node(graph.VIEW, [value], [Value(layout.at(0))]).result


def _only_allocates(node: Node) -> bool:
    if facts.kind_of(node) is facts.Kind.ALLOCATION or node.attrs.get(attr.OVERWRITTEN):
        return True
    layouts = [result.layout for result in node.results]
    return not facts.has_effect(node) and all(each and each.opaque is None and each.numel == 0 for each in layouts)


def why_not_exportable(node: Node) -> str | None:
    """For an op of the final IR."""
    layouts = [value.layout for value in (*node.operands, *node.results) if value.layout]
    if node.target not in (*graph.WITH_BODIES, graph.CLONE, graph.COUNTER) and not node.is_view:
        if _only_allocates(node):
            return None
        if not library.can_lower(node):
            reason = node.attrs.get(attr.REASON)
            return reason if reason not in (None, "a library call") else "only PyTorch can run it"
        if any(layout.numel == 0 for layout in layouts):
            return "a tensor is empty"
    if any(layout.opaque is not None or layout.dtype not in KERNEL_DTYPES for layout in layouts):
        return "a tensor is not strided, has a size that depends on data, or has a dtype that kernels do not handle"
    return None
