"""Estimated seconds for a kernel or a library call. Only comparisons between estimates are used."""

from __future__ import annotations

from fusecut.dialects.ir import expr
from fusecut.dialects.loops.body import Body
from fusecut.dialects.scalar.terms import Address, Term

# Instructions for the primitives that take more than one; calls of the math library are the rest.
_SIMPLE = {"add", "sub", "mul", "neg", "fma", "abs", "max", "min", "and", "or", "xor", "shl", "shr", "select", "cast"}
_SIMPLE |= {"eq", "ne", "lt", "le", "load", "store", "root", "index", "reduce", "floor", "ceil", "trunc", "round"}
_INSTRUCTIONS = dict.fromkeys(_SIMPLE, 1) | {"const": 0, "scalar": 0, "exp": 8, "div": 8, "pow": 80}
_INSTRUCTIONS |= {"fast_reciprocal": 2, "div_by_constant": 2, "rsqrt": 3, "checked": 4, "sqrt": 8}
_INSTRUCTIONS |= {"sigmoid": 8, "tanh": 13, "normal_cdf": 14}
_LIBRARY_INSTRUCTIONS = 20
_LANES = 8


def traffic(body: Body) -> int:
    """Bytes that it reads and writes."""
    by_buffer: dict[tuple[str, int], int] = {}
    wasted = 0
    for access in body.accesses:
        key, size = (access.op, access.data.buffer), body.traffic(access)
        layout = body.buffers[access.data.buffer]
        by_buffer[key] = min(by_buffer.get(key, 0) + size, layout.nbytes if layout else 0)
        # Only a kernel without reductions can run its vectors along two axes at once.
        if body.reduced and body.vector_axis and expr.example(body.step(access, body.vector_axis) or 0) > _LANES:
            wasted += 3 * size
    return sum(by_buffer.values()) + wasted


def instructions(body: Body, call_factor: float = 1.0) -> float:
    """Over all lanes. Those of the math library count `call_factor` times."""
    rows, columns, vector = expr.example(body.rows), expr.example(body.columns), body.vector_axis
    uses: dict[Term, frozenset[str]] = {}
    work = 0.0
    for term in body.terms:
        own = expr.symbols(term.data.offset) if isinstance(term.data, Address) else frozenset()
        uses[term] = own.union(*(uses[arg] for arg in term.args))
        if term.op == "reduce":
            uses[term] = frozenset(body.reduced if term.data.across_rows else body.kept)
        count = rows * (columns if uses[term] & body.reduced.keys() else 1) / (1 if vector in uses[term] else _LANES)
        work += count * _INSTRUCTIONS.get(term.op, _LIBRARY_INSTRUCTIONS * call_factor)
    return work


def instructions_of_one(body: Body) -> float:
    """For one element, and without the simple ones."""
    return sum(_INSTRUCTIONS.get(term.op, _LIBRARY_INSTRUCTIONS) for term in body.terms if term.op not in _SIMPLE)


def kernel_seconds(body: Body) -> float:
    processor, rows, moved, busy = body.processor, expr.example(body.rows), traffic(body), 1.0
    if body.needs_whole_rows:
        together = 1 if body.vector_axis in body.reduced else 32
        moved *= 2 if moved / rows * together > 4 * processor.cache_bytes else 1
        busy = max(min(1.0, rows / together / processor.rows_to_fill), 1 / processor.rows_to_fill)
    run = expr.example(body.axes[body.vector_axis]) if body.vector_axis else 0
    if processor.has_thread_blocks and run % 4 and run < body.tuning.min_unaligned_run:
        moved *= 2
    seconds = max(moved / processor.bytes_per_second, instructions(body) / processor.scalar_rate)
    return processor.launch_seconds + seconds / busy
