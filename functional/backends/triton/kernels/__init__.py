"""Triton sources that compile for both CUDA and Ascend. Each is a plain pass over rows."""
