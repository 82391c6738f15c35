"""Fine-tune distilgpt2 twice, in eager PyTorch and with fusecut, and compare loss, step time and memory."""

import argparse
import copy
import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
import torch
import transformers
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile
from tqdm import tqdm

import fusecut

MODEL = "distilbert/distilgpt2"
# Without dropout the two runs compute the same thing, so their losses can be compared step by step.
SETTINGS = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False}
# Steps, sequences in a batch, and tokens in a sequence.
SIZES = {"cuda": (100, 8, 512), "cpu": (12, 2, 128)}


@dataclass(frozen=True)
class Run:
    losses: list[float]
    seconds: list[float]
    peak_bytes: int


def hub_is_reachable() -> bool:
    """Ask once, where a download would retry for minutes."""
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(MODEL, "config.json"), timeout=5)
    except Exception:  # the types depend on which HTTP library this version of the hub client uses
        return False
    return True


def load(text: str) -> tuple[nn.Module, Tensor]:
    """The model, and the text as its tokens."""
    offline = not hub_is_reachable()
    try:
        model = transformers.GPT2LMHeadModel.from_pretrained(MODEL, local_files_only=offline, **SETTINGS)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, local_files_only=offline)
    except OSError:
        print(f"Cannot download {MODEL} (no network?): building it from its config, with bytes as tokens.")
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, **SETTINGS))
        return model, torch.tensor(list(text.encode()))
    return model, torch.tensor(tokenizer(text, verbose=False).input_ids)


def cpu_peak_bytes(step: Callable[[], object]) -> int:
    """The most tensor memory that one call holds at a time, beyond what was allocated before it."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


def train(name: str, model: nn.Module, batches: list[Tensor], device: str) -> Run:
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    def step(tokens: Tensor) -> float:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    losses, seconds = [], []
    for tokens in (progress := tqdm(batches, desc=f"{name:8}", unit="step")):
        start = time.perf_counter()
        losses.append(step(tokens))
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}")
    gc.collect()
    if device == "cuda":
        # What a CUDA graph holds is reserved but not allocated, so the reserved size is the fair one.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        step(batches[0])
        return Run(losses, seconds, torch.cuda.max_memory_reserved())
    state = [tensor for tensors in optimizer.state.values() for tensor in tensors.values()]
    resident = sum(tensor.nbytes for tensor in (*model.parameters(), *state))
    return Run(losses, seconds, resident + cpu_peak_bytes(lambda: step(batches[0])))


def print_comparison(runs: dict[str, Run]) -> None:
    rows: dict[str, Callable[[Run], str]] = {
        "first batch's loss": lambda run: f"{run.losses[0]:.4f}",
        "same, at the end": lambda run: f"{run.losses[-1]:.4f}",
        "first step (s)": lambda run: f"{run.seconds[0]:.1f}",
        "median step (ms)": lambda run: f"{statistics.median(run.seconds[1:]) * 1e3:.1f}",
        "peak memory (MiB)": lambda run: f"{run.peak_bytes / 2**20:.0f}",
    }
    print(f"\n{'':20}" + "".join(f"{name:>10}" for name in runs))
    for label, cell in rows.items():
        print(f"{label:20}" + "".join(f"{cell(run):>10}" for run in runs.values()))
    print("fusecut's first step compiles. Memory includes weights, gradients and optimizer state.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text to train on (Python's documentation)")
    parser.add_argument("--device", choices=SIZES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, help=f"({SIZES['cuda'][0]} on a GPU, {SIZES['cpu'][0]} on a CPU)")
    args = parser.parse_args()
    default_steps, rows, length = SIZES[args.device]
    steps = default_steps if args.steps is None else args.steps
    if steps < 2:
        parser.error("--steps must be at least 2, since the first step compiles")
    try:
        text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    initial, tokens = load(text)
    # transformers' default, spelled out: its warning about the missing name would end the graph before the loss.
    initial.loss_type = "ForCausalLM"
    if len(tokens) < length:
        parser.error(f"the text has {len(tokens)} tokens, and a sequence needs {length}")
    starts = torch.randint(len(tokens) - length + 1, (steps, rows, 1))
    # Batches differ by more than a short run gains, so the last step returns to the first batch.
    starts[-1] = starts[0]
    batches = [tokens[start + torch.arange(length)].to(args.device) for start in starts]
    print(f"{steps} steps of {rows} x {length} tokens on {args.device}, from a text of {len(tokens):,} tokens")

    def fresh_model() -> nn.Module:
        gc.collect()
        return copy.deepcopy(initial).to(args.device).train()

    eager = train("eager", fresh_model(), batches, args.device)
    compiled = train("fusecut", fusecut.compile(fresh_model()), batches, args.device)
    print_comparison({"eager": eager, "fusecut": compiled})


if __name__ == "__main__":
    main()
