"""The fusecut dialect, typed views of torch-dialect IR, op facts and the loop-level form of a group."""
