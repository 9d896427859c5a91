"""From users' files to packed batches: read records, recognise their shape, tokenise once, pack, shuffle."""

from .dataset import Dataset
from .prefetching import prefetch
from .preparation import batches, prepare
from .records import GivenRecords, Record, read_records

__all__ = ["Dataset", "GivenRecords", "Record", "batches", "prefetch", "prepare", "read_records"]
