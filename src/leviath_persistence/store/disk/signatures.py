"""File signatures: values from `stat` that show whether a file has changed."""

import os
import sys

FileSignature = tuple[int, ...]
"""The first item is a timestamp in nanoseconds."""

_SECOND_NS = 1_000_000_000


def get_file_signature(stat_result: os.stat_result) -> FileSignature:
    """Identify one version of a file. A rename does not change the result."""
    return stat_result.st_mtime_ns, stat_result.st_size, stat_result.st_ino


def get_change_signature(stat_result: os.stat_result) -> FileSignature:
    """Like `get_file_signature`, but also detect a write that restores the modification time."""
    if sys.platform == "win32":  # Windows reports the creation time as ctime.
        return get_file_signature(stat_result)
    return stat_result.st_ctime_ns, *get_file_signature(stat_result)


def get_non_racy_signature(now_ns: int, stat_result: os.stat_result) -> FileSignature | None:
    """Return the file's signature, or None if it is so recent that a write might not change it.

    File times have a resolution of at most 16 ms on most file systems, and of up to 2 s on those
    that store whole seconds.
    """
    signature = get_change_signature(stat_result)
    changed_ns = signature[0]
    margin_ns = _SECOND_NS // 40 if changed_ns % _SECOND_NS else 3 * _SECOND_NS
    return signature if now_ns - changed_ns > margin_ns else None
