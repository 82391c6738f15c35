"""The one table of facts about the ops that PyTorch's own kernels run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import Any


class Family(Enum):
    MATMUL = auto()
    SCALED_MATMUL = auto()
    CONVOLUTION = auto()
    ATTENTION = auto()
    POOLING = auto()
    SCAN = auto()
    OTHER = auto()


@dataclass(frozen=True)
class LibraryOp:
    family: Family = Family.OTHER
    # It is pure, so it may be merged with an equal op and recomputed.
    is_pure: bool = False
    # It computes the gradient of its family's forward op.
    is_gradient: bool = False
    # It reads only the layout of its second argument, which is forward's input.
    takes_only_a_layout: bool = False
    # Its results take the memory format of its operands.
    follows_memory_format: bool = False
    # It refuses operands that have other strides or another alignment than were traced.
    needs_its_layouts: bool = False
    # On CUDA it sums the query's gradient in float32, in whole tiles of this many rows and columns.
    accumulator_tile: int = 0
    # It makes the host wait for the device, though its tags do not say so.
    waits: bool = False
    # It can read the parts of its first operand's storage that the operand does not cover.
    sees_storage: bool = False
    # Its random numbers come from a state of its own, not from PyTorch's generator.
    has_own_rng: bool = False


def _table() -> dict[str, LibraryOp]:
    """By name, since some ops exist only in some releases. A name without an overload stands for all of them."""
    table: dict[str, LibraryOp] = {}

    def add(names: str, op: LibraryOp, **changes: Any) -> None:
        table.update(dict.fromkeys((f"aten.{name}" for name in names.split()), replace(op, **changes)))

    add(
        "mm.default mm.dtype addmm.default addmm.dtype bmm.default baddbmm.default",
        LibraryOp(Family.MATMUL, is_pure=True),
    )
    add("_scaled_mm.default", LibraryOp(Family.SCALED_MATMUL, is_pure=True, needs_its_layouts=True))
    add("cumsum.default", LibraryOp(Family.SCAN, is_pure=True))

    convolution = LibraryOp(Family.CONVOLUTION, is_pure=True, follows_memory_format=True)
    add("convolution.default", convolution)
    add("convolution_backward.default", convolution, is_gradient=True)

    attention = LibraryOp(Family.ATTENTION, is_pure=True)
    for kernel, tile in (("flash", 1), ("cudnn", 1), ("efficient", 64)):
        add(f"_scaled_dot_product_{kernel}_attention.default", attention)
        add(
            f"_scaled_dot_product_{kernel}_attention_backward.default",
            attention,
            is_gradient=True,
            accumulator_tile=tile,
        )
    add("_scaled_dot_product_flash_attention_for_cpu.default", attention)
    add("_scaled_dot_product_flash_attention_for_cpu_backward.default", attention, is_gradient=True)

    pooling = LibraryOp(Family.POOLING, is_pure=True)
    add("max_pool2d_with_indices.default avg_pool2d.default", pooling, follows_memory_format=True)
    add("_adaptive_avg_pool2d.default", pooling)
    gradient = LibraryOp(Family.POOLING, is_gradient=True, takes_only_a_layout=True)
    add("max_pool2d_with_indices_backward.default avg_pool2d_backward.default", gradient, follows_memory_format=True)
    add("max_pool3d_with_indices_backward.default avg_pool3d_backward.default", gradient)
    add("_adaptive_avg_pool2d_backward.default", gradient)

    add("as_strided as_strided_copy as_strided_scatter", LibraryOp(sees_storage=True))
    add("_cudnn_rnn miopen_rnn lstm gru rnn_relu rnn_tanh", LibraryOp(has_own_rng=True))
    add(
        """isin _linalg_check_errors _linalg_det _linalg_eigh _linalg_eigvals _linalg_slogdet _linalg_solve_ex
        _linalg_svd linalg_cholesky_ex linalg_eig linalg_eigvals linalg_householder_product linalg_inv_ex
        linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_lu_solve
        linalg_matrix_exp linalg_pinv linalg_qr linalg_solve_triangular""",
        LibraryOp(waits=True),
    )
    return table


TABLE = _table()
# The namespaces of the collectives. Every rank must run them in one order.
COLLECTIVES = frozenset(["c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"])


@cache
def about(target: Any) -> LibraryOp:
    """The facts about an overload. One that is not listed gets the cautious defaults."""
    return TABLE.get(str(target)) or TABLE.get(str(getattr(target, "overloadpacket", None))) or LibraryOp()
