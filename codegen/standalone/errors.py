"""The error for a program that cannot be exported. Importing it loads neither PyTorch nor MLIR."""

from __future__ import annotations


class ExportError(RuntimeError):
    @staticmethod
    def of(op: str, source: object, reason: str) -> ExportError:
        return ExportError(f"cannot export {op}{f' at {source}' if source else ''}: {reason}")
