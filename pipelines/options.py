"""What a user may ask of the compiler."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, ClassVar

_UNITS = {"": 1, "b": 1}
_UNITS |= {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)}
_UNITS |= {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}


def parse_bytes(size: object) -> int:
    """Bytes from a number or from text such as `6GiB` and `500 mb`."""
    if isinstance(size, int | float) and not isinstance(size, bool) and 0 <= size < float("inf"):
        if 0 < size <= 1 and isinstance(size, float):
            raise ValueError(f"{size} is not a size in bytes; a fraction of the activations is not accepted")
        return int(size)
    match = re.fullmatch(r"\s*(\d[\d_]*\.?\d*(?:e\d{1,2})?|\.\d+)\s*([a-z]*)\s*", str(size).lower())
    unit = match[2].replace("bytes", "b").replace("byte", "b") if match and isinstance(size, str) else None
    if match and unit in _UNITS:
        return int(Decimal(match[1]) * _UNITS[unit])
    if unit in ("k", "m", "g", "t"):
        letter = unit.upper()
        raise ValueError(f"{size!r} is ambiguous: write {letter}B for powers of 1000 or {letter}iB for powers of 1024")
    if isinstance(size, str) and "," in size:
        raise ValueError(f"{size!r} is ambiguous: write it without a comma, as in '1.5 GB' or '1500 MB'")
    raise ValueError(f"{size!r} is not a size: give bytes, or text such as '6 GiB' or '500 MB'")


@dataclass(frozen=True)
class Options:
    # Bytes that a graph's forward and backward may hold at their peak, beyond inputs, parameters and their gradients.
    memory_budget: int | None = None
    # Draw exactly the numbers that eager would.
    eager_random: bool = False
    # Replay a graph as a CUDA graph where the host would otherwise keep the GPU waiting.
    cuda_graphs: bool = True
    # Compile an op that has nothing to fuse with, even where PyTorch's own kernel is as fast.
    fuse_single_ops: bool = False
    # Not an option: the operands that a kernel may have, where its runtime passes fewer than CUDA does.
    max_operands: ClassVar[int | None] = None
    # Not an option: whether PyTorch's generator is there when the program runs.
    has_generator: ClassVar[bool] = True

    @staticmethod
    def of(**given: Any) -> Options:
        known = {field.name: field for field in dataclasses.fields(Options)}
        for name, value in given.items():
            if name not in known:
                raise TypeError(f"fusecut has no option {name!r}. Its options are: {', '.join(known)}")
            if known[name].type == "bool" and not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if given.get("memory_budget") is not None:
            try:
                given["memory_budget"] = parse_bytes(given["memory_budget"])
            except ValueError as error:
                raise ValueError(f"memory_budget: {error}") from None
        return Options(**given)
