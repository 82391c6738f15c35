"""Compile time of a stack of identical transformer blocks, each a `torch.compiler.nested_compile_region`.

A repeated region is one function, so 24 blocks should take at most twice as long as 2. Each depth runs in a new process
with an empty kernel cache, and its time is that of the first training step less that of the second.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusecut
from benchmarks import harness
from benchmarks.measure import wall_time
from benchmarks.report import print_rows

WIDTH, HEADS, BATCH = 256, 4, (4, 128)
MAX_RATIO = 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + F.dropout(self.out(attended), 0.1)
        return x + F.dropout(self.down(F.gelu(self.up(self.norms[1](x)))), 0.1)


class Region(Block):
    @torch.compiler.nested_compile_region
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)


def compile_seconds(depth: int, as_regions: bool, device: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FUSECUT_CACHE_DIR"] = folder
        x = torch.randn(*BATCH, WIDTH, device=device, requires_grad=True)
        # Importing the compiler and starting the device would add the same to both depths, and flatter the ratio.
        fusecut.compile(lambda x: x.sin() + 1)(x).sum().backward()
        model = nn.Sequential(*((Region if as_regions else Block)() for _ in range(depth))).to(device)
        compiled = fusecut.compile(model, fullgraph=True)
        first, second = (wall_time(lambda: compiled(x).sum().backward()) for _ in range(2))
        return first - second


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--depths", type=harness.positive, nargs=2, default=[2, 24], help="(%(default)s)")
    parser.add_argument("--inlined", action="store_true", help="also time the same blocks without regions")
    args = parser.parse_args()

    rows, ratios = [["blocks", *(f"{depth} deep, s" for depth in args.depths), "ratio"]], []
    for as_regions in (True, False)[: 1 + args.inlined]:
        seconds = []
        for depth in args.depths:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds.append(process.submit(compile_seconds, depth, as_regions, args.device).result())
        ratios.append(seconds[1] / seconds[0])
        rows.append(["regions" if as_regions else "inlined", *(f"{each:.2f}" for each in (*seconds, ratios[-1]))])
    print_rows(rows, text_columns=1)
    return int(ratios[0] > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
