"""Random networks whose gradients are zero in some rows, with ops that treat rows alone and ops that mix them."""

from __future__ import annotations

import sys
from itertools import count

from sweeps import programs
from sweeps.programs import Draft, Program, Training

WIDTH = 32
# Of the rows X, a matrix W, a row R, a table T with a row for each position, and the padding P.
_ALONE = [
    "F.linear(X, W, R)",
    "X + F.gelu(F.linear(X, W)) @ W",
    "F.layer_norm(X, [32], R)",
    "X * (X.square().mean(-1, keepdim=True) + 1).rsqrt()",
    "X * T + torch.cat([-X[..., 16:], X[..., :16]], -1) * T.flip(0)",
    "F.silu((X @ torch.cat([W, W.T], 1))[..., :32]) * (X @ W)",
    "X * P[..., None]",
    "X * P.float().mean(1)[:, None, None]",
    "(X.transpose(0, 1).contiguous() @ W).transpose(0, 1).contiguous()",
    "(W @ X.flatten(0, 1).T).T.reshape(X.shape)",
    "X.softmax(-1) * 8",
    "X[..., ::2].repeat(1, 1, 2)",
]
_MIXING = [
    "X + X.roll(1, 1)",
    "X + X.flip(0)",
    "X - X.mean(1, keepdim=True)",
    "X * X.mean((0, 1))",
    "X.cumsum(1) / 4",
    "F.pad(X[:, 1:], (0, 0, 0, 1)) @ W",
    "X + (X.mT @ X).mean(1, keepdim=True) / 8",
    "X.transpose(0, 1).reshape(X.shape)",
    "X + X.mT.reshape(X.shape)",
    "X + X[:, :1]",
]
_KEPT = [
    "P[:, None, None, :]",
    "P[:, None, None, :] & (KEY <= QUERY)",
    "P[:, None, None, :] | (KEY == QUERY)",
    "(KEY <= QUERY) & (KEY > QUERY - 3)",
    "(KEY >= QUERY) & (KEY < QUERY + 2)",
    "KEY // 4 == QUERY // 4",
    "torch.stack([KEY <= QUERY, KEY == QUERY + 1])",
]
_ENDS = ["X * P[..., None]", "X[:, 0]", "X[:, -1] * 2", "(X * P[..., None]).sum(1)", "X[1:, 2:5]", "X.sum(-1) * P"]
# Gates, and what only looks like one.
_ENDS += [
    "X.masked_fill(~P[..., None], -9).amax(1)",
    "torch.where(P[..., None], X, X.flip(1)).sum(1)",
    "X.masked_fill(P[..., None], 0).mean(1)",
    "((X.square() + 1).log() * P[..., None]).sum(1)",
    "(P[..., None] / (X.square().sum(-1, keepdim=True))).sum(1)",
    "(X * P[..., None] + X * P.roll(1, 0)[..., None]).sum(1)",
    "(X * (P[..., None] + 0.5)).sum(1)",
    "X[torch.arange(len(P), device=P.device), P.sum(1) - 1]",
    "X.gather(1, (P.sum(1) - 1)[:, None, None].expand(-1, 1, 32))",
    "(X[:, :-1].log_softmax(-1)[..., 3] * P[:, 1:]).sum(1)",
]


class _Writer(Draft):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        # Sizes that coincide could be mistaken for each other.
        self.batch, self.length = self.random.choice([(3, 12), (2, 16), (1, 20), (2, 32), (8, 8), (4, 9)])
        lengths = [self.random.randint(1, self.length) for _ in range(self.batch)]
        padding = f"(positions({self.length}) < indices({lengths})[:, None])"
        self.padding = self.given("x", padding + self.random.choice(["", "", ".flip(1)", ".roll(3, 1)"]))

    def tensor(self, *shape: int, divisor: int = 1) -> str:
        text = f"noise({len(self.setup)}, {list(shape)}, f32) / {divisor}"
        return self.given("x", self.given("l", f"({text}).requires_grad_()") if self.random.random() < 0.8 else text)

    def filled(self, text: str, rows: str) -> str:
        shapes = {"W": (WIDTH, WIDTH), "R": (WIDTH,), "T": (self.length, WIDTH)}
        names = {key: self.tensor(*shape, divisor=8 if key == "W" else 1) for key, shape in shapes.items()}
        return programs.with_names(text, names | {"X": rows, "P": self.padding})

    def attention(self) -> str:
        choose, keys = self.random, f"positions({self.length})"
        q, k, v = (f"({each}).unflatten(-1, (2, 16)).transpose(1, 2)" for each in ("X @ W", "X @ W.T", "X + X @ W"))
        kept = "(" + choose.choice(_KEPT).replace("KEY", keys).replace("QUERY", f"{keys}[:, None]") + ")"
        mask = choose.choice([kept, kept, f"torch.where({kept}, 0.0, -1e9)", "is_causal=True", "None"])
        mixed = f"F.scaled_dot_product_attention({q}, {k}, {v}, {mask})"
        if choose.random() < 0.3:
            mixed = f"(({q} @ {k}.mT / 4).masked_fill(~{kept}, -1e9).softmax(-1) @ {v})"
        return f"X + {mixed}.transpose(1, 2).flatten(2) @ W"

    def network(self) -> list[str]:
        choose, rows, outputs = self.random, self.tensor(self.batch, self.length, WIDTH), list[str]()
        for _ in range(choose.randint(1, 3)):
            text = "h"
            for _ in range(choose.randint(1, 2)):
                (kind,) = choose.choices([_ALONE, _MIXING, [self.attention()]], [5, 1, 4])
                text = f"(lambda h: {self.filled(choose.choice(kind), 'h')})({text})"
            is_checkpointed = choose.random() < 0.5
            rows = self.let(
                f"checkpoint(lambda h: {text}, {rows}, use_reentrant=False)"
                if is_checkpointed
                else f"(lambda h: {text})({rows})"
            )
            if choose.random() < 0.1:
                outputs.append(self.let(self.filled(choose.choice(_ENDS), rows)))
        rows = self.let(self.filled("X @ W", rows))
        labels = f"(positions({self.length}) % 32).where(P, -100).flatten()"
        end = choose.choice([*_ENDS, *[f"F.cross_entropy(X.flatten(0, 1), {labels})"] * 3])
        return [*outputs, self.let(self.filled(end, rows))]


def _drafted(draft: _Writer) -> Program:
    outputs, training = tuple(draft.network()), Training(autocast=draft.random.random() < 0.3)
    setup, steps, is_dynamic = tuple(draft.setup), tuple(draft.steps), draft.random.random() < 0.15
    return programs.pruned(Program(setup, steps, outputs, is_dynamic, False, training))


def generate(seed: int) -> Program:
    drafts = (_drafted(_Writer(seed + (attempt << 32))) for attempt in count())
    return next(program for program in drafts if programs.runs_in_eager(program))


if __name__ == "__main__":
    sys.exit(programs.main(__doc__, generate, 500, forces=True))
