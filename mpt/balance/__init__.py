"""Dealing work to unequal workers: pure arithmetic, with no torch.

Everything here is deterministic, so each rank runs its own copy on the same numbers and they agree.
"""

from mpt.balance.drift import DriftGuard
from mpt.balance.el_che import ElChe
from mpt.balance.shares import split_batch
from mpt.balance.splitter import BatchSplitter

__all__ = ["BatchSplitter", "DriftGuard", "ElChe", "split_batch"]
