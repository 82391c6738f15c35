"""Random training scripts, with CUDA graphs and without.

They mix forward, backward, checkpoints and updates with hooks, streams, frozen weights, the libraries' flags, the
allocator's settings and a cap on memory.
"""

from __future__ import annotations

import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fusecut
from fusecut.dialects.target import tuned
from fusecut.runtime.graphs import timing
from sweeps import compare, runner
from sweeps.runner import FAILED, Result

REPLAYED, PLAIN = "replayed", "never replayed"
_WIDTH = 64
_KINDS = ("pointwise", "attention", "convolution", "gated", "noting")
_ALLOCATOR_SETTINGS = ("expandable_segments:True", "max_split_size_mb:21", "roundup_power2_divisions:4")
# About two milliseconds, which is longer than the host takes to reach the next replay.
_DELAY_CYCLES = 4_000_000
# It lifts the gradients' norms well above the floor of the comparison.
_LOSS_SCALE = 1024


class _Noted(torch.autograd.Function):
    """Its backward writes a buffer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, total: Tensor) -> Tensor:
        ctx.total = total
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.total.add_(gradient.abs().mean((0, 1)))
        return gradient, None


class Network(nn.Module):
    """Returns a loss, a tensor that backward also reads, and a view of that."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind, self.scale = kind, nn.Parameter(torch.rand(_WIDTH) + 0.5)
        self.first, self.last = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.convolution, self.norm = nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32)
        self.total = nn.Buffer(torch.zeros(_WIDTH))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        if self.kind == "pointwise":  # it saves only its arguments and results
            hidden = (x * self.scale).tanh()
            return (hidden * self.scale).mean(), hidden, hidden[:, 1:]
        parts = self.first(x).chunk(3, -1)
        if self.kind == "attention":
            heads = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in parts)
            hidden = F.scaled_dot_product_attention(*heads, dropout_p=0.25).transpose(1, 2).flatten(2)
        elif self.kind == "convolution":
            hidden = self.norm(self.convolution(parts[0].unflatten(-1, (8, 8)))).flatten(2) + parts[1]
        elif self.kind == "noting":
            hidden = _Noted.apply(parts[0].tanh(), self.total) * parts[1]
        else:
            hidden = F.dropout(F.silu(parts[0]) * parts[1], 0.25) + F.layer_norm(parts[2], (_WIDTH,), self.scale)
        logits = self.last(hidden)
        return logits.sin().mean(), logits, logits[:, 1:]


# What backward says of a saved tensor that was written, and of a checkpoint whose weights were frozen or thawed since.
_EXPECTED = ("inplace", "torch.utils.checkpoint: ")


class Run:
    """Plays actions on one model, and keeps all that they give. Each public method is an action."""

    def __init__(self, seed: int, device: str, cuda_graphs: bool, undo: ExitStack) -> None:
        torch.manual_seed(seed)
        self.random, self.device, self.undo = random.Random(seed), device, undo
        self.model = Network(self.random.choice(_KINDS)).to(device)
        self.compiled = fusecut.compile(self.model, dynamic=self.random.random() < 0.2, cuda_graphs=cuda_graphs)
        self.dtype = self.random.choice([None, None, torch.bfloat16])
        self.inputs_train = self.random.random() < 0.5
        self.drops_gradients = self.random.random() < 0.5
        self.pending: list[tuple[Tensor, tuple[Tensor, ...]]] = []
        self.seen: list[Any] = []
        self.side = torch.cuda.Stream() if device == "cuda" else None
        self.nodes: list[Any] = []  # autograd drops one, with its hooks, unless it is held
        self.batch = 2

    def forward(self, run: Callable[[Tensor], Any] | None = None) -> None:
        x = torch.randn(self.batch, 32, _WIDTH, device=self.device, requires_grad=self.inputs_train)
        with torch.autocast(self.device, self.dtype, self.dtype is not None):
            self.pending.append((x, outputs := (run or self.compiled)(x)))
        self.seen += [output.detach() for output in outputs]

    def backward(self, retain: bool = False, used: int = 1, newest: bool = False) -> None:
        if not self.pending:
            self.forward()
        position = -1 if newest else self.random.randrange(len(self.pending))
        x, outputs = self.pending[position] if retain else self.pending.pop(position)
        losses = [(output.float() + 1).sin().mean() * _LOSS_SCALE for output in outputs[:used]]
        try:
            torch.autograd.backward([loss for loss in losses if loss.requires_grad], retain_graph=retain)
        except RuntimeError as error:
            if not (cause := next((each for each in _EXPECTED if each in str(error)), None)):
                raise
            self.seen.append(cause)
        self.seen += [x.grad, *(weight.grad is None or weight.grad.clone() for weight in self.model.parameters())]

    def steps(self) -> None:
        """Enough plain steps for a capture and a replay."""
        for _ in range(5):
            if self.drops_gradients:
                self.model.zero_grad()
            self.forward()
            self.backward(newest=True)
            torch.get_device_module(self.device).synchronize()

    def steps_of_several_calls(self) -> None:
        calls = self.random.choice([2, 3])
        for _ in range(5):
            for _ in range(calls):
                self.forward()
            for _ in range(calls):
                self.backward(newest=True)
            torch.get_device_module(self.device).synchronize()

    def forward_in_a_checkpoint(self) -> None:
        self.forward(partial(checkpoint, self.compiled, use_reentrant=False))

    def steps_of_two_calls_in_a_checkpoint(self) -> None:
        def both(x: Tensor) -> Any:
            return self.compiled(self.compiled(x)[1].float())

        for _ in range(5):
            self.forward(partial(checkpoint, both, use_reentrant=False))
            self.backward(newest=True)

    def step_in_a_reentrant_checkpoint(self) -> None:
        self.forward(lambda x: checkpoint(self.compiled, x.requires_grad_(), use_reentrant=True))
        self.backward(newest=True)

    def steps_without_waiting(self) -> None:
        """The gradients leave on another stream, as when they are offloaded."""
        for _ in range(4):
            self.forward()
            self.backward(newest=True)
            for weight in self.model.parameters():
                self._take_gradient(weight)

    def _send(self, gradient: Tensor | None) -> None:
        if gradient is None or self.side is None:
            self.seen.append(None if gradient is None else gradient.clone())
            return
        self.seen.append(copy := torch.empty_like(gradient))
        is_done = self.side.query()
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            torch.cuda._sleep(_DELAY_CYCLES * is_done)
            copy.copy_(gradient)
        gradient.record_stream(self.side)

    def _send_and_replace(self, gradient: Tensor | None) -> Tensor | None:
        """Autograd might take it for the `.grad`, and add to it while it is still on its way."""
        self._send(gradient)
        return None if gradient is None else gradient.clone()

    def _take_gradient(self, weight: Tensor) -> None:
        self._send(weight.grad)
        weight.grad = None

    def add_a_hook(self) -> None:
        weight = self.model.scale if self.model.kind == "pointwise" else self.model.last.weight
        if weight.requires_grad:
            self.nodes.append(node := torch.autograd.graph.get_gradient_edge(weight).node)
            register, hook = self.random.choice(
                [
                    (weight.register_hook, self._send_and_replace),
                    (weight.register_post_accumulate_grad_hook, self._take_gradient),
                    (node.register_prehook, lambda given: (self._send_and_replace(given[0]),)),
                    (node.register_hook, lambda *_: self._take_gradient(weight)),
                ]
            )
            self.undo.callback(register(hook).remove)

    def freeze_or_thaw(self) -> None:
        weight = self.model.scale if self.model.kind == "pointwise" else self.model.first.weight
        weight.requires_grad_(not weight.requires_grad)

    def backward_and_retain(self) -> None:
        self.backward(retain=True)

    def backward_from_two_outputs(self) -> None:
        self.backward(used=2)

    def drop_outputs(self) -> None:
        self.pending.clear()

    def evaluate(self) -> None:
        with torch.no_grad():
            for _ in range(5):
                self.forward()
                self.pending.pop()

    def forward_with_hooks(self) -> None:
        with torch.autograd.graph.save_on_cpu():
            self.forward()

    def update_weights(self) -> None:
        with torch.no_grad():
            for weight in self.model.parameters():
                weight.mul_(0.9)
        self.model.zero_grad()

    def keep_gradients(self) -> None:
        self.seen += [weight.grad for weight in self.model.parameters()]
        self.model.zero_grad()

    def move_weights(self) -> None:
        for weight in self.model.parameters():
            weight.data = weight.data * 1.1

    def write_an_input(self) -> None:
        self.forward()
        self.pending[-1][0].detach().mul_(0.5)

    def write_an_output(self) -> None:
        self.forward()
        self.pending[-1][1][1].detach().mul_(0.5)

    def write_through_data(self) -> None:
        """No version counter shows it."""
        self.forward()
        x, outputs = self.pending[-1]
        self.random.choice([x, outputs[1]]).data.mul_(0.5)
        self.backward(newest=True)

    def change_a_flag(self) -> None:
        # Dynamo guards cuBLAS's TF32 flag, but not these. PyTorch's test helpers lock their public setters.
        name = self.random.choice(["benchmark", "deterministic", "allow_tf32", "enabled"][: 3 + (self.dtype is None)])
        was_on, switch = getattr(torch._C, f"_get_cudnn_{name}")(), getattr(torch._C, f"_set_cudnn_{name}")
        self.undo.callback(switch, was_on)
        switch(not was_on)

    def change_size(self) -> None:
        self.batch = 5 - self.batch

    def change_stream(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
            self.undo.callback(torch.cuda.set_stream, torch.cuda.current_stream())
            is_default = torch.cuda.current_stream() == torch.cuda.default_stream()
            torch.cuda.set_stream(torch.cuda.Stream() if is_default else torch.cuda.default_stream())

    def free_workspaces(self) -> None:
        """As Inductor does. Whoever gets that memory next must keep it."""
        if self.device == "cuda":
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
        self.seen.append(torch.zeros(1 << 20, device=self.device))

    def change_the_allocator(self) -> None:
        setting = self.random.choice(_ALLOCATOR_SETTINGS)
        if self.device == "cuda":
            self.undo.callback(torch._C._accelerator_setAllocatorSettings, "expandable_segments:False")
            torch._C._accelerator_setAllocatorSettings(setting)

    def cap_memory(self) -> None:
        """With a peak that leaves room for a pool, or none."""
        peak = self.random.choice([64, 448]) << 20
        if self.device == "cuda":
            self.undo.callback(torch.cuda.reset_peak_memory_stats)
            self.undo.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
            torch.cuda.empty_cache()
            cap = torch.cuda.memory_reserved() + (512 << 20)
            torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.get_device_properties().total_memory)
            torch.empty(peak, dtype=torch.uint8, device="cuda")

    def run_out_of_memory(self) -> None:
        with suppress(torch.OutOfMemoryError):
            torch.empty((self.device == "cuda") << 50, device=self.device)

    def draw(self) -> None:
        self.seen.append(torch.rand(8, device=self.device))


_WEIGHTS = {Run.forward: 6, Run.backward: 5, Run.steps: 3, Run.backward_and_retain: 3, Run.update_weights: 2}
_WEIGHTS |= {Run.steps_of_several_calls: 3, Run.add_a_hook: 2, Run.steps_without_waiting: 2}
_ACTIONS = [action for name, action in vars(Run).items() if not name.startswith("_")]


def generate(seed: int) -> list[Callable[[Run], None]]:
    chosen = random.Random(seed).choices(_ACTIONS, [_WEIGHTS.get(action, 1) for action in _ACTIONS], k=16)
    return [Run.steps, *chosen, Run.steps]


@contextmanager
def _counting_replays() -> Iterator[mock.Mock]:
    """In the block every graph is worth capturing, and every activation worth redirecting."""
    with (
        mock.patch.object(timing, "favour_a_graph", lambda *args: True),
        tuned(min_redirected_bytes=4096, min_redirected_argument_bytes=0),
        mock.patch.object(
            torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
        ) as replay,
    ):
        yield replay


def _played(seed: int, device: str, cuda_graphs: bool) -> list[Any]:
    torch.compiler.reset()
    with ExitStack() as undo:
        run = Run(seed, device, cuda_graphs, undo)
        for action in generate(seed):
            action(run)
        torch.get_device_module(device).synchronize()
    return [*run.seen, *run.model.buffers()]


def check(seed: int, device: str) -> Result:
    plain = _played(seed, device, cuda_graphs=False)
    with _counting_replays() as replay:
        replayed = _played(seed, device, cuda_graphs=True)
    compare.require_equal("the number of results and errors", len(replayed), len(plain))
    # Both run the same kernels, of which only attention's and a convolution's backward may add in another order.
    tolerance = 1e-2 if any(getattr(each, "dtype", None) == torch.bfloat16 for each in plain) else 1e-5
    for number, (ours, theirs) in enumerate(zip(replayed, plain)):
        if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor):
            compare.require_equal(f"result {number}", repr(ours), repr(theirs))
        elif not (distance := (ours - theirs).float().norm()) <= tolerance * (theirs.float().norm() + 1):
            raise compare.Mismatch(
                f"result {number} is off by {distance:.3g}, of a norm of {theirs.float().norm():.3g}"
            )
    return {"case": seed, "status": REPLAYED if replay.called else PLAIN}


def sweep(device: str, seeds: Sequence[int]) -> list[Result]:
    results = []
    for seed in seeds:
        try:
            results.append(check(seed, device))
        except Exception as error:
            actions = " ".join(action.__name__ for action in generate(seed))
            results.append({"case": seed, "status": FAILED, "detail": f"{error!r:.300} after {actions}"})
    return results


def main() -> int:
    parser = runner.parser(__doc__)
    parser.set_defaults(device="cuda")
    parser.add_argument("--seeds", default="0:200", help="a range, as start:stop")
    args = parser.parse_args()
    seeds = range(*map(int, args.seeds.split(":")))
    results = runner.run(partial(sweep, args.device), seeds, 1, args)
    print(f"{len(results)} of {len(seeds)} programs ran on {args.device}:", dict(Counter(r["status"] for r in results)))
    return int(any(result["status"] == FAILED for result in results))


if __name__ == "__main__":
    sys.exit(main())
