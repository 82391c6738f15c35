"""Long comparisons with eager: random programs, and PyTorch's own op tests."""
