"""An MLIR compiler for PyTorch training and inference."""
