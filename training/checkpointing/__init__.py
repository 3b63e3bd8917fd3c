"""Checkpoints: `store` handles the files, and `serialization` converts a `TrainState`."""
