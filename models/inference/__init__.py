"""Decoding: the cache, and rounds of generation with speculative drafts."""
