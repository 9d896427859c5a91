"""Tensor, sequence and expert parallelism: what ranks exchange inside a layer."""
