"""What the compiler knows about a tensor: sizes, strides, offset, dtype and device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from fusecut.dialects.ir import expr
from fusecut.dialects.ir.expr import Size


def dense_strides(sizes: Sequence[Size], order: Sequence[int] | None = None) -> tuple[Size, ...]:
    """Strides without gaps. `order` lists the dimensions from outermost to innermost."""
    strides: list[Size] = [1] * len(sizes)
    step: Size = 1
    for dim in reversed(order or range(len(sizes))):
        strides[dim] = step
        step = step * (sizes[dim] or 1)
    return tuple(strides)


@dataclass(frozen=True)
class Layout:
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: str = "cpu"
    # For a view: elements from its operand's first element to its own.
    offset: Size = 0
    # Set for a tensor that only PyTorch may touch: sparse, conjugated, or sized by run-time values.
    # It numbers the example tensor, and the sizes are then estimates.
    opaque: int | None = None

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.sizes, self.strides, self.dtype, self.device, self.offset, self.opaque))

    @staticmethod
    def contiguous(sizes: Sequence[Size], dtype: torch.dtype, device: str) -> Layout:
        return Layout(tuple(sizes), dense_strides(sizes), dtype, device)

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def is_cuda(self) -> bool:
        return self.device.startswith("cuda")

    @cached_property
    def numel(self) -> Size:
        return expr.product(self.sizes)

    @cached_property
    def extent(self) -> Size:
        """Elements from the first to just past the last."""
        return 0 if self.numel == 0 else 1 + expr.dot([size - 1 for size in self.sizes], self.strides)

    @cached_property
    def nbytes(self) -> int:
        """Bytes of storage that it spans, at the example sizes."""
        return expr.example(self.extent) * self.dtype.itemsize

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The dimensions from outermost to innermost in memory."""
        return tuple(sorted(range(self.rank), key=lambda dim: -expr.example(self.strides[dim])))

    @cached_property
    def is_dense(self) -> bool:
        return self.addresses_like(self.densified())

    @property
    def is_contiguous(self) -> bool:
        return self.addresses_like(replace(self, strides=dense_strides(self.sizes)))

    @cached_property
    def overlaps_itself(self) -> bool:
        """False only if no two elements can share an address."""
        reach: Size = 0
        for dim in reversed(self.order):
            if self.sizes[dim] != 1:
                if not expr.at_most(reach + 1, self.strides[dim]):
                    return self.numel != 0
                reach += (self.sizes[dim] - 1) * self.strides[dim]
        return False

    @cached_property
    def symbols(self) -> frozenset[str]:
        return expr.symbols(*self.sizes, *self.strides, self.offset)

    def densified(self) -> Layout:
        return replace(self, strides=dense_strides(self.sizes, self.order), offset=0)

    def permuted(self, dims: Sequence[int]) -> Layout:
        """A view with these dimensions, in this order, from the same first element."""
        sizes, strides = (tuple(each[dim] for dim in dims) for each in (self.sizes, self.strides))
        return replace(self, sizes=sizes, strides=strides, offset=0)

    def at(self, offset: Size) -> Layout:
        return self if offset == self.offset else replace(self, offset=offset)

    def addresses_like(self, other: Layout) -> bool:
        """Whether each element lies equally far from the first in both."""
        return (self.sizes, self.dtype, self.device, self.opaque) == (
            other.sizes,
            other.dtype,
            other.device,
            other.opaque,
        ) and all(size == 1 or a == b for size, a, b in zip(self.sizes, self.strides, other.strides))

    def text(self, with_sizes: bool = False) -> str:
        """What an MLIR tensor type does not say. Empty for a static, contiguous CPU tensor."""
        fields = {
            "sizes": (with_sizes or expr.symbols(*self.sizes)) and str(list(self.sizes)),
            "strides": self.strides != dense_strides(self.sizes) and str(list(self.strides)),
            "offset": self.offset,
            "device": self.device != "cpu" and self.device,
            "opaque": self.opaque is not None and str(self.opaque),
        }
        return "; ".join(f"{name}={value}" for name, value in fields.items() if value)

    @staticmethod
    def parse(text: str, sizes: Sequence[Size], dtype: torch.dtype) -> Layout:
        """The inverse of `text`, given what the type says."""
        fields = {
            name.strip(): value.strip() for name, _, value in (f.partition("=") for f in text.split(";") if f.strip())
        }
        if unknown := fields.keys() - {"sizes", "strides", "offset", "device", "opaque"}:
            raise ValueError(f"unknown layout field {min(unknown)!r}")
        sizes = expr.parse_list(fields["sizes"]) if "sizes" in fields else tuple(sizes)
        strides = expr.parse_list(fields["strides"]) if "strides" in fields else dense_strides(sizes)
        if len(strides) != len(sizes):
            raise ValueError(f"{len(strides)} strides for {len(sizes)} sizes")
        opaque = int(fields["opaque"]) if "opaque" in fields else None
        return Layout(sizes, strides, dtype, fields.get("device", "cpu"), expr.parse(fields.get("offset", "0")), opaque)
