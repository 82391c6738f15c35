"""fusecut beside eager PyTorch and Inductor. Run a benchmark with `python -m benchmarks.<name> --help`."""
