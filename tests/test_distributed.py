"""DDP, FSDP2, DTensor and collectives under torchrun: two gloo ranks on the CPU, and up to two NCCL ranks on GPUs."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch


def test_trains_as_in_eager(device, tmp_path):
    ranks = min(2, torch.cuda.device_count()) if device == "cuda" else 2
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "tests.distributed_job", device, tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, check=True)
    cases = ("ddp", "fsdp2", "collectives_in_order", "tensor_parallel", "sequence_parallel", "with_fsdp2")
    cases += ("pending_input", "dead_rows")
    assert {file.name for file in tmp_path.iterdir()} == {f"{case}.{rank}" for case in cases for rank in range(ranks)}
