"""Triton sources for CUDA and their launches. They know nothing of autograd."""
