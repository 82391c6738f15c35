"""Compiles one graph: AOTAutograd traces it, and its functional graph is imported and lowered. Or the cache has it."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import GraphModule

from fusecut.dialects.ir import attributes as attr, graph, signature
from fusecut.dialects.ir.graph import Graph, Module, Value
from fusecut.dialects.mlir import bytecode
from fusecut.dialects.mlir.context import compiling
from fusecut.dialects.target import Target
from fusecut.frontend import progress, record, tracing
from fusecut.frontend.autograd import stub_graphs, wrappers
from fusecut.frontend.autograd.entry import Entry, Guards, Restart
from fusecut.frontend.autograd.executable import Executable
from fusecut.frontend.autograd.flattened import Flattened
from fusecut.frontend.autograd.optimized import Optimized, optimize, prepare
from fusecut.frontend.autograd.results import watching_results
from fusecut.frontend.cache import store
from fusecut.frontend.cache.key import key_of, key_of_ir
from fusecut.frontend.errors import NotCached, Uncompilable, Unseen
from fusecut.frontend.graphs.dynamo_graph import state_of
from fusecut.frontend.graphs.joint_graph import is_tangent
from fusecut.frontend.graphs.storage import OVERLAP, storage_of
from fusecut.frontend.importer.fake_values import Examples
from fusecut.frontend.importer.importer import import_module
from fusecut.frontend.layers.calls import LAYERS, Layers, Misfit
from fusecut.frontend.rewrites import hazards
from fusecut.frontend.rewrites.pipeline import with_eagers_aliases
from fusecut.frontend.rewrites.tracing_limits import results_used_inside
from fusecut.frontend.torch_api.aot import (
    InputMutationAOTOutput,
    PlainAOTInput,
    SyntheticBaseAOTInput,
    ViewBaseAOTInput,
    aot_autograd,
)
from fusecut.frontend.torch_api.dynamo import (
    TensorifyScalarRestartAnalysis,
    TensorifyState,
    TorchDynamoException,
    detect_fake_mode,
)
from fusecut.frontend.torch_api.tensors import unset_fake_temporarily
from fusecut.pipelines.dump import Dump
from fusecut.pipelines.options import Options
from fusecut.pipelines.pipeline import to_mlir


class Session:
    """The compilation of one rewritten graph from Dynamo."""

    def __init__(
        self,
        gm: GraphModule,
        inputs: Sequence[Any],
        options: Options,
        target: Target,
        dump: Dump,
        planned: Mapping[Any, int],
    ) -> None:
        self.gm, self.example_inputs, self.options, self.target, self.dump = gm, inputs, options, target, dump
        # The sizes to plan for, where they are not those that Dynamo saw.
        self.planned = planned
        # The positions of the inputs that the graph may write.
        self.written: set[int] = set()
        self.executable: Executable | None = None
        self.flattened: Flattened | None = None
        self.is_traced = self.is_joint = False
        self.key: str | None = None
        # For `explain`: what the cache did, why each process must trace the graph, and which layers were traced once.
        self.status = self.why_traced = self.shared = ""

    def compile(self, original: GraphModule) -> Callable[..., Any]:
        """Raises Uncompilable. `original` is the graph as Dynamo made it."""
        hazards.check_before_tracing(self.gm, self.example_inputs)
        writes_scalars = hazards.protect_scalar_writes(self.gm)
        guards = Guards(shape_env := getattr(detect_fake_mode(self.example_inputs), "shape_env", None))
        try:
            if self.dump.folder:
                self.status = "not cached: `FUSECUT_DUMP` is set"
            else:
                settings = self.options, self.target, str(self.planned)
                self.key = key_of(self.gm, self.example_inputs, shape_env, *settings)
        except Unseen as reason:
            self.why_traced = str(reason)
        try:
            if self.key and (entry := store.read(self.key)):
                compiled, self.status = self.load(entry, guards), "loaded"
            else:
                compiled, built = self.trace(original)
                self.shared = self.layers.summary()
                if self.key and (made := self.executable):
                    with self.storing():
                        optimized, added = made.optimized.without_examples(), guards.added()
                        store.write(self.key, Entry(optimized, built.checked(), self.written, added, self.shared))
        except TensorifyScalarRestartAnalysis:
            if writes_scalars:
                raise Uncompilable("it writes a 0-d float64 input, and specializes on a Python float") from None
            if self.key:
                with suppress(NotCached):
                    store.write(self.key, Restart(sorted(TensorifyState.force_specializations)))
            raise
        if not self.executable:
            return compiled
        self.executable.compiled.notes.update(cache=self.status, why_traced=self.why_traced, layers=self.shared)
        self.executable.replay_where_it_pays()
        if not self.executable.tangents:
            return compiled
        omits, used_inside = self.executable.omits_tangents, results_used_inside(original)
        return watching_results(compiled, self.example_inputs, omits, used_inside, self.flattened)

    def load(self, entry: Entry | Restart, guards: Guards) -> Callable[..., Any]:
        if isinstance(entry, Restart):
            entry.repeat()
        progress.stage("loading a graph")
        guards.add(entry.guards)
        self.written, self.shared = set(entry.written), entry.layers
        self.executable = self.built(entry.optimized, bytecode.parse(entry.optimized.final))
        self.is_joint = "backward" in self.executable.compiled.programs
        return entry.wrappers.around(self.executable, state_of(self.gm))

    @contextmanager
    def storing(self) -> Iterator[None]:
        try:
            yield
            self.status = "stored"
        except NotCached as reason:
            self.status = f"not cached: {reason}"

    def optimized(self, module: Module, objects: Sequence[Any], optional: Sequence[int]) -> Executable:
        """A graph that each process has to trace is looked up by its trace."""
        prepared = prepare(module, objects, optional)
        with compiling(), unset_fake_temporarily():
            mlir_module = to_mlir(module)
            key = key_of_ir(bytecode.of(mlir_module), prepared.omits_tangents) if self.why_traced else None
            if key and (stored := store.read(key)):
                optimized, final, self.status = replace(prepared, **stored), bytecode.parse(stored["final"]), "loaded"
            else:
                optimized, final = optimize(prepared, mlir_module, self.dump)
                if key:
                    with self.storing():
                        store.write(key, optimized.bytecodes())
        return self.built(optimized, final)

    def built(self, optimized: Optimized, final: Module) -> Executable:
        progress.stage("generating kernels")
        record.compiled((made := Executable(optimized, final, self.dump)).compiled)
        return made

    def trace(self, original: GraphModule) -> tuple[Callable[..., Any], wrappers.Wrappers]:
        progress.stage("tracing")
        self.layers = Layers(self.gm, None if LAYERS in self.options.without else detect_fake_mode(self.example_inputs))
        compile_ = aot_autograd(
            fw_compiler=stub_graphs.unwrap,
            bw_compiler=stub_graphs.unwrap,
            inference_compiler=self.inference,
            partition_fn=self.partition,
            keep_inference_input_mutations=True,
        )
        try:
            with hazards.with_dense_tangents(self.gm), wrappers.noting() as built:
                return tracing.trace(self.gm, lambda: self.with_layers_once(compile_)), built
        except Exception as error:
            if self.is_traced or isinstance(error, TorchDynamoException):
                raise
            if (reason := tracing.why_untraceable(with_eagers_aliases(original), self.example_inputs)) is None:
                raise  # the fault is ours
            # Eager either runs such a graph or raises the error that the caller expects.
            warnings.warn(f"fusecut runs a graph uncompiled, because {reason}", stacklevel=1)
            raise Uncompilable(reason) from None

    def with_layers_once(self, compile_: Callable[..., Any]) -> Callable[..., Any]:
        try:
            return compile_(self.layers.with_calls(), self.example_inputs)
        except Misfit as misfit:
            self.layers.drop(misfit.calls)
        try:
            return compile_(self.layers.with_calls(), self.example_inputs)
        except Misfit:  # tracing those in place has changed what their neighbours get
            self.layers.drop(self.layers.calls)
        return compile_(self.gm, self.example_inputs)

    def examples_of(self, functional: GraphModule) -> Examples:
        self.layers.expand(functional)
        self.is_traced = True
        return tracing.examples_of(functional, self.planned)

    def inference(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        examples = self.examples_of(gm)
        module = import_module(gm, examples, self.options, self.target)
        self.note_writes(gm, module.functions["forward"])
        self.executable = executable = self.optimized(module, examples.objects, optional=())
        return stub_graphs.boxed(lambda args: executable.forward(args))

    def partition(
        self,
        gm: GraphModule,
        joint_inputs: Any,
        *,
        num_fwd_outputs: int,
        static_lifetime_input_indices: Sequence[int] | None = None,
    ) -> tuple[GraphModule, GraphModule]:
        examples = self.examples_of(gm)
        module = import_module(gm, examples, self.options, self.target, num_fwd_outputs)
        function, placeholders = module.functions["joint"], gm.graph.find_nodes(op="placeholder")
        self.is_joint = True
        self.note_writes(gm, function)
        self.note_roles(list(zip(function.args, placeholders)), static_lifetime_input_indices or ())
        flattened = Flattened(gm, num_fwd_outputs)
        self.flattened = flattened if flattened.is_needed else None
        self.executable = made = self.optimized(module, examples.objects, flattened.optional)
        return stub_graphs.halves(gm, made, examples, self.flattened.inside if self.flattened else operator.call)

    def note_roles(self, arguments: list[tuple[Value, fx.Node]], static: Collection[int]) -> None:
        """`static` are the positions of parameters and buffers among the inputs."""
        inputs = [(arg, node) for arg, node in arguments if not is_tangent(node) and "token" not in node.name]
        static = set(static)
        for position, (arg, node) in enumerate(inputs):
            described = node.meta.get("desc")
            given = self.example_inputs[described.idx] if type(described) is PlainAOTInput else None
            if arg.layout and position in static:
                arg.attrs[attr.ROLE] = signature.PARAMETER
            if isinstance(given, Tensor) and not given.requires_grad and not isinstance(given, torch.nn.Parameter):
                arg.attrs[attr.IS_DATA] = True

    def note_writes(self, gm: GraphModule, function: Graph) -> None:
        """Finds the inputs that the graph writes, or returns new values for, and refuses what cannot be compiled."""
        outputs = gm.graph.find_nodes(op="output")[0].meta.get("desc") or ()
        replaced = {output.mutated_input for output in outputs if isinstance(output, InputMutationAOTOutput)}
        written = {node.args[0] for node in function.nodes if node.target == graph.WRITE_BACK}
        placeholders = []
        for arg, node in zip(function.args, gm.graph.find_nodes(op="placeholder")):
            described = node.meta.get("desc")
            if isinstance(described, SyntheticBaseAOTInput | ViewBaseAOTInput):
                # Inputs that overlap have become views of this one, at offsets that no guard covers.
                raise Uncompilable(OVERLAP)
            if described in replaced or getattr(described, "base", None) in replaced:
                arg.attrs[attr.OVERWRITTEN] = True
            if arg in written or attr.OVERWRITTEN in arg.attrs:
                hazards.check_written_input(arg.layout)
                placeholders.append(node)
                self.written.update([described.idx] if isinstance(described, PlainAOTInput) else [])
        # Views of one tensor share a version counter, so autograd would refuse even an unwritten one that was saved.
        storages = {storage_of(node.meta.get("val")) for node in placeholders} - {None}
        for arg, node in zip(function.args, gm.graph.find_nodes(op="placeholder")):
            if arg not in written and storage_of(node.meta.get("val")) in storages:
                arg.attrs[attr.OVERWRITTEN] = True
        hazards.check_custom_op_views(gm, placeholders)
        hazards.check_strided_reads(self.gm, self.written)
        hazards.check_returned_pieces(self.gm, self.written)
        hazards.check_windows(function)
