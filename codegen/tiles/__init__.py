"""The vocabulary of kernels on tensor cores: tiles in shared memory, a pipeline of loads, `dot` and accumulators."""
