"""The model families: the sizes of each, and how its checkpoints describe it."""
