"""What every generated kernel is made of: MLIR text for scalars, indices and memory, its variants and its launch."""
