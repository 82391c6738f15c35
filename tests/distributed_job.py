"""What each rank of tests/test_distributed.py runs. It writes a file for each case that passes."""

import os
import sys
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fusecut
from fusecut.dialects.target import tuned
from sweeps.forcing import skipping_dead_rows
from tests.support import observing

# Each block fills more than one of DDP's smallest buckets, of 1 MiB.
WIDTH = 320


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.heads, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = self.heads(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
        mixed = F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2)
        return x + F.gelu(self.out(mixed))


def new_model(device):
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block()).to(device)


def train(model, device, accumulating=nullcontext, is_own=True, rows=None):
    """Where each rank has its own data, the losses after the first step depend on the other ranks' gradients."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False), []
    generator = torch.Generator().manual_seed(dist.get_rank() * is_own)
    for _ in range(3):
        for context in (accumulating, nullcontext):
            x, wanted = torch.randn(2, 4, 8, WIDTH, generator=generator).to(device)
            with context():
                losses.append(F.mse_loss(model(x)[:, :rows], wanted[:, :rows]))
                losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


def ddp(device):
    # Dynamo splits the graph at the buckets, and compiles the pieces on fake tensors.
    eager, ours = (DistributedDataParallel(new_model(device), bucket_cap_mb=1) for _ in range(2))
    with observing() as observed, tuned(min_added_gradient_bytes=0):
        losses = train(fusecut.compile(ours), device, ours.no_sync)
    assert any("gradients" in node.attrs for node in observed.nodes())
    torch.testing.assert_close(losses, train(eager, device, eager.no_sync))
    assert len(observed.record.graphs) > 1 and observed.launches and not observed.record.reasons


def dead_rows(device):
    """Only the first rank has any."""
    for wrap in (partial(DistributedDataParallel, bucket_cap_mb=1), fully_shard):
        torch.compiler.reset()
        eager, ours, rows = new_model(device), new_model(device), None if dist.get_rank() else 3
        with observing() as observed, skipping_dead_rows(), tuned(min_skipped_share=0.05):
            for block in ours:
                block.compile(backend="fusecut")
            losses = train(wrap(ours), device, rows=rows)
        torch.testing.assert_close(losses, train(wrap(eager), device, rows=rows))
        assert ("live-rows" in observed.launches) == bool(rows)


def fsdp2(device):
    def sharded(compiles):
        model = new_model(device)
        for number, block in enumerate(model):
            model[number] = fully_shard(fusecut.compile(block) if compiles == "blocks" else block, mesh=mesh)
        fully_shard(model, mesh=mesh)
        return fusecut.compile(model) if compiles == "model" else model

    mesh = init_device_mesh(device, (dist.get_world_size(),))
    expected = train(eager := sharded(None), device)
    for compiles in ("model", "blocks"):
        torch.compiler.reset()
        with observing() as observed:
            torch.testing.assert_close(train(ours := sharded(compiles), device), expected)
        assert observed.launches and not observed.record.reasons
        torch.testing.assert_close(*({k: v.full_tensor() for k, v in m.state_dict().items()} for m in (ours, eager)))
        whole = StateDictOptions(full_state_dict=True)
        zeros = {name: each * 0 for name, each in get_model_state_dict(eager, options=whole).items()}
        set_model_state_dict(ours, dict(zeros), options=whole)
        torch.testing.assert_close(get_model_state_dict(ours, options=whole), zeros)


def collectives_in_order(device):
    """The ranks compile different graphs, and read the results in opposite orders."""
    group, is_first = dist.group.WORLD, dist.get_rank() == 0

    def fn(x):
        large = collectives.all_reduce(x.sin().repeat(64), "sum", group)
        collectives.all_reduce(x * 3, "min", group).sum()
        small, again = (collectives.all_reduce(x.cos(), "max", group) for _ in range(2))
        dist.all_reduce(written := x + 1)
        results = [large.exp().sum(), small * 2, again - 1, written.tanh()]
        return results if is_first else [(small * 2).relu(), *reversed(results)]

    x = torch.arange(8.0, device=device) + dist.get_rank()
    with observing() as observed:
        torch.testing.assert_close(fusecut.compile(fn, fullgraph=True)(x), fn(x))
    sizes = [node.operands[0].layout.numel for node in observed.nodes() if "all_reduce" in node.name]
    assert sizes == [512, 8, 8, 8, 8], sizes


class LlamaBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        for name in ("q", "k", "v", "o", "gate", "up", "down"):
            self.add_module(name, nn.Linear(WIDTH, WIDTH, bias=False))

    def forward(self, x):
        normed = self.first(x)
        q, k, v = (linear(normed).unflatten(-1, (-1, 40)).transpose(1, 2) for linear in (self.q, self.k, self.v))
        x = x + self.o(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        normed = self.second(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def tensor_parallel(device, by_sequence=False, with_fsdp=False):
    """With `by_sequence`, each rank's batch is its part of the sequence."""
    ranks = dist.get_world_size()
    mesh = init_device_mesh(device, (1, ranks), mesh_dim_names=("data", "tensor"))
    layout = Shard(1) if by_sequence else Replicate()
    plan = {name: ColwiseParallel(input_layouts=layout) for name in ("q", "k", "v", "gate", "up")}
    plan |= {name: RowwiseParallel(output_layouts=layout) for name in ("o", "down")}
    plan |= {name: SequenceParallel(use_local_output=True) for name in ("first", "second") if by_sequence}

    def losses(compile_):
        torch.manual_seed(0)
        model = compile_(parallelize_module(LlamaBlock().to(device), mesh["tensor"], plan))
        return train(fully_shard(model, mesh=mesh["data"]) if with_fsdp else model, device, is_own=by_sequence)

    torch.compiler.reset()
    with observing() as observed:
        torch.testing.assert_close(losses(partial(fusecut.compile, fullgraph=True)), losses(lambda model: model))
    assert observed.launches and not observed.record.reasons
    names = [node.name for node in observed.nodes("backward")]
    overlaps = [first for first, second in pairwise(names) if "c10d" in first and "wait" not in first + second]
    assert overlaps or ranks == 1, names


def sequence_parallel(device):
    tensor_parallel(device, by_sequence=True)


def with_fsdp2(device):
    tensor_parallel(device, by_sequence=True, with_fsdp=True)


def pending_input(device):
    """A redistributed tensor is still on its way when the compiled code gets it. Its source must get its gradient."""
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    def gradients(fn):
        found = []
        for rows, as_view in ((4, False), (4, True), (6, True), (10, False), (10, None)):
            x = torch.linspace(0, 1, rows * 8, device=device).view(rows, 8).requires_grad_()
            gathered = DTensor.from_local(x, mesh, [Shard(0)]).redistribute(mesh, [Replicate()], async_op=True)
            local = gathered.to_local().clone() if as_view is None else gathered.to_local()
            local = local.view(-1, 8) if as_view else local
            (fn(local) * local).sum().backward()
            found.append(x.grad)
        return found

    def reads(x):
        return x.sin() * x.shape[0] + 1

    with observing() as observed:
        torch.testing.assert_close(gradients(fusecut.compile(reads, fullgraph=True)), gradients(reads))
    assert observed.launches and not observed.record.reasons


def main(device, folder):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    cases = ddp, fsdp2, dead_rows, collectives_in_order, tensor_parallel, sequence_parallel, with_fsdp2, pending_input
    for case in cases:
        case(device)
        Path(folder, f"{case.__name__}.{dist.get_rank()}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
