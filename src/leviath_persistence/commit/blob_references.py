"""Detection of the blobs that a run references.

A blob's hash can occur anywhere in a run, even in a corrupt record, so references are found by
searching the raw bytes instead of parsing them.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

from leviath_persistence.journal.frames import FrameReader

_HASH_LENGTH = 64
_HEX_DIGITS = re.compile(rb"[0-9a-f]{%d,}" % _HASH_LENGTH)
_CHUNK_BYTES = 1024 * 1024


def find_referenced_blobs(blobs: set[str], chunks: Iterable[bytes]) -> set[str]:
    """Return those of `blobs` whose hash occurs in `chunks`."""
    return blobs.intersection(_iterate_hashes(chunks)) if blobs else set()


def _iterate_hashes(chunks: Iterable[bytes]) -> Iterator[str]:
    """Yield every 64-digit substring, because a hash can follow hex digits, as in `\\u001f`."""
    for chunk in chunks:
        for match in _HEX_DIGITS.finditer(chunk):
            digits = match[0].decode()
            for start in range(len(digits) - _HASH_LENGTH + 1):
                yield digits[start : start + _HASH_LENGTH]


def find_history_only_blobs(
    upload_offsets: Mapping[str, int], frames: FrameReader, current_files: Iterable[bytes]
) -> set[str]:
    """Return the blobs that the journal references, but `current_files` do not.

    `upload_offsets` has the journal's size at each blob's last upload. Only later
    references count.
    """
    blobs = set(upload_offsets)
    unreferenced_blobs = blobs - find_referenced_blobs(blobs, current_files)
    if not unreferenced_blobs:
        return set()
    history_blobs = set()
    for start in range(0, frames.size, _CHUNK_BYTES):
        chunk = frames.read(start, _CHUNK_BYTES + _HASH_LENGTH)
        for sha256 in find_referenced_blobs(unreferenced_blobs, [chunk]):
            if start + chunk.rfind(sha256.encode()) >= upload_offsets[sha256]:
                history_blobs.add(sha256)
    return history_blobs
