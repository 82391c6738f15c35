"""Random matmuls in half precision, with random sizes, strides and epilogues. They need Hopper, or the emulator."""

from __future__ import annotations

import sys

from sweeps import programs
from sweeps.programs import Draft, Program, Training

# Of the result X so far, a matrix M of its shape, a row R and a column C.
_POINTWISE = [
    "F.gelu(X)",
    "F.silu(X) * M",
    "X.relu() + R",
    "X * C - M",
    "(X.float() * 0.3 + M).to(X.dtype)",
    "X.where(M > 0, R)",
    "X.tanh() * 3",
]
_ENDS = [
    "X",
    "X.float()",
    "X.float().sum(-2)",
    "X.float().square().mean(-1)",
    "X.float().logsumexp(-1)",
    "X.amax(-1)",
    "torch.cat([X * M, X + M], -1)",
    "F.silu(X.chunk(2, -1)[0]) * X.chunk(2, -1)[1]",
    "X.unflatten(-1, (-1, 2, 8)).flip(-2).flatten(-3) * M + X",
]
# Of a stretch X of the columns.
_STRETCHES = ["X * C", "X.tanh()", "X.float() + 1", "X.unflatten(-1, (-1, 2, 8)).flip(-2).flatten(-3) * C + X"]
_ODDS = [30, 10, 10, 1]


class _Writer(Draft):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        choose = self.random
        self.dtype, self.batch = choose.choice(["bf16", "f16"]), choose.choice([[], [], [], [3]])
        self.rows = choose.choice([8, 100, 128, 257, 8 * choose.randint(1, 70), choose.randint(2, 700)])
        self.columns = 16 * choose.choice([1, 4, 8, 12, 16, 24, 34, choose.randint(1, 40)])

    def tensor(self, *shape: int, divisor: int = 1) -> str:
        return self.given("x", f"noise({len(self.setup)}, {list(shape)}, {self.dtype}) / {divisor}")

    def factor(self, rows: int, columns: int) -> str:
        """Perhaps transposed, a part of a wider matrix, or shared by the batch. A few are misaligned."""
        is_transposed, before, after = self.random.random() < 0.5, *self.random.choices([0, 8, 24, 3], _ODDS, k=2)
        outer, inner = (columns, rows) if is_transposed else (rows, columns)
        after += -inner % 8
        batch = [1] if self.batch and self.random.random() < 0.2 else self.batch
        part = f"{self.tensor(*batch, outer, before + inner + after, divisor=4)}[..., {before}:{before + inner}]"
        return part + ".mT" * is_transposed + (f".expand({self.batch[0]}, -1, -1)" if batch else "")

    def factors(self) -> tuple[str, str]:
        depth = 8 * self.random.choice([1, 2, 8, 9, 16, self.random.randint(1, 90)])
        return self.factor(self.rows, depth), self.factor(depth, self.columns)

    def gathered(self) -> str:
        """Rows from a table, times one matrix, or in bfloat16 perhaps one for each group of them."""
        choose, depth = self.random, 8 * self.random.randint(1, 40)
        picks = self.given("x", f"noise({len(self.setup)}, [{self.rows}], torch.int64)")
        rows = f"{self.tensor(16, depth, divisor=4)}[{picks}]"
        if self.dtype != "bf16" or choose.random() < 0.3:
            return f"{rows} @ {self.factor(depth, self.columns)}"
        ends = [*sorted(choose.randint(0, self.rows) for _ in range(choose.randint(0, 5))), self.rows]
        matrices = self.tensor(len(ends), self.columns, depth, divisor=4)
        return f"grouped({rows}, {matrices}.mT, {self.given('x', f'indices({ends}).int()')})"

    def filled(self, text: str, result: str) -> str:
        shapes = {"M": (*self.batch, self.rows, self.columns), "R": (self.columns,), "C": (self.rows, 1)}
        return programs.with_names(text, {name: self.tensor(*shape) for name, shape in shapes.items()} | {"X": result})

    def program(self) -> Program:
        choose, add = self.random, "torch.baddbmm" if self.batch else "torch.addmm"
        summand = choose.choice(["", "", "R", "M", "C", " @ ".join(self.factors())])
        left, right = self.factors()
        product = f"{add}({summand}, {left}, {right})" if summand else f"{left} @ {right}"
        made = [self.let(self.filled(product if self.batch or choose.random() < 0.75 else self.gathered(), ""))]
        starts = range(0, self.columns, choose.choice([128, 192, 256]))
        if len(starts) > 1 and choose.random() < 0.2:
            stretches = (f"{made[0]}[..., {start}:{start + starts.step}]" for start in starts)
            return self.returning([self.let(self.filled(choose.choice(_STRETCHES), each)) for each in stretches])
        for _ in range(choose.randint(0, 2)):
            made.append(self.let(self.filled(choose.choice(_POINTWISE), made[-1])))
        last = self.let(self.filled(choose.choice(_ENDS), made[-1]))
        return self.returning([*(name for name in made if choose.random() < 0.3), last])

    def returning(self, outputs: list[str]) -> Program:
        return Program(
            tuple(self.setup), tuple(self.steps), tuple(outputs), self.random.random() < 0.05, True, Training()
        )


def generate(seed: int) -> Program:
    return programs.pruned(_Writer(seed).program())


if __name__ == "__main__":
    sys.exit(programs.main(__doc__, generate, 500, forces=True))
