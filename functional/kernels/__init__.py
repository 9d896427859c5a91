"""Triton sources, one operator a file. Only a back end imports them."""
