"""The passes, the pass lists and the fusecut-opt tool."""
