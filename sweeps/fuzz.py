"""Random programs of pointwise ops, reductions, views and gathers, in mixed dtypes, against eager in float64."""

from __future__ import annotations

import contextlib
import re
import sys
from itertools import count

import torch
from torch import Tensor

from sweeps import programs
from sweeps.programs import Draft, Program

_SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 13, 16, 17, 24, 33, 64, 67, 130]
_DTYPES = ["f32"] * 6 + ["f64", "f64", "bf16", "f16", "i64", "i32", "u8", "i8", "b8"]
_MAX_ELEMENTS = 1 << 16
# Beyond this a value's last bits, which may differ from eager's, would decide what a sine of it is.
_MAX_MAGNITUDE = 1000
# Neighbouring seeds are compiled alike, so that they can share a graph.
_ALIKE = 8

# A rounding may flip a comparison, so what jumps, or has a gradient that does, takes only values that are exact.
_SMOOTH = """
    A.sin(); A.cos(); A.tanh(); A.sigmoid(); A.erf(); A.atan(); (A * A + 1).log(); (A * A + 1).rsqrt(); (-A * A).exp();
    F.gelu(A); F.silu(A); F.softplus(A); A * 0.3; 1.7 - A; A / 3; A ** 2; A + B; A - B; A * B; A + B; A * B;
    A / (B * B + 1); torch.addcmul(A, B, B, value=0.5); torch.lerp(A, B, 0.3); A.to(FLOAT); A.softmax(DIM);
    A.log_softmax(DIM); A.logsumexp(DIM, KEEP); A.sum(DIMS, KEEP); A.sum(DIM, KEEP); A.mean(DIMS, KEEP); A.sum();
    A - A.mean(DIM, True); A * A.sum(DIMS, True).tanh(); A.var(DIM, correction=0, keepdim=KEEP);
    (A.tanh() / 8 + 1).prod(DIM); F.layer_norm(A, A.shape[-1:], eps=0.5); F.rms_norm(A, A.shape[-1:], eps=0.5);
    A.cumsum(DIM); A.sum(DIMS, dtype=FLOAT)
"""
_JUMPING = """
    A.abs(); A.relu(); A.sign(); A.floor(); A.round(); A.clamp(-1, 1); torch.maximum(A, B); torch.minimum(A, B); A > B;
    A <= 0.5; A == B; A % 3; A // 2; A.fmod(2); torch.div(A, 3, rounding_mode='trunc'); A & B; A ^ B; ~A; A << 2;
    A.logical_or(B); A.to(WHOLE); A.amax(DIMS, KEEP); A.amin(DIM, KEEP); A.argmax(DIM); A.argmin(); A.max(DIM)[0];
    A.any(DIM); (A > -1).all(DIM, KEEP); torch.where(A > 0, A, B); A.masked_fill(B > 0, 1); A + 1
"""
_MOVING = """
    -A; A.contiguous(); A.flip(DIM); A.roll(2, DIM); torch.cat([A, A.flip(DIM)], DIM); torch.cat([A[1:], A]);
    torch.stack([A, -A], DIM); F.pad(A, (1, 2)); F.pad(A, (0, 3, 2, -1), value=1); A.tril();
    A.repeat_interleave(2, DIM); A.index_select(DIM, INDEX); A[..., -1 - INDEX % A.shape[-1]]; A.unfold(DIM, 2, 1)
"""
_SMOOTH_STEPS, _JUMPING_STEPS, _MOVING_STEPS = ([t.strip() for t in s.split(";")] for s in (_SMOOTH, _JUMPING, _MOVING))


class _Writer(Draft):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.rounded: set[str] = set()

    def inputs(self, trains: bool) -> None:
        choose = self.random
        shape = choose.choices(_SIZES, k=choose.choice([1, 2, 2, 2, 3, 3, 4]))
        if choose.random() < 0.05:
            shape[choose.randrange(len(shape))] = choose.choice([0, 1031, 4100])
        while torch.Size(shape).numel() > _MAX_ELEMENTS:
            shape.pop(0)
        for number in range(choose.randint(1, 3)):
            sizes = [1 if choose.random() < 0.3 else n for n in shape[choose.randint(0, 1) :]] if number else shape
            dtype, order = choose.choice(_DTYPES), list(range(len(sizes)))
            if choose.random() < 0.3:
                choose.shuffle(order)
            stored, view = [sizes[order.index(dim)] for dim in range(len(sizes))], f".permute({order})"
            if stored and choose.random() < 0.2:
                stored[-1], view = stored[-1] + 1, f"[..., 1:]{view}"
            made = f"noise({number}, {stored}, {dtype})"
            made = self.given("l", f"{made}.requires_grad_()") if trains and "f" in dtype else made
            self.names.append(self.given("x", made + view))

    def add(self) -> None:
        choose, a = self.random, self.pick()
        steps = choose.choices([_SMOOTH_STEPS, _JUMPING_STEPS, _MOVING_STEPS, [self.view(a)]], [8, 3, 2, 4])[0]
        text, b, shape = choose.choice(steps), self.pick(), self[a].shape
        is_rounded = a in self.rounded or ("B" in text and b in self.rounded)
        if steps is _JUMPING_STEPS and is_rounded:
            return
        dims = choose.sample(range(len(shape)), choose.randint(1, len(shape))) if shape else [0]
        fields = {"DIMS": dims, "DIM": dims[0], "KEEP": choose.random() < 0.5, "A": a, "B": self.fit(b, shape)}
        fields |= {"FLOAT": choose.choice(list(programs.FLOATS)), "WHOLE": choose.choice(["i64", "i32", "b8"])}
        if "INDEX" in text:
            fields = {"INDEX": self.given("x", f"indices({choose.choices(range(shape[dims[0]]), k=5)})")} | fields
        text = re.sub(r"\b[A-Z]+\b", lambda field: str(fields.get(field[0], field[0])), text)
        if _is_tame(self[text]):
            name = self.let(text)
            self.rounded.update(
                [name] if is_rounded or (steps is _SMOOTH_STEPS and self[name].is_floating_point()) else []
            )


def _is_tame(tensor: Tensor) -> bool:
    return tensor.numel() <= 2 * _MAX_ELEMENTS and bool((tensor.detach().double().abs() <= _MAX_MAGNITUDE).all())


def _drafted(draft: _Writer, kind: int) -> Program:
    draft.inputs(trains=kind % 3 == 0)
    length = draft.random.randint(3, 9)
    for _ in range(10 * length):
        with contextlib.suppress(RuntimeError, IndexError, TypeError):
            if len(draft.steps) < length:
                draft.add()
    made = draft.names[-len(draft.steps) :]
    unread = [name for name in made if len(re.findall(rf"\b{name}\b", " ".join(draft.steps))) == 1]
    outputs = dict.fromkeys([*unread[-3:], draft.random.choice(made)])
    return Program(tuple(draft.setup), tuple(draft.steps), tuple(outputs), dynamic=kind % 16 == 7)


def generate(seed: int) -> Program:
    drafts = (_drafted(_Writer(seed + (attempt << 32)), seed // _ALIKE) for attempt in count())
    return next(filter(programs.runs_in_eager, map(programs.pruned, drafts)))


if __name__ == "__main__":
    sys.exit(programs.main(__doc__, generate, 10_000))
