"""Seconds until the first step has run, from empty caches and in a second process.

"Dynamo alone" is `backend="eager"`. Each start is a new process, and runs alone. The clock starts after one eager step
and before the compiler is imported. The layers are narrow, since their width changes no compile time.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import peft
import torch
import transformers

Step = Callable[[Callable[[Any], Any]], None]

BACKENDS = ("eager", "fusecut", "inductor")
NARROW = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
DECODER = NARROW | {"num_key_value_heads": 2, "use_cache": False}


def _training(model: Any) -> Step:
    tokens = torch.randint(NARROW["vocab_size"], (2, 64))
    return lambda compile_: compile_(model.train())(input_ids=tokens, labels=tokens).loss.backward()


def _llama(layers: int) -> Any:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER, num_hidden_layers=layers))


def _bert() -> Step:
    return _training(transformers.BertForMaskedLM(transformers.BertConfig(**NARROW, num_hidden_layers=24)))


def _gemma() -> Step:
    config = transformers.Gemma3TextConfig(**DECODER, num_hidden_layers=26, head_dim=32, sliding_window=16)
    return _training(transformers.Gemma3ForCausalLM(config))


def _lora() -> Step:
    return _training(peft.get_peft_model(_llama(16), peft.LoraConfig(r=8, target_modules="all-linear")))


def _adamw() -> Step:
    parameters = [torch.nn.Parameter(torch.randn(64 + 32 * (number % 5), 64)) for number in range(300)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(parameters, foreach=True)
    return lambda compile_: compile_(optimizer.step)()


def _pointwise() -> Step:
    def chain(x: torch.Tensor) -> torch.Tensor:
        for number in range(1000):
            x = x.sin() * 0.9 + number / 1000
        return x

    x = torch.randn(1024)
    return lambda compile_: compile_(chain)(x)


CASES: dict[str, Callable[[], Step]] = {
    "llama": lambda: _training(_llama(32)),
    "bert": _bert,
    "gemma": _gemma,
    "lora": _lora,
    "adamw": _adamw,
    "pointwise": _pointwise,
}


def first_step(case: str, backend: str, device: str, cache: str) -> float:
    os.environ.update(dict.fromkeys(("FUSECUT_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), cache))
    with torch.device(device):
        step = CASES[case]()
    step(lambda fn: fn)
    start = time.perf_counter()
    step(lambda fn: __import__("fusecut").compile(fn) if backend == "fusecut" else torch.compile(fn, backend=backend))
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def cold_and_warm(case: str, backend: str, device: str) -> list[float]:
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds.append(process.submit(first_step, case, backend, device, cache).result())
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--no-inductor", action="store_true", help="skip the contender that takes longest")
    parser.add_argument("--runs", type=int, default=3, help="the contenders take turns, and the least time counts")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    backends = BACKENDS[: 3 - args.no_inductor]
    for case in args.only:
        runs = [{backend: cold_and_warm(case, backend, args.device) for backend in backends} for _ in range(args.runs)]
        alone = min(run["eager"][0] for run in runs)
        print(f"{case}: Dynamo alone {alone:.1f}", flush=True)
        for backend in backends[1:]:
            cold, warm = map(min, zip(*(run[backend] for run in runs)))
            print(
                f"  {backend}: cold {cold:.1f} ({cold / alone:.2f}x), warm {warm:.1f} ({warm / alone:.2f}x)", flush=True
            )
    return 0


if __name__ == "__main__":
    sys.exit(main())
