"""Faster implementations of the operators. Each back end lists its own in `operators.py`."""
