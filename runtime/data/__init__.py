"""From users' files to packed batches: read records, recognise their shape, tokenise once, pack, shuffle."""

from .dataset import Dataset
from .prefetching import prefetch
from .preparation import batches, prepare
from .records import Record, read_records

__all__ = ["Dataset", "Record", "batches", "prefetch", "prepare", "read_records"]
