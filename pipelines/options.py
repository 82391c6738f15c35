"""What a user may ask of the compiler."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

_UNITS = {"": 1, "b": 1}
_UNITS |= {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)}
_UNITS |= {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}
_PRIVATE = ("without", "saves_least")
_LARGEST = (1 << 63) - 1
# What each of `torch.compile`'s modes asks for. fusecut chooses CUDA graphs by itself.
_MODES: dict[str | None, dict[str, Any]] = {mode: {} for mode in (None, "default", "reduce-overhead")}
_MODES |= {"max-autotune": {"autotune": True}, "max-autotune-no-cudagraphs": {"autotune": True, "cuda_graphs": False}}
# Settings of Inductor and AOTAutograd, and ours for the same purpose.
_INSTEAD = {
    "activation_memory_budget": "memory_budget='6 GiB'",
    "triton.cudagraphs": "cuda_graphs",
    "max_autotune": "autotune",
    "fallback_random": "eager_random",
    # It changes what is traced, which no backend can.
    "loss_only": "fusecut.compile(model, loss_only=True)",
}


def with_mode(mode: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    if mode not in _MODES:
        raise ValueError(f"fusecut has no mode {mode!r}. It accepts: {', '.join(filter(None, _MODES))}")
    return _MODES[mode] | dict(options or {})


def parse_bytes(size: object) -> int:
    """Bytes from a number or from text such as `6GiB`, `500 mb` and `6e+09`."""
    if isinstance(size, Real) and not isinstance(size, bool) and size < float("inf") and not size < 0:
        capped: Any = _LARGEST if not size < _LARGEST else size
        count = Decimal(int(capped) if isinstance(capped, Integral) else float(capped))
        return _whole_bytes(size, count, is_whole=isinstance(size, Integral))
    match = re.fullmatch(r"\s*\+?((?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]*)\s*", str(size).lower())
    unit = match[2].replace("bytes", "b").replace("byte", "b") if match and isinstance(size, str) else None
    if match and unit in _UNITS:
        return _whole_bytes(size, Decimal(match[1]) * _UNITS[unit], is_whole=match[1].isdigit())
    if unit in ("k", "m", "g", "t"):
        letter = unit.upper()
        raise ValueError(f"{size!r} is ambiguous: write {letter}B for powers of 1000 or {letter}iB for powers of 1024")
    if isinstance(size, str) and "," in size:
        raise ValueError(f"{size!r} is ambiguous: write it without a comma, as in '1.5 GB' or '1500 MB'")
    raise ValueError(f"{size!r} is not a size: give bytes, or text such as '6 GiB' or '500 MB'")


def _whole_bytes(given: object, count: Decimal, is_whole: bool) -> int:
    if 0 < count <= 1 and not is_whole:
        raise ValueError(f"{given!r} is not a size in bytes; a fraction of the activations is not accepted")
    return min(int(count), _LARGEST)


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
    # Let `create_graph=True` give gradients that can be differentiated. It implies `eager_random`.
    double_backward: bool = False
    # Let saved values wait for backward in pinned host memory.
    offload: bool = False
    # Time the generated matmuls' schedules and the library while compiling, in place of estimating them.
    autotune: bool = False
    # Not for users: a rewrite or pass to leave out, with which `verify` looks for the cause of a difference.
    without: tuple[str, ...] = ()
    # Nor this: save as little as possible, for the sake of other calls under the same budget.
    saves_least: bool = False

    @staticmethod
    def of(**given: Any) -> Options:
        for name, value in given.items():
            if name not in PUBLIC:
                advice = f" Use `{_INSTEAD[name]}` instead." if name in _INSTEAD else ""
                raise TypeError(f"fusecut has no option {name!r}.{advice} Its options are: {', '.join(PUBLIC)}")
            if PUBLIC[name].type == "bool" and not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        if given.get("memory_budget") is not None:
            try:
                given["memory_budget"] = parse_bytes(given["memory_budget"])
            except ValueError as error:
                raise ValueError(f"memory_budget: {error}") from None
        if given.get("double_backward"):
            given["eager_random"] = True
        return Options(**given)

    def as_attributes(self) -> dict[str, Any]:
        """The form in which a module holds them."""
        fields = dataclasses.asdict(self) | {
            "without": " ".join(self.without) or None,
            "saves_least": self.saves_least or None,
        }
        return {name: value for name, value in fields.items() if value is not None}

    @staticmethod
    def from_attributes(attributes: Mapping[str, Any]) -> Options:
        public = {name: value for name, value in attributes.items() if name not in _PRIVATE}
        without, saves_least = tuple(attributes.get("without", "").split()), attributes.get("saves_least", False)
        return dataclasses.replace(Options.of(**public), without=without, saves_least=saves_least)


PUBLIC = {field.name: field for field in dataclasses.fields(Options) if field.name not in _PRIVATE}
