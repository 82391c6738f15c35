"""A group's bodies -> the dispatches of one variant, specialized on what holds for the call at hand."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fusecut.codegen.backends.loops import cpu_schedule, cuda_schedule, cuda_shapes
from fusecut.codegen.backends.loops.tiling import crosswise_axis
from fusecut.codegen.kernel.assumptions import Assumptions, NoAssumptions
from fusecut.codegen.kernel.cuda_threads import CudaPrimitives
from fusecut.codegen.kernel.interface import Workspace
from fusecut.codegen.kernel.variant import FACTOR, Generator, Variant, magnitudes, quotient, skew_symbol
from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size
from fusecut.dialects.loops.body import Body
from fusecut.dialects.scalar import terms
from fusecut.dialects.scalar.terms import Address, Check, Term

CUDA = Generator("cuda", CudaPrimitives, cuda_schedule.schedule, True)
CPU = Generator("cpu", cpu_schedule.CpuPrimitives, cpu_schedule.schedule, False)
GENERATORS = {generator.name: generator for generator in (CUDA, CPU)}


def make_variant(
    name: str,
    bodies: Sequence[Body],
    shared: Mapping[int, int],
    values: Mapping[str, int] | None,
    misaligned: Collection[int] = (),
) -> Variant:
    """`values` gives every size symbol, and the skew of each misaligned buffer. None asks for any sizes."""
    generator = GENERATORS[bodies[0].processor.generator]
    assumptions = NoAssumptions() if values is None else Assumptions(values)
    asked = sorted(frozenset().union(*map(_decides_alignment, bodies))) if generator.is_gpu else []
    multiples = tuple(symbol for symbol in asked if assumptions.is_multiple(expr.symbol(symbol), FACTOR))
    assumptions.values |= {quotient(symbol): assumptions.values[symbol] // FACTOR for symbol in multiples}
    if multiples or misaligned:
        sizes = {symbol: FACTOR * expr.symbol(quotient(symbol)) for symbol in multiples}
        owners = {buffer: shared.get(buffer, buffer) for buffer in range(len(bodies[0].buffers))}
        skews = {buffer: expr.symbol(skew_symbol(owner)) for buffer, owner in owners.items() if owner in misaligned}
        bodies = [_specialized(body, sizes, skews) for body in bodies]

    stages = generator.schedule(bodies, assumptions)
    wide = not generator.is_gpu or not all(map(assumptions.is_narrow, magnitudes(bodies)))
    dispatches = tuple(
        stage.emit(f"{name}_finish" if number else name, generator.primitives(stage.bodies, shared, wide))
        for number, stage in enumerate(stages)
    )
    extra = max((body.buffers for stage in stages for body in stage.bodies), key=len)[len(bodies[0].buffers) :]
    workspaces = tuple(Workspace(layout.numel, layout.dtype) for layout in extra if layout)
    return Variant(dispatches, workspaces, assumptions, multiples, generator)


def _decides_alignment(body: Body) -> frozenset[str]:
    """The size symbols that might allow wider vectors if they were multiples of `FACTOR`."""
    axes = [axis for axis in (body.vector_axis, crosswise_axis(body)) if axis]
    widest = cuda_shapes.widest(body)
    if all(expr.mod(body.axes[a], widest) == 0 and cuda_shapes.lanes_along(body, a) >= widest for a in axes):
        return frozenset()
    names = expr.symbols(*(body.axes[axis] for axis in axes), *(access.data.offset for access in body.accesses))
    return frozenset(name for name in names if name.startswith("s"))


def _specialized(body: Body, sizes: Mapping[str, Size], skews: Mapping[int, Size]) -> Body:
    kept, reduced = (
        {axis: expr.substitute(n, sizes) for axis, n in axes.items()} for axes in (body.kept, body.reduced)
    )

    def change(term: Term) -> Term:
        data = term.data
        if isinstance(data, Check):
            data = data._replace(size=expr.substitute(data.size, sizes))
        elif isinstance(data, Address):
            offset = expr.substitute(data.offset, sizes, kept | reduced)
            data = data._replace(offset=offset + (0 if data.buffer is None else skews.get(data.buffer, 0)))
        return terms.make(term.op, term.dtype, term.args, data)

    new = terms.rewrite([store.term for store in body.stores], change)
    stores = tuple(replace(store, term=new[store.term]) for store in body.stores)
    buffers = tuple(layout and layout.at(skews.get(number, 0)) for number, layout in enumerate(body.buffers))
    return replace(body, kept=kept, reduced=reduced, stores=stores, buffers=buffers)
