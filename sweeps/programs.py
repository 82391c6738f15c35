"""Random programs as Python text: how they are drafted, checked against eager and shrunk."""

from __future__ import annotations

import random
import re
from argparse import BooleanOptionalAction
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import fusecut
from fusecut.frontend import record
from fusecut.runtime import trace
from sweeps import compare, custom_ops, runner
from sweeps.runner import FAILED, Result

COMPILED, UNCOMPILED, UNTRACED = "compiled", "uncompiled", "Dynamo raises"
FLOATS = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
INTEGERS = {"i64": torch.int64, "i32": torch.int32, "u8": torch.uint8, "i8": torch.int8, "b8": torch.bool}
_NAME = re.compile(r"\b[blxv]\d+\b")


@dataclass(frozen=True)
class Training:
    """How a program that is meant for the rewrites is called. Which gradients are None is then compared too."""

    # The outputs that get no gradient.
    unused: tuple[str, ...] = ()
    autocast: bool = False
    # Whether an eager checkpoint is around the call.
    checkpointed: bool = False


@dataclass(frozen=True)
class Program:
    """`setup` runs in eager mode, and makes leaves `l0`, storages `b0` and inputs `x0`. Steps make values `v0`."""

    setup: tuple[str, ...]
    steps: tuple[str, ...]
    outputs: tuple[str, ...]
    dynamic: bool = False
    # Without it, an op that has nothing to fuse with runs in PyTorch.
    fuse_single_ops: bool = True
    training: Training | None = None

    @property
    def inputs(self) -> list[str]:
        return [name for line in self.setup if (name := _defined(line)).startswith("x")]

    def function(self, device: str, floats: dict[str, torch.dtype] = FLOATS) -> Callable[..., Any]:
        lines = [f"def program({', '.join(self.inputs)}):", *self.steps, f"return [{', '.join(self.outputs)}]"]
        scope = _scope(device, floats)
        exec("\n    ".join(lines), scope)
        return scope["program"]

    def prepare(self, device: str, floats: dict[str, torch.dtype] = FLOATS) -> dict[str, Tensor]:
        scope = _scope(device, floats)
        exec("\n".join(self.setup), scope)
        return {name: scope[name] for name in map(_defined, self.setup) if name}


def _defined(line: str) -> str:
    match = re.match(r"(?:with .*?: )?(\w+) = ", line)
    return match[1] if match else ""


def with_names(text: str, names: dict[str, str]) -> str:
    """Puts them in for the capital letters that stand alone in a template."""
    return re.sub(r"(?<![\w.])[A-Z]\b", lambda letter: names.get(letter[0], letter[0]), text)


def _grouped(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """PyTorch's has no float64."""
    if rows.dtype != torch.float64:
        return F.grouped_mm(rows, matrices, offs=ends)
    return torch.cat([part @ matrix for part, matrix in zip(rows.tensor_split(ends.tolist()), matrices)])


def _scope(device: str, floats: dict[str, torch.dtype] = FLOATS) -> dict[str, Any]:
    def noise(seed: int, shape: Sequence[int], dtype: torch.dtype, bound: int = 16) -> Tensor:
        """Multiples of an eighth, or integers, so that every dtype holds them exactly."""
        low, high = (0, 2) if dtype == torch.bool else (-bound * dtype.is_signed, bound)
        values = torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed))
        return (values / 8 if dtype.is_floating_point else values).to(device, dtype)

    def indices(values: list[Any]) -> Tensor:
        return torch.tensor(values, device=device)

    def positions(count: int) -> Tensor:
        return torch.arange(count, device=device)

    scope: dict[str, Any] = {"torch": torch, "F": F, "ops": custom_ops, "checkpoint": checkpoint}
    scope |= {"noise": noise, "indices": indices, "positions": positions, "grouped": _grouped}
    return scope | floats | INTEGERS


class Draft:
    """A program that runs in eager mode as it is written, so that each step can suit the tensors before it."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.scope = _scope("cpu")
        self.setup: list[str] = []
        self.steps: list[str] = []
        self.names: list[str] = []

    def __getitem__(self, text: str) -> Any:
        return eval(text, self.scope)

    def given(self, kind: str, text: str) -> str:
        name = f"{kind}{len(self.setup)}"
        self.setup.append(f"{name} = {text}")
        exec(self.setup[-1], self.scope)
        return name

    def do(self, line: str) -> None:
        exec(line, self.scope)
        self.steps.append(line)

    def let(self, text: str) -> str:
        self.do(f"{(name := f'v{len(self.steps)}')} = {text}")
        self.names.append(name)
        return name

    def pick(self, accepts: Callable[[Tensor], Any] = lambda tensor: True) -> str:
        """A tensor, most often a recent one. Raises IndexError if none will do."""
        names = [name for name in self.names if accepts(self.scope[name])]
        return self.random.choice(names[-2:] if self.random.random() < 0.5 else names)

    def fit(self, name: str, shape: Sequence[int]) -> str:
        """Text for a part of a tensor that broadcasts to `shape`."""
        if self[name].dim() >= 2 and self.random.random() < 0.25:
            name = f"{name}.mT"
        sizes, parts = self[name].shape, []
        for size, wanted in zip(
            sizes, [None] * (len(sizes) - len(shape)) + list(shape)[max(len(shape) - len(sizes), 0) :]
        ):
            length = wanted if wanted is not None and wanted <= size else 1
            start = self.random.randint(0, max(size - length, 0))
            parts.append(str(start) if wanted is None else ":" if length == size else f"{start}:{start + length}")
        return name if set(parts) <= {":"} else f"{name}[{', '.join(parts)}]"

    def view(self, name: str) -> str:
        """Text for a view of a tensor. It may not run."""
        choose, shape = self.random, self[name].shape
        dim = choose.randrange(max(len(shape), 1))
        size = shape[dim] if shape else 1
        start = choose.randrange(max(size // 2 + 1, 1))
        sliced = f"[{':, ' * dim}{start}:{choose.randint(min(start + 1, size), size)}]"
        factor = choose.choice([n for n in range(1, size + 1) if size % n == 0] or [1])
        views = [sliced, sliced, f"[{':, ' * dim}{start % 2}::{choose.randint(2, 3)}]", f".select({dim}, {start})"]
        views += [".mT", f".permute({choose.sample(range(len(shape)), len(shape))})", ".reshape(-1)", ".diagonal()"]
        views += [f".unsqueeze({dim})", ".squeeze()", f".unflatten({dim}, ({factor}, -1))", f".chunk(2, {dim})[-1]"]
        views += [f".expand(2, {', '.join(['-1'] * len(shape))})", f".reshape({list(shape)[::-1]})"]
        return name + choose.choice(views)


class _Seen(NamedTuple):
    given: dict[str, Tensor]
    outputs: list[Tensor]
    gradients: list[Any]


def _observe(programs: Sequence[Program], device: str, wrap: Any = None, floats: Any = FLOATS) -> list[_Seen]:
    """Runs the programs as one function, so that they share the fixed cost of a compilation."""
    functions = [program.function(device, floats) for program in programs]
    given = [program.prepare(device, floats) for program in programs]

    def together(args: list[list[Tensor]]) -> list[Any]:
        return [function(*each) for function, each in zip(functions, args)]

    args = [[each[name] for name in program.inputs] for program, each in zip(programs, given)]
    run, training = wrap(together) if wrap else together, programs[0].training or Training()
    with torch.autocast(device, torch.bfloat16, training.autocast and floats is FLOATS):
        outputs = checkpoint(run, args, use_reentrant=False) if training.checkpointed else run(args)
    leaves = [[tensor for name, tensor in each.items() if name.startswith("l")] for each in given]
    written = [tensor for each in given for name, tensor in each.items() if name.startswith("b")]
    pairs = (pair for program, each in zip(programs, outputs) for pair in zip(program.outputs, each))
    roots = [*compare.tensors([output for name, output in pairs if name not in training.unused]), *written]
    found = iter(compare.gradients(roots, compare.tensors(leaves), keep_none=bool(programs[0].training)))
    return list(map(_Seen, given, outputs, [list(islice(found, len(wanted))) for wanted in leaves]))


@contextmanager
def _in_float64() -> Iterator[dict[str, torch.dtype]]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield dict.fromkeys(FLOATS, torch.float64)
    finally:
        torch.set_default_dtype(previous)


def runs_in_eager(program: Program) -> bool:
    try:
        _observe([program], "cpu")
        if program.training:  # without autocast's copies, a write may reach a saved tensor
            with _in_float64() as floats:
                _observe([program], "cpu", floats=floats)
    except (RuntimeError, IndexError, NameError, TypeError, ValueError):
        return False
    return True


def _compare(program: Program, ours: _Seen, eager: _Seen, exact: _Seen) -> None:
    names = [*ours.given, *program.outputs]
    found = [[*seen.given.values(), *seen.outputs] for seen in (ours, eager, exact)]
    compare.require_equal(f"the aliasing of {names}", *map(compare.sharing, found[:2]))
    text = " ".join(program.setup + program.steps) + " bf16" * bool(program.training and program.training.autocast)
    tolerance = max((compare.TOLERANCES[FLOATS[name]] for name in re.findall(r"\bb?f\d\d\b", text)), default=0)

    def require_close(what: str, mine: Tensor, theirs: Tensor, best: Tensor) -> None:
        # A rewrite may skip masked or ignored data, from which eager spreads a NaN.
        mine = theirs.where(theirs.isnan(), mine) if program.training else mine
        compare.require_close(what, mine, theirs, best, tolerance)

    for name, mine, theirs, best in zip(names, *found, strict=True):
        # In eager a view that is made under `no_grad` claims to require a gradient, though none flows through it.
        layouts = (compare.metadata(each.detach() if "no_grad" in text else each) for each in (mine, theirs))
        compare.require_equal(f"the layout of {name}", *layouts)
        require_close(name, mine, theirs, best)
    absent = ([gradient is None for gradient in seen.gradients] for seen in (ours, eager))
    compare.require_equal("the gradients that are None", *absent)
    for number, each in enumerate(zip(ours.gradients, eager.gradients, exact.gradients)):
        if each[0] is not None:
            require_close(f"gradient {number}", *each)


def check(programs: Sequence[Program], device: str) -> tuple[list[str], int]:
    """Raises unless all match eager. Returns the reasons for running uncompiled, and the number of launches."""
    torch.compiler.reset()
    compile_ = fusecut.compile(dynamic=programs[0].dynamic, fuse_single_ops=programs[0].fuse_single_ops)
    with record.recording() as recorded, trace.recording() as launches:
        ours = _observe(programs, device, compile_)
    with _in_float64() as floats:
        exact = _observe(programs, device, floats=floats)
    for each in zip(programs, ours, _observe(programs, device), exact):
        _compare(*each)
    return recorded.reasons or ([] if recorded.graphs else ["no graph reached the backend"]), len(launches)


def _defeats_dynamo(programs: Sequence[Program], device: str) -> bool:
    """Whether tracing raises whatever the backend is."""
    torch.compiler.reset()
    try:
        _observe(programs, device, partial(torch.compile, backend="eager", dynamic=programs[0].dynamic))
    except Exception:
        return True
    return False


def _outcomes(programs: dict[int, Program], device: str) -> list[Result]:
    """One program that fails, or runs uncompiled, takes its graph with it. The halves are then tried apart."""
    try:
        reasons, _ = check(list(programs.values()), device)
        outcome = {"status": UNCOMPILED, "detail": reasons[0]} if reasons else {"status": COMPILED}
    except Exception as error:
        outcome = {"status": FAILED, "detail": f"{type(error).__name__}: {str(error)[:400]}"}
        if len(programs) == 1 and _defeats_dynamo(list(programs.values()), device):
            outcome["status"] = UNTRACED
    if outcome["status"] != COMPILED and len(programs) > 1:
        apart = [result for seed in programs for result in _outcomes({seed: programs[seed]}, device)]
        if outcome["status"] != FAILED or any(result["status"] in (FAILED, UNTRACED) for result in apart):
            return apart
        outcome["detail"] = f"only together with {list(programs)}: {outcome['detail']}"
    return [{"case": seed} | outcome for seed in programs]


def sweep(generate: Callable[[int], Program], device: str, seeds: Sequence[int], forced: bool = False) -> list[Result]:
    """Programs share a graph if they are compiled alike, and either all or none need gradients or share storage."""
    groups: dict[tuple, dict[int, Program]] = {}
    for seed in seeds:
        program = generate(seed)
        given = program.prepare("cpu")
        storages = [first for first, _ in compare.sharing([given[name] for name in program.inputs])]
        is_alone = bool(program.training) or len(set(storages)) < len(storages)
        is_alone = is_alone or bool(re.search("as_strided|unfold|ops", " ".join(program.steps)))
        trains = any(tensor.requires_grad for tensor in given.values())
        groups.setdefault((program.dynamic, program.fuse_single_ops, trains, is_alone and (seed,)), {})[seed] = program
    with ExitStack() as stack:
        for context in _contexts(device, forced):
            stack.enter_context(context)
        device = "cpu" if device == "emulated" else device
        return [result for group in groups.values() for result in _outcomes(group, device)]


def _contexts(device: str, forced: bool) -> Iterator[AbstractContextManager[None]]:
    """Imported late, so that `--no-forced` runs against releases that lack their hooks."""
    if device == "emulated":
        from tests import simt, simt_matmul

        yield simt_matmul.emulated_matmuls() if forced else simt.emulated_gpu()
    if forced:
        from sweeps import forcing

        yield from (forcing.skipping_dead_rows(), forcing.generating_matmuls())
        yield from [] if device == "emulated" else [forcing.every_rewrite()]


def pruned(program: Program) -> Program:
    """`program` without the values and inputs that nothing reads."""
    needed, kept = set(program.outputs), []
    for line in reversed(program.setup + program.steps):
        if not _defined(line) or _defined(line) in needed or "ops." in line:
            needed.update(_NAME.findall(line))
            kept.append(line)
    count = sum(line in program.setup for line in kept)
    return replace(program, setup=tuple(kept[::-1][:count]), steps=tuple(kept[::-1][count:]))


def _simpler(program: Program) -> Iterator[Program]:
    steps, outputs = program.steps, program.outputs
    for number, step in reversed(list(enumerate(steps))):
        name = _defined(step)
        if not name:
            yield replace(program, steps=steps[:number] + steps[number + 1 :])
        for operand in dict.fromkeys(_NAME.findall(step)[1:] if name else ()):
            bypass = partial(re.sub, rf"\b{name}\b", operand)
            later = tuple(map(bypass, steps[number + 1 :]))
            yield replace(program, steps=steps[:number] + later, outputs=tuple(map(bypass, outputs)))
    for number in range(len(outputs)):
        yield replace(program, outputs=outputs[:number] + outputs[number + 1 :])
    if program.dynamic:
        yield replace(program, dynamic=False)


def shrink(program: Program, fails: Callable[[Program], bool]) -> Program:
    """A program that still `fails`, from which no one step or output can be taken."""
    passing: set[Program] = set()
    while True:
        for candidate in map(pruned, _simpler(program)):
            if candidate not in passing and runs_in_eager(candidate) and fails(candidate):
                program = candidate
                break
            passing.add(candidate)
        else:
            return program


def _outcome(device: str, forced: bool, program: Program) -> Result:
    return sweep(lambda seed: program, device, [0], forced)[0]


def main(description: str | None, generate: Callable[[int], Program], count: int, forces: bool = False) -> int:
    parser = runner.parser(description)
    parser.epilog = "The device `emulated` runs the CUDA schedules on the CPU."
    parser.add_argument("--seeds", default=f"0:{count}", help="a range, as start:stop")
    parser.add_argument("--batch", type=int, default=8, help="programs that may share a graph")
    parser.add_argument("--shrink", type=int, nargs="+", metavar="SEED", help="print these failing programs, shrunk")
    parser.add_argument(
        "--forced",
        action=BooleanOptionalAction,
        default=forces,
        help="fire the GPU's passes at any size, on any device",
    )
    args = parser.parse_args()
    for seed in args.shrink or ():
        program = shrink(generate(seed), lambda each: _outcome(args.device, args.forced, each)["status"] == FAILED)
        print(program, _outcome(args.device, args.forced, program), sep="\n", flush=True)
    if args.shrink:
        return 0
    seeds = range(*map(int, args.seeds.split(":")))
    results = runner.run(partial(sweep, generate, args.device, forced=args.forced), seeds, args.batch, args)
    statuses = Counter(result["status"] for result in results)
    print(f"{len(results)} of {len(seeds)} programs ran on {args.device}:", dict(statuses))
    reasons = Counter(
        re.sub(r"^\S+:\d+: ", "", result["detail"]) for result in results if result["status"] == UNCOMPILED
    )
    for reason, number in reasons.most_common():
        print(f"  {number} uncompiled: {reason}")
    return int(statuses[FAILED] > 0)
