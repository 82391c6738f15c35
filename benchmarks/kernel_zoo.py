"""Memory-bound functions that compute in float32 and return their inputs' dtype, with their shapes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

Shape = tuple[int, ...]

EPSILON = 1e-6


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(x.float() + bias.float()).to(x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (functional.silu(gate.float()) * up.float()).to(gate.dtype)


def _inverse_rms(x: Tensor) -> Tensor:
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + EPSILON)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * _inverse_rms(wide) * weight.float()).to(x.dtype)


def rms_norm_backward(x: Tensor, gradient: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    wide, wide_gradient = x.float(), gradient.float()
    scale = _inverse_rms(wide)
    normalized, weighted = wide * scale, wide_gradient * weight.float()
    x_gradient = scale * (weighted - normalized * (weighted * normalized).mean(-1, keepdim=True))
    return x_gradient.to(x.dtype), (wide_gradient * normalized).sum(0).to(x.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x.float(), weight.shape, weight.float(), bias.float()).to(x.dtype)


def softmax(x: Tensor) -> Tensor:
    return x.float().softmax(-1).to(x.dtype)


def logsumexp(x: Tensor) -> Tensor:
    return x.float().logsumexp(-1).to(x.dtype)


def column_sum(x: Tensor) -> Tensor:
    return x.float().sum(0).to(x.dtype)


def sum_of_squares(x: Tensor) -> Tensor:
    return x.float().square().sum().to(x.dtype)


def transpose_add(x: Tensor, y: Tensor) -> Tensor:
    return (x.float() + y.float().t()).to(x.dtype)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    wide = x.float()
    first, second = wide.chunk(2, dim=-1)
    return (wide * cos.float() + torch.cat([-second, first], dim=-1) * sin.float()).to(x.dtype)


def add_relu(x: Tensor, y: Tensor) -> Tensor:
    return (x.float() + y.float()).relu().to(x.dtype)


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., Tensor | tuple[Tensor, ...]]
    # Each input has this many of the shape's trailing dimensions.
    input_ranks: tuple[int, ...]
    gpu_shape: Shape = (16384, 4096)
    cpu_shape: Shape = (4096, 1024)

    def inputs(self, device: str, small: bool) -> list[Tensor]:
        shape, dtype = (self.gpu_shape, torch.bfloat16) if device == "cuda" else (self.cpu_shape, torch.float32)
        if small:
            shape = tuple(min(size, 64) for size in shape)
        return [torch.randn(shape[-rank:], dtype=dtype, device=device) for rank in self.input_ranks]


KERNELS = {
    "bias-gelu": Kernel(bias_gelu, (2, 1)),
    "swiglu": Kernel(swiglu, (2, 2)),
    "rms-norm": Kernel(rms_norm, (2, 1)),
    "rms-norm-backward": Kernel(rms_norm_backward, (2, 2, 1)),
    "layer-norm": Kernel(layer_norm, (2, 1, 1), (16384, 768), (4096, 768)),
    "softmax": Kernel(softmax, (2,), (16384, 2048)),
    "logsumexp": Kernel(logsumexp, (2,), (4096, 50257), (128, 50257)),
    "column-sum": Kernel(column_sum, (2,)),
    "sum-of-squares": Kernel(sum_of_squares, (2,)),
    "transpose-add": Kernel(transpose_add, (2, 2), (8192, 8192), (2048, 2048)),
    "rotary": Kernel(rotary, (4, 2, 2), (8, 32, 2048, 128), (4, 16, 512, 128)),
}
TINY_KERNEL = Kernel(add_relu, (1, 1), (256,), (256,))
