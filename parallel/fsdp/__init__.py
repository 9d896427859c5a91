"""Fully sharded data parallelism: when weights are gathered and freed, and when gradients are reduced."""
