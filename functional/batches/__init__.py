"""Packed batches: their labels, their weights, and the way from documents to rows and back."""
