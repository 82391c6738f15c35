"""Matmuls on Hopper's tensor cores, with the ops after them in the same kernel."""
