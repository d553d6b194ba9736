"""The methods that the directory store and the PostgreSQL store have in common."""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from leviath_persistence.codec.load import ANSWER_FILE, CONTEXT_FILE, STAGES_FILE
from leviath_persistence.commit.committer import Committer
from leviath_persistence.commit.loading import read_described_answer
from leviath_persistence.commit.stored_run import StoredRun
from leviath_persistence.commit.stored_state import StoredRunState
from leviath_persistence.commit.views import ALL_PARTS
from leviath_persistence.core.agent import Agent
from leviath_persistence.core.mapping.agent import snapshot_agent
from leviath_persistence.core.snapshot import Snapshot, require_snapshot
from leviath_persistence.errors import BlobNotFound, InvalidArgument, check_size
from leviath_persistence.models.generated import ContextSnapshot, Part, RunMeta, StageRecord
from leviath_persistence.store_base.attachments import build_blob_part
from leviath_persistence.store_base.ids import check_run_id, is_blob_name
from leviath_persistence.store_base.listing import (
    Order,
    PageRequest,
    RunFilter,
    RunListing,
    parse_page_request,
)

DEFAULT_MAX_FILE_BYTES = 256 * 1024 * 1024
MAX_TOMBSTONE_AGE_SECS = 30 * 24 * 3600


class HoldLock(Protocol):
    """The lock behind `hold`. It is separate from any write lock, so that its owner can save."""

    def try_acquire(self, create: bool) -> bool:
        """`create` means that the run need not exist. Always call `release` afterwards."""

    def release(self) -> None: ...


class Store(ABC):
    """Not public, and not an extension point."""

    def __init__(self, store_key: str, max_file_bytes: int) -> None:
        self.committer = Committer(store_key, max_file_bytes)
        """Not public."""
        self.shared: dict[object, Any] = {}
        """Not public. State of the upper layers: the queues of `hold`, and the pollers."""
        self._max_file_bytes = max_file_bytes

    @property
    def max_file_bytes(self) -> int:
        return self._max_file_bytes

    def save(self, snapshot: Snapshot | Agent) -> None:
        """Atomically commit a snapshot, or the current state of an agent.

        Raises a `RunConflict` unless the snapshot descends from the run's latest commit. Does
        nothing if a later snapshot of the same agent is already committed. Raises `InvalidArgument`
        if the history would lack events that the agent saved to another store.
        """
        if isinstance(snapshot, Agent):
            snapshot = snapshot_agent(snapshot, int(time.time()))
        require_snapshot(snapshot)
        check_run_id(snapshot.meta.run_id)
        self._save(snapshot)

    def take_over(self, run_id: str) -> None:
        """Let this store's next save of the run overwrite its current stored state.

        Use it to continue deliberately after a cancel, a deletion or another writer's commit.
        """
        self.committer.take_over(run_id, self._read_state_to_take_over(run_id))

    def write_blob(self, run_id: str, data: bytes) -> str:
        """Store `data` durably, and return its SHA-256 for a `BlobRef` or `Artifact`.

        The run need not have been saved yet. Raises `RunDeleted` or `RunOwnedByLeviath` like
        `save`.
        """
        self._check_blob_size(run_id, data)
        sha256 = hashlib.sha256(data).hexdigest()
        self._write_blob(run_id, sha256, data)
        return sha256

    def attach(self, run_id: str, data: bytes, mime_type: str, name: str | None = None) -> Part:
        """Store `data` like `write_blob`, and return a part that references it from an entry.

        `name` is the file name that the model and the dashboard see.
        """
        sha256 = hashlib.sha256(data).hexdigest()
        part = build_blob_part(data, sha256, mime_type, name)
        self._check_blob_size(run_id, data)
        self._write_blob(run_id, sha256, data)
        return part

    def load(self, run_id: str) -> Snapshot:
        """Load a snapshot of the run. `context`, `stages` and `answer` are None if absent.

        All parts are from one commit. If Leviath owns the run, other parts may be newer than
        `meta`, and the call waits while Leviath writes the files of a stopped run. Raises
        `AnswerMissing` if the answer's file is missing.
        """
        loaded_ns = time.time_ns()
        with self._open_run(run_id, *ALL_PARTS, wait_until_written=True) as run:
            snapshot = self.committer.load_snapshot(run, run_id, loaded_ns)
            self._record_load(run, snapshot)
        return snapshot

    def load_meta(self, run_id: str) -> RunMeta:
        """Load the run's meta. Raises `UnsupportedFormat` for a newer Leviath's binary run."""
        with self._open_run(run_id) as run:
            return run.meta

    def load_context(self, run_id: str) -> ContextSnapshot | None:
        """Load the context window, or return None if the run has none."""
        with self._open_run(run_id, CONTEXT_FILE) as run:
            return run.context

    def load_stages(self, run_id: str) -> tuple[StageRecord, ...]:
        """Load the stage ledger. It is empty if the run has none."""
        with self._open_run(run_id, STAGES_FILE) as run:
            return run.stages or ()

    def load_answer(self, run_id: str) -> str | None:
        """Load the answer, or return None.

        Raises `AnswerMissing` if the answer's file is missing.
        """
        with self._open_run(run_id, STAGES_FILE, ANSWER_FILE, wait_until_written=True) as run:
            return read_described_answer(run)

    def read_blob(self, run_id: str, sha256: str) -> bytes:
        """Return the blob that a `BlobRef` or `Artifact` references. Raises `BlobNotFound`."""
        if not is_blob_name(sha256):
            raise InvalidArgument(f"sha256: expected 64 lower-case hex digits, got {sha256!r}")
        data = self._read_blob(run_id, sha256)
        if data is None:
            raise BlobNotFound(f"run {run_id!r} has no blob {sha256}")
        return data

    def list_runs(
        self,
        *,
        status: str | Collection[str] | None = None,
        agent: str | None = None,
        parent: str | None = None,
        started_since: int | None = None,
        started_before: int | None = None,
        labels: Mapping[str, str] | None = None,
        needs_person: bool | None = None,
        idle_for: int | None = None,
        order: Order = "started",
        limit: int | None = None,
        after: str | None = None,
        now_secs: int | None = None,
    ) -> RunListing:
        """Return the runs that match all filters, newest first.

        `agent` is an agent name, and `parent` a run id. `idle_for` is in seconds before `now_secs`,
        and matches only runs that should be working. `order="activity"` sorts by the last turn,
        stage change or status change. `after` is the previous page's `next_cursor`. Raises
        `InvalidArgument` for an invalid `status`, `order`, `limit` or `after`.
        """
        run_filter = RunFilter(
            status,
            agent,
            parent,
            started_since,
            started_before,
            labels,
            needs_person,
            idle_for,
            now_secs,
        )
        return self._list_runs(run_filter, parse_page_request(order, limit, after))

    def _check_blob_size(self, run_id: str, data: bytes) -> None:
        check_size(len(data), self.max_file_bytes, f"a blob of run {run_id!r}")

    @abstractmethod
    def create_hold_lock(self, run_id: str) -> HoldLock:
        """Not public."""

    @abstractmethod
    def _save(self, snapshot: Snapshot) -> None: ...

    @abstractmethod
    def _open_run(
        self, run_id: str, *parts: str, wait_until_written: bool = False
    ) -> AbstractContextManager[StoredRun]:
        """Open the meta and the views in `parts`, or raise `RunNotFound`."""

    @abstractmethod
    def _record_load(self, run: Any, snapshot: Snapshot) -> None:
        """Called with the result of `_open_run`, and the snapshot that `load` returns."""

    @abstractmethod
    def _read_state_to_take_over(self, run_id: str) -> StoredRunState | None: ...

    @abstractmethod
    def _write_blob(self, run_id: str, sha256: str, data: bytes) -> None: ...

    @abstractmethod
    def _read_blob(self, run_id: str, sha256: str) -> bytes | None: ...

    @abstractmethod
    def _list_runs(self, run_filter: RunFilter, page: PageRequest) -> RunListing: ...
