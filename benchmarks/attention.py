"""`flex_attention`, forward and backward in bf16: the profiler's time for all the kernels of a call.

The block mask is made beforehand and is not timed. fusecut does not use it, and its time includes marking the tiles.
`eager` is cuDNN, for the plain causal variants.
"""

import math
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks import harness
from benchmarks.check import relative_error, verdict
from benchmarks.contenders import Contender
from benchmarks.measure import gpu_kernels, profile_table, warm_up
from benchmarks.report import print_table
from benchmarks.results import Result
from benchmarks.worker import Measure

TOLERANCE = 1e-2


class Variant(NamedTuple):
    # Batch, length, heads, groups and the size of a head.
    shape: tuple[int, int, int, int, int]
    window: int = 1 << 30
    documents: tuple[int, ...] = ()
    prefix: int = 0
    is_padded: bool = False
    score: str = "plain"


VARIANTS = {
    "causal-64": Variant((2, 2048, 32, 8, 64)),
    "causal-128": Variant((2, 4096, 32, 8, 128)),
    "window-64": Variant((1, 8192, 9, 3, 64), window=1024),
    "window-256": Variant((2, 2048, 4, 1, 256), window=512),
    "documents-64": Variant((2, 4096, 9, 3, 64), documents=(512,) * 8),
    "documents-128": Variant((2, 4096, 32, 8, 128), documents=(3000, 96, 200, 300, 100, 250, 150)),
    "padding-64": Variant((8, 1000, 9, 3, 64), is_padded=True),
    "prefix-128": Variant((4, 2048, 16, 16, 128), prefix=600),
    "soft-cap-128": Variant((2, 4096, 32, 8, 128), window=1024, score="soft cap"),
    "alibi-64": Variant((4, 2048, 16, 16, 64), score="alibi"),
    "learned-bias-64": Variant((4, 1024, 16, 16, 64), score="learned"),
}


class Problem(NamedTuple):
    inputs: list[Tensor]
    score_mod: Callable[..., Tensor]
    mask_mod: Callable[..., Tensor]


def problem(variant: Variant) -> Problem:
    batch, length, heads, groups, size = variant.shape
    with torch.device("cuda"):
        inputs = [torch.randn(batch, length, n, size).bfloat16().transpose(1, 2) for n in (heads, groups, groups)]
        inputs += [torch.randn(heads, length, length).bfloat16()] if variant.score == "learned" else []
        documents = torch.repeat_interleave(torch.tensor(variant.documents or [length]))
        ends = (torch.linspace(0.25, 1, batch) * length).long()
        slopes = torch.exp2(-8 * torch.arange(1, heads + 1) / heads)

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        kept = (q >= k) | (k < variant.prefix) if variant.prefix else q >= k
        kept = kept & (q - k < variant.window) if variant.window < length else kept
        kept = kept & (documents[q] == documents[k]) if variant.documents else kept
        return kept & (k < ends[b]) if variant.is_padded else kept

    score_mods = {
        "plain": lambda s, b, h, q, k: s,
        "soft cap": lambda s, b, h, q, k: (s / 50).tanh() * 50,
        "alibi": lambda s, b, h, q, k: s + slopes[h] * (k - q),
        "learned": lambda s, b, h, q, k: s + inputs[3][h, q, k],
    }
    return Problem([each.requires_grad_() for each in inputs], score_mods[variant.score], mask_mod)


def _first_group(given: Problem) -> Tensor:
    """The result for the first row of the batch and the first group of heads, in float32."""
    query, key, value = given.inputs[:3]
    query, key, value = query[:1, : query.shape[1] // key.shape[1]].float(), key[:1, :1].float(), value[:1, :1].float()
    scores = query @ key.mT / math.sqrt(query.shape[3])
    index = [torch.arange(n, device="cuda").view(-1, *[1] * (3 - dim)) for dim, n in enumerate(scores.shape)]
    return given.score_mod(scores, *index).masked_fill(~given.mask_mod(*index), -math.inf).softmax(-1) @ value


def _cudnn(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def applies(case: str, contender: Contender) -> bool:
    return contender.name != "eager" or case.startswith("causal")


def prepare(case: str, contender: Contender, args: Namespace) -> Measure:
    torch.manual_seed(0)
    variant = VARIANTS[case]
    given, (batch, length, heads, groups, _) = problem(variant), variant.shape
    blocks = create_block_mask(given.mask_mod, batch if variant.is_padded else None, None, length, length, "cuda")
    torch.compiler.config.recompile_limit = len(VARIANTS)
    attend = contender.compile(lambda q, k, v: flex_attention(q, k, v, given.score_mod, blocks, enable_gqa=True))
    attend = _cudnn if contender.name == "eager" else attend
    tangent = torch.randn_like(given.inputs[0])

    def call() -> tuple[Tensor, ...]:
        with torch._dynamo.config.patch(automatic_dynamic_shapes=False):
            output = attend(*given.inputs[:3])
        return output, *torch.autograd.grad(output, given.inputs, tangent)

    def measure() -> Result:
        warm_up(call)
        output, shared = _first_group(given), heads // groups
        expected = output, *torch.autograd.grad(output, given.inputs[:3], tangent[:1, :shared].float())
        parts = zip(call(), expected, (shared, shared, 1, 1))
        errors = [relative_error([ours[:1, :n].float()], [theirs[:1, :n].float()]) for ours, theirs, n in parts]
        seconds = sum(kernel.seconds for kernel in gpu_kernels(call, calls=10))
        result = verdict(*((error, TOLERANCE) for error in errors))
        return result | {"time_us": seconds * 1e6, "profile": profile_table(call)}

    call()
    return measure


def main() -> int:
    # Without CUDA graphs, whose copies of the inputs and results a whole model would not pay for.
    args = harness.argument_parser(__doc__, VARIANTS, "eager,inductor,fusecut:cuda_graphs=False").parse_args()
    results = harness.run("attention", prepare, args, applies=applies)
    print_table("Forward and backward", results, "time_us", [])
    return harness.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
