"""Triton-Ascend sources and their launches. They know nothing of autograd."""
