"""Meshes of ranks, and the collectives between them."""
