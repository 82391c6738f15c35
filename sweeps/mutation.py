"""Random programs of views, in-place ops, scatters and mutating custom ops over aliased inputs, against eager."""

from __future__ import annotations

import contextlib
import sys
from itertools import count

import torch
from torch import Tensor

from sweeps import programs
from sweeps.programs import Draft, Program

_SHAPES = [[4, 4], [4, 4], [4, 6], [8], [2, 4, 4], [6, 6]]
# Neighbouring seeds are compiled alike, so that they can share a graph.
_ALIKE = 8


def _addresses(tensor: Tensor) -> list[int]:
    whole = torch.arange(tensor.untyped_storage().nbytes() // tensor.itemsize)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).flatten().tolist()


def _is_writable(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and len(set(_addresses(tensor))) == tensor.numel()


class _Writer(Draft):
    def inputs(self, trains: bool) -> None:
        for number in range(self.random.randint(1, 3)):
            made = f"noise({number}, {self.random.choice(_SHAPES)}, f64)"
            if trains and (number == 0 or self.random.random() < 0.5):
                made = f"{self.given('l', f'{made}.requires_grad_()')} * 1"
            storage, chance = self.given("b", made), self.random.random()
            if chance < 0.15:
                views = [f"{storage}[:1]", f"{storage}[1:]"]
            elif chance < 0.25:
                views = [self.view(storage), self.random.choice([storage, self.view(storage)])]
            else:
                views = [self.view(storage) if chance < 0.55 else storage]
            for view in views:
                with contextlib.suppress(RuntimeError, IndexError):
                    self.names += [self.given("x", view)] if self[view].numel() else []
            if not self.names:
                self.names.append(self.given("x", storage))

    def target(self, is_custom: bool = False) -> str:
        name = self.pick(lambda tensor: not (is_custom and tensor.requires_grad))
        name = self.view(name) if self.random.random() < 0.5 else name
        if not _is_writable(self[name]):
            raise IndexError(name)
        return name

    def source(self, target: str, shape: list[int] | None = None, is_custom: bool = False) -> str:
        """Eager's own result is undefined if an op reads what it writes at other indices, so that takes a copy."""
        written = self[target]
        text = self.fit(
            self.pick(lambda t: not (is_custom and t.requires_grad)), written.shape if shape is None else shape
        )
        read = self[text]
        shares = read.untyped_storage().data_ptr() == written.untyped_storage().data_ptr()
        if shares and not is_custom and not set(_addresses(read)).isdisjoint(_addresses(written)):
            text = self.random.choice([f"{text}.clone()", f"({text} * 1)", f"({text} * 2)"])
        return text if shape is None else f"{text}.expand({shape})"

    def index(self, size: int, repeats: bool) -> tuple[str, int]:
        count = self.random.randint(1, size)
        chosen = self.random.choices(range(size), k=count) if repeats else self.random.sample(range(size), count)
        return self.given("x", f"indices({chosen})"), count

    def indexed(self, target: str, suffix: str) -> str:
        """A scatter into `target`, in place if `suffix` is an underscore."""
        shape, adds = list(self[target].shape), self.random.random() < 0.4
        dim = self.random.randrange(len(shape))
        index, shape[dim] = self.index(shape[dim], adds)
        source = self.source(target, shape)
        spread = f"{index}.view({[-1 if d == dim else 1 for d in range(len(shape))]}).expand({shape})"
        calls = [f"index_{'add' if adds else 'copy'}{suffix}({dim}, {index}, {source})"]
        calls += [f"scatter{'_add' * adds}{suffix}({dim}, {spread}, {source})"]
        calls += [
            f"index_put{suffix}(({index},), {source}, {adds})" if dim == 0 else f"index_fill{suffix}({dim}, {index}, 3)"
        ]
        return f"{target}.{self.random.choice(calls)}"

    def add_view(self) -> None:
        name, chance = self.pick(), self.random.random()
        rare = [f"{name}.unfold(-1, 2, {self.random.randint(1, 3)})", f"{name}.as_strided((2, 2), (1, 2))"]
        rare += [f"{name}.detach()", f"{name}.detach()", f"{name}.contiguous()", f"{name}.unbind()[0]"]
        self.let(self.random.choice(rare) if chance < 0.15 else self.view(name))

    def add_value(self) -> None:
        a = self.pick()
        b = self.fit(self.pick(), self[a].shape)
        texts = [f"{a} + {b}", f"{a} * {b}", f"{a}.sin()", f"{a}.clone()", f"{a}.clone()", f"{a} * 1", f"{a}.flip(0)"]
        texts += [
            f"{a}.sum(0)",
            f"torch.cat([{a}, {a}])",
            f"torch.zeros_like({a})",
            f"{a} @ {a}.mT",
            f"{a} - {a}.mean()",
        ]
        self.let(self.random.choice(texts))

    def add_scatter(self) -> None:
        a = self.pick(_is_writable)
        forms = [("slice_scatter", ", 0, 1, 3", "[1:3]"), ("select_scatter", ", -1, 0", "[..., 0]")]
        op, where, view = self.random.choice([*forms, ("diagonal_scatter", "", ".diagonal()")])
        if self.random.random() < 0.5:
            self.let(self.indexed(a, ""))
        else:
            shape = list(self[a + view].shape)
            self.let(f"{a}.{op}({self.fit(self.pick(), shape)}.expand({shape}){where})")

    def add_write(self) -> None:
        a = self.target()
        b = self.source(a)
        lines = [f"{a}.add_({b})", f"{a}.add_({b})", f"{a}.copy_({b})", f"{a}.copy_({b})", f"{a}.mul_({b})"]
        lines += [f"{a}.mul_(2)", f"{a}.zero_()", f"{a}.fill_(1.5)", f"{a}.sub_({a}.sum(-1, keepdim=True))"]
        lines += [f"{a}.masked_fill_({b} > 0.3, 2)", f"{a}.cumsum_(0)", f"torch._foreach_add_([{a}], [{b}])"]
        lines += [f"with torch.no_grad(): {a}.add_({b})", f"{a}[...] -= {b}", f"torch.mul({a}, {b}, out={a})"]
        self.do(self.random.choice(lines))

    def add_indexed_write(self) -> None:
        self.do(self.indexed(self.target(), "_"))

    def add_custom_op(self) -> None:
        a, b = self.target(is_custom=True), self.target(is_custom=True)
        amount, chance = self.source(a, is_custom=True), self.random.random()
        if chance < 0.5:
            self.do(f"ops.accumulate({a}, {amount})")
        elif chance < 0.75:
            self.do(f"ops.exchange({a}, {b})")
        else:
            self.let(f"ops.step_all({self.random.choice([f'[{a}], {b}', f'[{a}, {b}], None'])}, {amount})")


def _drafted(draft: _Writer, kind: int) -> Program:
    draft.inputs(trains=kind % 3 == 0)
    moves = [draft.add_view, draft.add_value, draft.add_scatter, draft.add_write, draft.add_indexed_write]
    length = draft.random.randint(2, 6)
    while len(draft.steps) < length:
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            draft.random.choices([*moves, draft.add_custom_op], [3, 3, 1, 5, 2, 2])[0]()
    outputs = draft.random.sample(draft.names, min(len(draft.names), draft.random.randint(1, 3)))
    with contextlib.suppress(RuntimeError):
        outputs += [draft.let(f"{draft.pick()} + 1")]
    return Program(tuple(draft.setup), tuple(draft.steps), tuple(outputs), kind % 16 == 7, kind % 2 == 0)


def generate(seed: int) -> Program:
    # Autograd refuses a write to a tensor that it has saved only once backward runs.
    drafts = (_drafted(_Writer(seed + (attempt << 32)), seed // _ALIKE) for attempt in count())
    return next(filter(programs.runs_in_eager, map(programs.pruned, drafts)))


if __name__ == "__main__":
    sys.exit(programs.main(__doc__, generate, 5000))
