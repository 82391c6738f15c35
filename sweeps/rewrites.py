"""Random near misses of attention, losses and merged matmuls: with writes, `no_grad`, unused outputs, checkpoints."""

from __future__ import annotations

import re
import sys
from itertools import count

from sweeps import programs
from sweeps.programs import Draft, Program, Training

_WRITES = [
    "X.mul_(2)",
    "X[..., :1] = 1",
    "X.transpose(0, -1).add_(0.5)",
    "torch._foreach_mul_([X], 0.5)",
    "F.dropout(X, 0.5, False).add_(1)",
    "with torch.no_grad(): X.mul_(2)",
]
_WRITES_OF_DATA = ["X.data.mul_(2)", "ops.halve_unnoticed(X)", "ops.accumulate(X, torch.ones_like(X))"]
_WRITES_OF_MASKS = [
    "X[..., -2:] = X[..., :1].clone()",
    "X.data[..., 0] = X[..., -1].clone()",
    "ops.copy_first_column_unnoticed(X)",
    "torch._foreach_copy_([X], [X.flip(-1)])",
    "X.view(-1)[1:3].copy_(X.view(-1)[-2:].clone())",
]
_KEPT = {
    "causal": "COLUMN <= ROW",
    "all": "COLUMN + ROW >= 0",
    "window": "(COLUMN <= ROW) & (COLUMN > ROW - 3)",
    "padding": "COLUMN + 0 * ROW < 5",
    "empty row": "COLUMN < ROW",
    "bottom right": "COLUMN <= ROW + 2",
}
_REPEATS = [
    "X.repeat_interleave(N, 1)",
    "X[:, :, None].expand(-1, -1, N, -1, -1).reshape(2, 4, -1, 16)",
    "X.unsqueeze(2).expand(-1, -1, N, -1, -1).contiguous().flatten(1, 2)",
    "X.repeat(1, N, 1, 1)",
]
_FILLS = ["float('-inf')", "-1e9", "-3e38", "-5.0"]
_AFTER_ATTENTION = [
    "X",
    "X.transpose(1, 2).contiguous()",
    "X.transpose(1, 2).reshape(2, -1, 64)",
    "X.transpose(1, 2).flatten(2) * 2",
    "X.reshape(8, -1)",
    "X.contiguous()",
    "F.dropout(X, 0.3, False)",
]
_ACTIVATIONS = ["X", "X.sin()", "X.relu()", "F.silu(X)", "(X * 0).sqrt()", "X[:, ::2]", "X.detach()", "X.floor() * 0"]


class _Writer(Draft):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.trains = self.random.random() < 0.75
        self.outputs: list[str] = []

    def happens(self, chance: float) -> bool:
        return self.random.random() < chance

    def tensor(self, *shape: int, divisor: int = 2, view: str = "", poison: str = "") -> str:
        """An input that the program may write. `poison` indexes the part that holds NaN."""
        text = f"noise({len(self.setup)}, {list(shape)}, f32) / {divisor}"
        if self.trains and self.happens(0.85):
            text = self.given("l", f"({text}).requires_grad_()") + ".clone()"
        name = self.given("x", f"({text}){view}")
        if poison:
            self.setup.append(f"{name}.data{poison} = float('nan')")
            exec(self.setup[-1], self.scope)
        return name

    def step(self, text: str) -> str:
        """A value, now and then made under `no_grad` or in a checkpoint."""
        if self.happens(0.04):
            self.do(f"with torch.no_grad(): {(name := f'v{len(self.steps)}')} = {text}")
            return name
        return self.let(f"checkpoint(lambda: {text}, use_reentrant=False)" if self.happens(0.04) else text)

    def disturb(self, *names: str, chance: float = 0.1) -> None:
        """Perhaps writes one of these tensors, or returns it."""
        name = self.random.choice(names)
        if self.happens(chance):
            writes = _WRITES + ([] if self[name].requires_grad else _WRITES_OF_DATA)
            self.do(self.random.choice(writes).replace("X", name))
        if self.happens(chance / 2):
            self.outputs.append(name)

    def mask(self, queries: int, keys: int) -> tuple[str, str]:
        """A boolean tensor that keeps keys, and its kind."""
        kind = self.random.choices(list(_KEPT), [5, 2, 1, 2, 1, 1])[0]
        text = _KEPT[kind].replace("ROW", f"positions({queries})[:, None]").replace("COLUMN", f"positions({keys})")
        name = self.given("x", text) if self.happens(0.4) else self.let(text)
        if self.happens(0.25):
            self.do(self.random.choice(_WRITES_OF_MASKS).replace("X", name))
            kind = "written"
        return name, kind

    def attention(self) -> None:
        choose = self.random
        (queries, keys), groups = choose.choice([(8, 8), (8, 8), (1, 8), (6, 9)]), choose.choice([4, 4, 2, 1])
        kept, kind = self.mask(queries, keys) if self.happens(0.8) else ("", "")
        poison = "[:, :, -1]" if kind in ("causal", "padding") and self.happens(0.2) else ""
        q = (
            self.tensor(2, queries, 4, 16, view=".transpose(1, 2)")
            if self.happens(0.6)
            else self.tensor(2, 4, queries, 16)
        )
        k, v = self.tensor(2, groups, keys, 16, poison=poison), self.tensor(2, groups, keys, 16)
        if groups < 4:
            repeat, sources = choose.choice(_REPEATS).replace("N,", f"{4 // groups},"), (k, v)
            k, v = (self.step(repeat.replace("X", name)) for name in sources)
            self.disturb(*sources, k, v, chance=0.25)
        out = (self.written_out if self.happens(0.5) else self.library_call)(q, k, v, kept, queries, keys)
        results = [self.let(choose.choice(_AFTER_ATTENTION).replace("X", out)) for _ in range(choose.randint(1, 2))]
        self.disturb(out, *results)
        self.outputs += results

    def additive(self, kept: str) -> str:
        return self.let(f"torch.where({kept}, 0.0, {self.random.choice(_FILLS)})")

    def library_call(self, q: str, k: str, v: str, kept: str, queries: int, keys: int) -> str:
        mask = kept or "None"
        if kept and self.happens(0.3):
            mask = self.additive(kept)
        elif kept and self.happens(0.3):
            bias = self.tensor(4, queries, keys)
            mask = self.step(
                self.random.choice([f"{bias}.masked_fill(~{kept}, -1e9)", f"{bias} + {self.additive(kept)}"])
            )
            self.disturb(bias, mask, chance=0.2)
        scale = self.random.choice([None, None, 0.5, -0.5, 0.0])
        return self.step(f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask}, scale={scale})")

    def written_out(self, q: str, k: str, v: str, kept: str, queries: int, keys: int) -> str:
        choose, fill = self.random, self.random.choice(_FILLS)
        scores = self.step(f"{q} @ {self.step(f'{k}.transpose(-1, -2)')}")
        if self.happens(0.8):
            scores = self.step(scores + choose.choice([" * 0.25", " / 4", " * -0.25"]))
        self.disturb(scores, v)
        if kept and self.happens(0.25):
            self.do(f"{scores}.masked_fill_(~{kept}, {fill})")
        elif kept and self.happens(0.35):
            scores = self.step(f"{scores} + {self.additive(kept)}")
        elif kept:
            scores = self.step(
                choose.choice([f"{scores}.masked_fill(~{kept}, {fill})", f"torch.where({kept}, {scores}, {fill})"])
            )
        weights = self.step(f"{scores}.softmax({choose.choices([-1, -2], [9, 1])[0]})")
        if self.happens(0.3):
            weights = self.let(f"F.dropout({weights}, 0.5, False)")
        self.outputs += [weights] * self.happens(0.08)
        return self.step(f"{weights} @ {v}")

    def loss(self) -> None:
        choose, classes = self.random, self.random.choice([67, 96])
        hidden, weight = self.tensor(2, 24, 16), self.tensor(classes, 16, divisor=4)
        bias = self.tensor(classes) if self.happens(0.5) else "None"
        ignored = [-100] * choose.choice([1, 1, 16])
        labels = self.given("x", f"indices({choose.choices([*ignored, *range(0, classes, 9)], k=48)}).view(2, 24)")
        logits = first = self.step(f"F.linear({hidden}, {weight}, {bias})")
        self.disturb(logits, hidden, weight, chance=0.3)
        if self.happens(0.4):
            logits, labels = self.step(f"{logits}[:, :-1]"), self.let(f"{labels}[:, 1:]")
        logits = self.step(choose.choice([f"{logits}.float()", f"{logits}.contiguous()", logits, f"{logits}.clone()"]))
        logits = self.step(f"{logits}.reshape(-1, {classes})")
        self.disturb(logits, first, chance=0.15)
        if self.happens(0.05):
            self.do(f"{labels}.fill_(-100)")
        settings = choose.choice(["", "", "reduction='sum'", "label_smoothing=0.125", "reduction='none'"])
        self.outputs += [self.step(f"F.cross_entropy({logits}, {labels}.flatten(), {settings})")]
        self.outputs += [self.let(f"{hidden}.sin()")] * self.happens(0.3)

    def matmuls(self) -> None:
        choose, x = self.random, self.tensor(24, 16)
        made = []
        for _ in range(choose.randint(2, 4)):
            weight = self.tensor(
                choose.choice([16, 16, 19]), 16, divisor=4, poison="[0, 0]" if self.happens(0.04) else ""
            )
            bias = self.tensor(self[weight].shape[0]) if self.happens(0.3) else "None"
            made.append(self.step(f"F.linear({x}, {weight}, {bias})"))
            if self.happens(0.1):
                x = self.let(f"{x}.clone()")
                self.disturb(x, chance=1)
            self.disturb(made[-1])
        made = [self.step(choose.choice(_ACTIVATIONS).replace("X", name)) for name in made]
        if self.happens(0.25):
            pair = self.let(f"ops.{choose.choice(['Crossed', 'Injected'])}.apply({made[0]}, {made[1]})")
            made[:2] = self.let(f"{pair}[0]"), self.let(f"{pair}[1]")
        if self.happens(0.4):
            made.append(self.let(f"{made[0]}.float().mean() + {choose.choice([0.0, 0.5])} * {made[-1]}.float().mean()"))
        self.outputs += made

    def adapters(self) -> None:
        choose, x = self.random, self.step(self.random.choice(["X", "X.sin()"]).replace("X", self.tensor(2, 32, 128)))
        for _ in range(choose.randint(1, 3)):
            weight, down, up = (self.tensor(*shape, divisor=8) for shape in ((128, 128), (8, 128), (128, 8)))
            bias = self.tensor(128) if self.happens(0.2) else "None"
            base = self.step(f"F.linear({x}, {weight}, {bias})")
            self.disturb(base, x)
            low = self.step(f"F.linear(F.linear({x}.to(f32), {down}), {up})")
            scaled = self.step(f"{low} * {choose.choice([2.0, 2.0, 0.3, -1, 0.0])}")
            self.disturb(low, scaled, up, chance=0.15)
            total = self.step(choose.choice([f"{base} + {scaled}", f"{scaled} + {base}", f"{base} - {scaled}"]))
            self.outputs.append(self.step(choose.choice(_ACTIVATIONS).replace("X", total)))
            x = total if self.happens(0.3) else x


def _drafted(draft: _Writer, kind: int) -> Program | None:
    try:
        (draft.attention, draft.attention, draft.loss, draft.matmuls, draft.adapters)[kind]()
    except (RuntimeError, IndexError):
        return None
    outputs = tuple(dict.fromkeys(draft.outputs))
    writes_an_input = any(not re.match(r"v\d+ = ", line) for line in draft.steps)
    training = Training(
        unused=tuple(name for name in outputs if len(outputs) > 1 and draft.happens(0.4)),
        autocast=draft.happens(0.8 if kind >= 3 else 0.25),
        checkpointed=not writes_an_input and draft.happens(0.15),
    )
    return Program(tuple(draft.setup), tuple(draft.steps), outputs, draft.happens(0.06), False, training)


def generate(seed: int) -> Program:
    kind = 4 if seed % 8 == 5 else seed % 4
    drafts = (_drafted(_Writer(seed + (attempt << 32)), kind) for attempt in count())
    return next(program for program in drafts if program and programs.runs_in_eager(program))


if __name__ == "__main__":
    sys.exit(programs.main(__doc__, generate, 2_000, forces=True))
