"""Runs ops on one chunk of an axis after another. `region` finds them, `tiler` edits, and the rest are policies."""
