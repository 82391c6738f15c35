"""The `fusecut` dialect. `ir/attributes.py` declares its attributes.

MLIR gives all values of a variadic list one type when a dialect is defined from Python. Operands or results of mixed
types therefore pass as one builtin tuple, which a `builtin.unrealized_conversion_cast` packs or unpacks.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from torch_mlir import ir
from torch_mlir.dialects import ext

from fusecut.dialects.ir import graph
from fusecut.dialects.mlir.names import is_a_root, is_step_of_attention, why_not_in_group


class Fusecut(ext.Dialect, name="fusecut"):
    pass


class Rng(Fusecut.Type, name="rng"):
    """A Philox key and a base counter, as two 64-bit words in device memory."""


class Journal(Fusecut.Type, name="journal"):
    """Where PyTorch's generator stood before each of its own draws, by counter."""


# Ops whose first operand stands apart from their variadic list.
WITH_LEADING_OPERAND = ("fusecut.update", "fusecut.write_back", "fusecut.draw")


def flat_types(values: Iterable[ir.Value]) -> list[ir.Type]:
    """The types of `values`, with a tuple's members in its place."""
    types = []
    for type_ in (value.type for value in values):
        types += map(type_.get_type, range(type_.num_types)) if isinstance(type_, ir.TupleType) else [type_]
    return types


class _Checked(Fusecut.Operation):
    def problem(self) -> str | None:
        return None

    def verify_invariants(self) -> bool:
        problem = self.problem()
        if problem:
            self.location.emit_error(f"'{self.operation.name}' {problem}")
        return not problem

    def missing(self, *names: str) -> str | None:
        absent = [name for name in names if f"fusecut.{name}" not in self.attributes]
        return f"needs the attribute 'fusecut.{absent[0]}'" if absent else None

    def miscounted(self, operands: int | None, results: int) -> str | None:
        if operands is not None and len(flat_types(self.operands)) != operands:
            return f"takes {operands} operand(s)"
        return f"has {results} result(s)" if len(flat_types(self.results)) != results else None

    def retypes(self) -> str | None:
        if not len(self.operands) or self.operands[0].type != self.results[0].type:
            return "must have the type of its first operand"
        return None


class _Op(_Checked):
    inputs: Sequence[ext.Operand[Any]]
    outputs: Sequence[ext.Result[Any]]


class _LedOp(_Checked):
    first: ext.Operand[Any]
    inputs: Sequence[ext.Operand[Any]]
    outputs: Sequence[ext.Result[Any]]


class _WithBody(_Op):
    """Tensors enter as operands and leave through `fusecut.yield`."""

    body: ext.Region

    def why_not_inside(self, op: ir.Operation) -> str | None:
        return why_not_in_group(op)

    def problem(self) -> str | None:
        if len(self.body.blocks) != 1:
            return "needs one block"
        block = self.body.blocks[0]
        if [argument.type for argument in block.arguments] != flat_types(self.operands):
            return "needs one block argument of the same type for each operand"
        ops = [op.operation for op in block.operations]
        if not ops or ops[-1].name != "fusecut.yield":
            return "must end in 'fusecut.yield'"
        if flat_types(ops[-1].operands) != flat_types(self.results):
            return "must yield one value of the same type for each result"
        local = set(block.arguments)
        for op in ops:
            if reason := self.why_not_inside(op):
                return f"cannot hold '{op.name}': {reason}"
            if any(operand not in local and "vtensor" in str(operand.type) for operand in op.operands):
                return "uses a tensor that is not one of its operands"
            local.update(op.results)
        return None


class Group(_WithBody, name="group"):
    """Pure ops that run as one kernel. Its root, if it has one, is in `graph.ROOTS`, and may add to other matmuls."""

    def why_not_inside(self, op: ir.Operation) -> str | None:
        if not is_a_root(op):
            return why_not_in_group(op)
        roots = [each.operation for each in self.body.blocks[0].operations if is_a_root(each.operation)]
        is_one_sum = all(
            early.name == late.name == graph.MATMUL and late.operands[2] == early.results[0]
            for early, late in pairwise(roots)
        )
        return None if is_one_sum else "a group has at most one root"


class Attention(_WithBody, name="attention"):
    """Steps of attention and the pure ops between them, which store no scores.

    If a last operand holds the marks of its tiles, it runs on tensor cores, and otherwise in blocks of queries.
    """

    def why_not_inside(self, op: ir.Operation) -> str | None:
        return None if is_step_of_attention(op) else why_not_in_group(op)


class Matmul(_Checked, name="matmul"):
    """`left @ right + summand`: see `dialects/matmul.py`."""

    left: ext.Operand[Any]
    right: ext.Operand[Any]
    summand: ext.Operand[Any]
    output: ext.Result[Any]


class Yield(_Op, name="yield", traits=[ir.IsTerminatorTrait]):
    def problem(self) -> str | None:
        return None if self.operation.parent.name in graph.WITH_BODIES else "must end a 'fusecut.group'"


class Size(_Op, name="size"):
    """The value of an expression over the function's size symbols."""

    def problem(self) -> str | None:
        return self.miscounted(0, 1) or self.missing("expr")


class Constant(_Op, name="constant"):
    """A tensor or Python object that was captured with the program, by its number."""

    def problem(self) -> str | None:
        return self.miscounted(0, 1) or self.missing("object")


class Call(_Op, name="call"):
    """Calls a captured Python callable. Result i is a changed copy of operand `updates[i]`, where that is not -1."""

    def problem(self) -> str | None:
        if "fusecut.updates" in self.attributes:
            updates = list(ir.DenseI64ArrayAttr(self.attributes["fusecut.updates"]))
            if len(updates) != len(flat_types(self.results)) or max(updates, default=-1) >= len(
                flat_types(self.operands)
            ):
                return "needs an operand's position, or -1, for each result in 'fusecut.updates'"
        return self.missing("object", "name")


class _Calling(_Op):
    def mismatch(self, attribute: str, skipped: int = 0, results: int | None = None) -> str | None:
        """Why the function that `attribute` names cannot take the operands after `skipped` and give `results`."""
        if problem := self.missing(attribute):
            return problem
        name = getattr(self.attributes[f"fusecut.{attribute}"], "value", None)
        functions = (each.attributes for each in self.operation.parent.parent.regions[0].blocks[0].operations)
        callee = next((each for each in functions if "sym_name" in each and each["sym_name"].value == name), None)
        if callee is None:
            return f"calls @{name}, which is not in the module"
        signature = callee["function_type"].value
        if len(signature.inputs) != len(flat_types(self.operands)) - skipped:
            return f"needs one operand for each argument of @{name}"
        returned = [len(signature.results)]
        if "fusecut.forward_outputs" in callee:  # a call of a joint function gives only the gradients
            returned.append(returned[0] - callee["fusecut.forward_outputs"].value)
        wanted = len(flat_types(self.results)) if results is None else results
        return None if wanted in returned else f"needs {wanted} result(s) from @{name}"


class Invoke(_Calling, name="invoke"):
    """Calls the function `callee`. A call and its gradient's have the same counter as operand number `path`."""

    def problem(self) -> str | None:
        return self.mismatch("callee")


class Cond(_Calling, name="cond"):
    """Calls `then` or `otherwise` on the other operands, as the first is true or not."""

    def problem(self) -> str | None:
        return self.mismatch("then", 1) or self.mismatch("otherwise", 1)


class While(_Calling, name="while"):
    """While `condition` holds, replaces the first operands by the results of `step`. `stacks` keeps all of those."""

    def problem(self) -> str | None:
        return self.mismatch("condition", results=1) or self.mismatch("step")


class View(_Op, name="view"):
    """The elements of its operand that the result's layout selects."""

    def problem(self) -> str | None:
        return self.miscounted(1, 1)


class Update(_LedOp, name="update"):
    """A copy of the first operand after the in-place `op` has been applied to its `window`, or to all of it."""

    def problem(self) -> str | None:
        return self.miscounted(None, 1) or self.missing("op") or self.retypes()


class Clone(_Op, name="clone"):
    """A copy for a mutation to write. With `overwritten`, only the memory: no element survives."""

    def problem(self) -> str | None:
        return self.miscounted(1, 1) or self.retypes()


class WriteBack(_LedOp, name="write_back"):
    """Leaves its second operand's value in the first, an argument of the function."""

    def problem(self) -> str | None:
        if problem := self.miscounted(2, 0):
            return problem
        return None if isinstance(self.operands[0], ir.BlockArgument) else "must write an argument of the function"


class RngState(_Op, name="rng_state"):
    """Stands for the state, or the journal, that each call starts with, until it is lifted to an argument."""

    def problem(self) -> str | None:
        if problem := self.miscounted(0, 1):
            return problem
        return None if isinstance(self.result.type, Rng | Journal) else "must give a '!fusecut.rng'"


class Journaled(_Op, name="journaled"):
    """PyTorch's random op `name`, with a journal and a counter after its own operands.

    It draws from the generator the first time that it runs, and gives the same numbers every time after.
    """

    def problem(self) -> str | None:
        types = flat_types(self.operands)
        if len(types) < 2 or not isinstance(types[-2], Journal) or "name" not in self.attributes:
            return "needs a 'name', and a '!fusecut.journal' and a counter as its last operands"
        return self.missing("journaled")


class Reserve(_Op, name="reserve"):
    """The seed and offset of PyTorch's CUDA generator, which then advances by the first operand, as in eager."""

    def problem(self) -> str | None:
        if problem := self.miscounted(3 if "fusecut.journaled" in self.attributes else 1, 1):
            return problem
        return None if isinstance(self.result.type, Rng) else "must give a '!fusecut.rng'"


class Counter(_Op, name="counter"):
    """Tells one draw or call from another: its `value`, or a hash of that and its operands.

    It reaches a kernel as an argument, so equal layers share their kernels.
    """

    def problem(self) -> str | None:
        return self.miscounted(None, 1) or self.missing("value")


class Draw(_LedOp, name="draw"):
    """Random numbers of a `distribution`, as a pure function of a state and a counter."""

    def problem(self) -> str | None:
        if len(self.operands) < 2 or not isinstance(self.operands[0].type, Rng):
            return "needs a '!fusecut.rng' state and a counter"
        return self.miscounted(None, 1) or self.missing("distribution")


class PackBits(_Op, name="pack_bits"):
    """A dense boolean tensor, eight elements to a byte in memory order."""

    def problem(self) -> str | None:
        return self.miscounted(1, 1)


class UnpackBits(_Op, name="unpack_bits"):
    """The inverse of `fusecut.pack_bits`."""

    def problem(self) -> str | None:
        return self.miscounted(1, 1)


class Offload(_Op, name="offload"):
    """Starts to copy a tensor into host memory. Only `fusecut.arrived` may read the result."""

    def problem(self) -> str | None:
        return self.miscounted(1, 1)


class Fetch(_Op, name="fetch"):
    """Starts to copy such a tensor back. Only `fusecut.arrived` may read the result."""

    def problem(self) -> str | None:
        return self.miscounted(1, 1)


class Arrived(_Op, name="arrived"):
    """The result of a copy, once that has ended. It also takes the copy's source, which lives until then."""

    def problem(self) -> str | None:
        return self.miscounted(2, 1)


class MaxPool(_Op, name="max_pool"):
    """The largest element of each window of an image. The other operands are those of `aten.max_pool2d`."""

    def problem(self) -> str | None:
        return self.miscounted(6, 1)


class MaxPoolPosition(_Op, name="max_pool_position"):
    """Where in its window `fusecut.max_pool` finds each element."""

    def problem(self) -> str | None:
        return self.miscounted(6, 1)


class MaxPoolGradient(_Op, name="max_pool_gradient"):
    """An image in which each window's gradient is added at its position. It takes those two in place of the image."""

    def problem(self) -> str | None:
        return self.miscounted(7, 1)


class AveragePool(_Op, name="average_pool"):
    """Each window's mean. After the image come whether padding counts, a divisor or 0, and max pooling's settings."""

    def problem(self) -> str | None:
        return self.miscounted(8, 1)


class AveragePoolGradient(_Op, name="average_pool_gradient"):
    """An image over which each window's gradient is spread. It takes that gradient in place of the image."""

    def problem(self) -> str | None:
        return self.miscounted(8, 1)
