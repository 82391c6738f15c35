"""Runs one call apart from what the user has compiled, and leaves no trace: for `explain` and `verify`."""
