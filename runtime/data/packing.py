"""Assigns a data set's documents to rows."""

from ...functional.batches.row_assignment import best_fit as pack

__all__ = ["pack"]
