"""CUDA graphs: `replayer` decides when, `capture` and `replayable` record, and `placements` says where tensors lie."""
