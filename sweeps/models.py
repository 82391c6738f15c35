"""`fusecut.verify` on small models of many architectures from transformers and timm, under autocast."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch

import fusecut
from sweeps import runner, status_file
from sweeps.architectures import ARCHITECTURES
from sweeps.forcing import every_rewrite, skipping_dead_rows
from sweeps.runner import FAILED, Result

COMPILED, PARTLY, UNCOMPILED = "compiled", "partly compiled", "not compiled"
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def check_model(name: str, device: str, dtype: str, forced: bool) -> Result:
    torch.compiler.reset()
    torch.manual_seed(0)
    model, batch = ARCHITECTURES[name]()
    model, batch = model.to(device).train(), {key: value.to(device) for key, value in batch.items()}
    with torch.autocast(device, DTYPES[dtype], dtype != "float32"), ExitStack() as stack:
        for forcing in (every_rewrite, skipping_dead_rows) if forced else ():
            stack.enter_context(forcing())
        report = fusecut.verify(model, **batch)
    result = {
        "case": name,
        "graphs": report.graphs,
        "replayed": report.replayed,
        "detail": "; ".join(report.uncompiled),
    }
    if not report.ok:
        return result | {"status": FAILED, "detail": str(report)}
    return result | {"status": UNCOMPILED if not report.graphs else PARTLY if report.uncompiled else COMPILED}


def sweep(device: str, dtype: str, forced: bool, is_held: bool, names: Sequence[str]) -> list[Result]:
    """With `is_held`, a model fails too if it is compiled less than the status file says."""
    results = []
    for name in names:
        try:
            result = check_model(name, device, dtype, forced)
        except Exception as error:
            result = {"case": name, "status": FAILED, "detail": f"{type(error).__name__}: {error}"[:500]}
        results.append(status_file.held_to("models", COMPILED, result, (PARTLY, UNCOMPILED)) if is_held else result)
    return results


def main() -> int:
    parser = runner.parser(__doc__)
    parser.set_defaults(device="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, metavar="NAME", help="only these")
    parser.add_argument("--slice", default="0/1", help="k/n: every n-th model, from the k-th on")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16", help="autocast's; float32 turns it off")
    parser.add_argument("--forced", action="store_true", help="fire the GPU's passes at any size, on any device")
    parser.add_argument("--update-status", action="store_true", help="write the results to sweeps/status/models.csv")
    args = parser.parse_args()
    first, step = map(int, args.slice.split("/"))
    names = (args.models or list(ARCHITECTURES))[first::step]
    results = runner.run(partial(sweep, args.device, args.dtype, args.forced, not args.update_status), names, 1, args)
    print(f"{len(results)} of {len(names)} models ran on {args.device} in {args.dtype}:", end=" ")
    print(dict(Counter(result["status"] for result in results)))
    if args.update_status:
        status_file.update("models", results, ("status", "graphs", "replayed", "detail"))
    return int(len(results) < len(names) or any(result["status"] == FAILED for result in results))


if __name__ == "__main__":
    sys.exit(main())
