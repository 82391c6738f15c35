"""Random attention against float64: masks, score functions, lengths, strides and the three ways to write it.

python -m sweeps.attention --count 200        # on a GPU
"""

from __future__ import annotations

import argparse
import math
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from fusecut.frontend.backend import compile_graph
from fusecut.pipelines.options import Options
from fusecut.runtime import trace

# Each takes the batch's, queries' and keys' positions, and a number for each token of each row.
MASKS: dict[str, Callable[..., Tensor]] = {
    "causal": lambda b, q, k, tokens: q >= k,
    "window": lambda b, q, k, tokens: (q - k < 70) & (q >= k),
    "prefix": lambda b, q, k, tokens: (q >= k) | (k < 75),
    "documents": lambda b, q, k, tokens: tokens[b, q] == tokens[b, k],
    "right padding": lambda b, q, k, tokens: tokens[b, k] < 2,
    "left padding": lambda b, q, k, tokens: (tokens[b, k] > 0) & (q >= k),
    "stripes": lambda b, q, k, tokens: (q + 2 * k + b) % 3 != 0,
}
# Each takes a score, the head's, query's and key's positions, and a table.
SCORES: dict[str, Callable[..., Tensor]] = {
    "plain": lambda s, h, q, k, table: s,
    "soft cap": lambda s, h, q, k, table: (s / 3).tanh() * 3,
    # bfloat16 holds distances up to 256 exactly.
    "alibi": lambda s, h, q, k, table: s - ((q - k).abs().clamp(max=256) / (16 << h)).to(s.dtype),
    "learned": lambda s, h, q, k, table: s + table[h, (q - k).clamp(-8, 7) + 8].to(s.dtype),
}
FILLS = ("replace", "replace finite", "add finite")
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-5}


@dataclass(frozen=True)
class Case:
    source: str = "library"  # or `flex` or `written out`
    mask: str = "documents"
    score: str = "plain"
    fill: str = "replace"
    batch: int = 1
    heads: tuple[int, int] = (2, 1)
    lengths: tuple[int, int] = (130, 130)
    sizes: tuple[int, int] = (16, 16)
    dtype: torch.dtype = torch.bfloat16
    layout: str = "heads inside"
    is_dynamic: bool = False
    has_nan_keys: bool = False
    seed: int = 0


def random_case(seed: int, is_small: bool) -> Case:
    pick = random.Random(seed).choice
    source, mask = pick(["library", "flex", "written out"]), pick(list(MASKS))
    lengths = [65, 128, 150] if is_small else [64, 65, 127, 128, 200, 513, 1024, 2100]
    queries, size = pick(lengths), pick([16, 32] if is_small else [40, 32, 64, 64, 80, 96, 128, 128, 192, 256])
    dtype, fill = pick([torch.bfloat16, torch.float16]), pick(FILLS)
    # In float16 a score survives the addition of the lowest number, and written out a row with no key is NaN.
    fill = "replace finite" if fill == "add finite" and dtype == torch.float16 else fill
    has_empty_rows = mask in ("left padding", "window", "documents")
    fill = "replace finite" if source == "written out" and fill == "replace" and has_empty_rows else fill
    score = "plain" if source == "library" else pick(list(SCORES))
    return Case(
        *(source, mask, score, fill, pick([1, 2]), pick([(1, 1), (2, 1)] if is_small else [(2, 2), (4, 1), (6, 2)])),
        lengths=(queries, pick([queries, queries, 30, *lengths])),
        sizes=(size, pick([size, size, size, 32])),
        dtype=dtype,
        layout=pick(["heads inside", "contiguous", "sliced", "misaligned"]),
        is_dynamic=pick([False, False, True]),
        has_nan_keys=mask == "right padding" and fill == "replace" and score == "plain",
        seed=seed,
    )


def _matrix(case: Case, heads: int, length: int, size: int, device: str) -> Tensor:
    def noise(*shape: int) -> Tensor:
        return torch.randn(case.batch, *shape, device=device).to(case.dtype)

    if case.layout == "contiguous":
        return noise(heads, length, size)
    spare, first = {"heads inside": (0, 0), "sliced": (24, 8), "misaligned": (8, 3)}[case.layout]
    return noise(length, heads, size + spare)[..., first : first + size].transpose(1, 2)


def arguments(case: Case, device: str) -> list[Tensor]:
    """Queries, keys, values, the table of a learned bias, and the tokens' numbers."""
    torch.manual_seed(case.seed)
    (heads, groups), (queries, keys), (size, value_size) = case.heads, case.lengths, case.sizes
    shapes = (heads, queries, size), (groups, keys, size), (groups, keys, value_size)
    matrices = [_matrix(case, *shape, device) for shape in shapes]
    longest = max(case.lengths)
    ends = torch.randint(1, longest, (case.batch, 2, 1), device=device)
    tokens = (torch.arange(longest, device=device) >= ends).sum(1)
    if case.has_nan_keys:
        matrices[1].masked_fill_(tokens[:, None, :keys, None] == 2, math.nan)
    table = torch.randn(heads, 16, device=device).requires_grad_(case.score == "learned")
    return [*(matrix.requires_grad_() for matrix in matrices), table, tokens]


def _positions(query: Tensor, key: Tensor) -> list[Tensor]:
    sizes = (*query.shape[:3], key.shape[2])
    return [torch.arange(size, device=query.device).view(-1, *[1] * (3 - dim)) for dim, size in enumerate(sizes)]


def _repeated(shared: Tensor, like: Tensor) -> Tensor:
    return shared.repeat_interleave(int(like.shape[1] // shared.shape[1]), 1)


def _masked(case: Case, scores: Tensor, kept: Tensor) -> Tensor:
    lowest = -65504 if case.fill == "add -65504" else torch.finfo(case.dtype).min
    if case.fill.startswith("add"):
        return scores + (1 - kept.to(scores.dtype)) * lowest
    return scores.masked_fill(~kept, -math.inf if case.fill == "replace" else lowest)


def _written_out(case: Case, query: Tensor, key: Tensor, table: Tensor, tokens: Tensor) -> Tensor:
    b, h, q, k = _positions(query, key)
    scores = query @ _repeated(key, query).transpose(2, 3) * case.sizes[0] ** -0.5
    return _masked(case, SCORES[case.score](scores, h, q, k, table), MASKS[case.mask](b, q, k, tokens))


def function(case: Case) -> Callable[..., tuple[Tensor, ...]]:
    def library(query: Tensor, key: Tensor, value: Tensor, table: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        b, _, q, k = _positions(query, key)
        kept = MASKS[case.mask](b, q, k, tokens)
        mask = kept if case.fill == "replace" else torch.where(kept, 0, torch.finfo(case.dtype).min).to(case.dtype)
        return (F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True),)

    def written_out(query: Tensor, key: Tensor, value: Tensor, table: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        weights = _written_out(case, query, key, table, tokens).softmax(-1, dtype=torch.float32)
        return (weights.to(value.dtype) @ _repeated(value, query),)

    def flex(query: Tensor, key: Tensor, value: Tensor, table: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        counts = torch.ones(1, 1, 1, dtype=torch.int32, device=query.device)
        blocks = BlockMask.from_kv_blocks(
            *(counts, counts[None] - 1),
            BLOCK_SIZE=1 << 20,
            mask_mod=lambda b, h, q, k: MASKS[case.mask](b, q, k, tokens),
            seq_lengths=(query.shape[2], key.shape[2]),
        )
        score_mod = lambda s, b, h, q, k: SCORES[case.score](s, h, q, k, table)  # noqa: E731
        output, log_sum_exp = flex_attention(query, key, value, score_mod, blocks, enable_gqa=True, return_lse=True)
        return output, log_sum_exp.clamp(min=-1e4)

    return {"library": library, "written out": written_out, "flex": flex}[case.source]


def reference(case: Case, query: Tensor, key: Tensor, value: Tensor, table: Tensor, tokens: Tensor) -> list[Tensor]:
    """In float64, where a row with no key gives zeros."""
    query, key, value, table = (tensor.double() for tensor in (query, key, value, table))
    scores = _written_out(case, query, key, table, tokens)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    output = scores.softmax(-1).masked_fill(is_empty, 0) @ _repeated(value, query)
    return [output, scores.logsumexp(-1).masked_fill(is_empty[..., 0], -1e4)][: 1 + (case.source == "flex")]


def _as_eager_defines_it(case: Case, args: list[Tensor]) -> Case:
    """`flex_attention` always replaces scores. The library adds a float mask, and may add a boolean one as -65504."""
    if case.source == "written out":
        return case
    if case.source == "flex":
        return replace(case, fill="replace")
    if case.fill != "replace":
        return replace(case, fill="add finite")
    query, key, value = (arg.nan_to_num() for arg in args[:3])
    nothing = query.new_zeros(case.lengths, dtype=torch.bool)
    sees_keys = F.scaled_dot_product_attention(query, key, value, nothing, enable_gqa=True).any()
    return replace(case, fill="add -65504") if sees_keys else case


def check(case: Case, device: str) -> None:
    args = arguments(case, device)
    wanted = [arg for arg in args if arg.requires_grad]
    torch.compiler.reset()
    # Without the `attention` rewrite, the library does not get the masks that happen to be causal or all true.
    backend = partial(compile_graph, options=Options(without=("attention",)))
    compiled = torch.compile(function(case), backend=backend, fullgraph=True, dynamic=case.is_dynamic)
    with trace.recording() as launches:
        outputs = compiled(*args)
        tangents = [torch.randn_like(output) for output in outputs]
        actual = [*outputs, *torch.autograd.grad(outputs, wanted, tangents)]
    tiled, blocked = ("forward", "backward_queries", "backward_keys"), ("forward_block", "backward_keys_block")
    for name in blocked if case.dtype == torch.float32 else tiled:
        assert f"fusecut_attention_{name}" in launches, f"{case}: no {name} kernel ran"
    exact = reference(_as_eager_defines_it(case, args), *args)
    expected = [*exact, *torch.autograd.grad(exact, wanted, [tangent.double() for tangent in tangents])]
    names = [*("output", "log-sum-exp")[: len(outputs)], "query", "key", "value", "table"]
    for name, ours, theirs in zip(names, actual, expected):
        known = ~theirs.isnan()  # eager lets a dropped key's NaN into some gradients, where a skipped tile does not
        error, size = (torch.where(known, each, 0).norm().item() for each in (ours - theirs, theirs))
        assert error <= _TOLERANCES[case.dtype] * (size + 2), f"{case}: {name} is off by {error:.3g} in {size:.3g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options, failures = parser.parse_args(), 0
    for seed in range(options.first, options.first + options.count):
        try:
            check(random_case(seed, is_small=False), "cuda")
        except AssertionError as failure:
            print(failure, flush=True)
            failures += 1
    print(f"{failures} of {options.count} failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
