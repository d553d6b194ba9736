"""Materialized views: the documents that hold a copy of a run's last commit."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from leviath_persistence.codec.load import ANSWER_FILE, CONTEXT_FILE, STAGES_FILE

# Leviath writes the ledger last, so if it is current, the files read after it are too.
ALL_PARTS = STAGES_FILE, ANSWER_FILE, CONTEXT_FILE


class MaterializedView(NamedTuple):
    """A view as read from a store."""

    checksum: int
    signature: tuple[int, ...]
    """The file's signature. Empty in a database."""
    data: bytes


Views = Mapping[str, MaterializedView]
"""The existing views, by file name."""


def get_view_checksums(views: Views) -> dict[str, int]:
    return {name: view.checksum for name, view in views.items()}


class ViewSource(Protocol):
    """A store's access to the views of one run."""

    def read_views(self, names: Iterable[str]) -> Views: ...

    def get_location(self, name: str) -> str:
        """Return the location of the view `name`, for error messages."""

    def has_deletion_marker(self) -> bool: ...

    def has_blueprint_file(self) -> bool: ...
