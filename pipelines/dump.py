"""With `FUSECUT_DUMP=dir`, each graph gets a folder there with its IR after every pass and its host programs."""

from __future__ import annotations

import os
from itertools import count
from pathlib import Path

from torch_mlir import ir

_graphs = count()


class Dump:
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.steps = count()

    @staticmethod
    def from_environment() -> Dump:
        root = os.environ.get("FUSECUT_DUMP")
        return Dump(Path(root, f"{os.getpid()}-graph{next(_graphs)}") if root else None)

    def ir(self, step: str, module: ir.Operation) -> None:
        if self.folder:
            self.text(f"{step}.mlir", module.get_asm(enable_debug_info=True, use_local_scope=True))

    def text(self, name: str, text: str) -> None:
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / f"{next(self.steps):02}-{name}").write_text(text)
