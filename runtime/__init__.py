"""Loading and launching kernels. Imports neither MLIR nor the IREE compiler."""
