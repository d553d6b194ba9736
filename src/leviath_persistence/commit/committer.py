"""The part of loading and saving that is independent of where a run is stored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from weakref import WeakKeyDictionary, WeakValueDictionary

from leviath_persistence.codec.load import ANSWER_FILE, META_FILE
from leviath_persistence.commit.answers import check_answer_size
from leviath_persistence.commit.commit_cache import CachedCommit
from leviath_persistence.commit.conflict_rules import (
    Conflict,
    SaveDecision,
    SaveRequest,
    TakeOver,
    decide_missing_run,
    decide_save,
)
from leviath_persistence.commit.history_checks import require_no_event_gap, require_recorded_entries
from leviath_persistence.commit.loading import read_snapshot
from leviath_persistence.commit.plan import CommitPlan, EncodedSnapshot, plan_commit
from leviath_persistence.commit.stored_run import StoredRun
from leviath_persistence.commit.stored_state import StoredRunState
from leviath_persistence.commit.views import get_view_checksums
from leviath_persistence.core.change_tracking.lineage import SnapshotLineage, VersionToken
from leviath_persistence.core.snapshot import (
    Snapshot,
    get_events,
    get_lineage,
    get_predecessors,
    require_declared_enum_values,
)
from leviath_persistence.errors import check_size
from leviath_persistence.journal.commit_records import compute_content_hash
from leviath_persistence.journal.writer import Transaction
from leviath_persistence.models.secret import require_unredacted


@dataclass
class RunRegistration:
    """Shared by all version tokens of one run, and alive as long as any of them."""

    root_identity: object = None
    """Identifies the runs directory in which the run was last seen."""


class Committer:
    """Decides and plans the saves of one store, and issues its version tokens.

    Its state is weakly keyed by version token, so an entry is dropped when its token is replaced or
    its agent is garbage collected.
    """

    def __init__(self, store_key: str, max_file_bytes: int) -> None:
        self._store_key = store_key
        self._max_file_bytes = max_file_bytes
        self._take_overs: dict[str, TakeOver] = {}
        self._commit_cache = WeakKeyDictionary[VersionToken, CachedCommit]()
        self._registrations_by_token = WeakKeyDictionary[VersionToken, RunRegistration]()
        self.registrations = WeakValueDictionary[str, RunRegistration]()
        """The runs that this store has loaded or saved. If one is missing, it was deleted."""

    def encode_snapshot(self, snapshot: Snapshot) -> EncodedSnapshot:
        """Encode `snapshot`, and make the checks that need no stored state."""
        meta = snapshot.meta
        require_declared_enum_values(snapshot, "the dashboard could not read it")
        require_unredacted(meta, META_FILE)
        new = EncodedSnapshot.from_snapshot(snapshot)
        if ANSWER_FILE in new.files:
            check_answer_size(meta, len(new.files[ANSWER_FILE]))
        for name, data in new.files.items():
            check_size(len(data), self._max_file_bytes, f"{meta.run_id}/{name}")
        return new

    def plan_save(
        self,
        run: StoredRun,
        predecessors: Sequence[Snapshot],
        new: EncodedSnapshot,
        was_stored_here: bool,
    ) -> CommitPlan | None:
        """Plan the commit of `predecessors` and then `new`, or raise a `RunConflict`.

        Return None if a later snapshot is already committed.
        """
        # Encoding is lazy, so that the views of only one predecessor are in memory at a time.
        group = chain(map(self.encode_snapshot, predecessors), [new])
        superseded = []
        # The first snapshot that is not superseded decides for the others.
        for first in group:
            decision = self._decide_or_raise(run.stored_state, first, was_stored_here)
            if decision is not SaveDecision.SKIP:
                break
            superseded.append(first.snapshot)
        if superseded and get_predecessors(new.snapshot) is not None:
            require_recorded_entries(run, superseded)
        if decision is SaveDecision.SKIP:
            return None

        version_token = self.get_version_token(get_lineage(new.snapshot))
        if not self.is_taken_over(new.snapshot.meta.run_id):
            require_no_event_gap(run, first.snapshot, version_token)
        cached_commit = self._commit_cache.get(version_token) if version_token else None
        if cached_commit and not cached_commit.is_current(run.stored_state):
            cached_commit = None
        return plan_commit(run, chain([first], group), cached_commit)

    def _decide_or_raise(
        self, stored_state: StoredRunState, new: EncodedSnapshot, was_stored_here: bool
    ) -> SaveDecision:
        meta = new.snapshot.meta
        lineage = get_lineage(new.snapshot)
        version_token = self.get_version_token(lineage)
        take_over = self._take_overs.get(meta.run_id)
        request = SaveRequest(
            stored_state, meta, new.checksums, lineage, version_token, take_over, was_stored_here
        )
        decision = decide_save(request)
        if isinstance(decision, Conflict):
            self._take_overs.pop(meta.run_id, None)
            raise decision.build_error(meta.run_id)
        return decision

    def decide_missing_run(self, run_id: str, was_stored_here: bool) -> SaveDecision | Conflict:
        return decide_missing_run(was_stored_here, self._take_overs.get(run_id))

    def record_commit(self, transaction: Transaction) -> tuple[VersionToken, Snapshot] | None:
        """Issue a version token to the agent. Return it, with the cached state."""
        lineage = get_lineage(transaction.snapshot)
        self._take_overs.pop(lineage.run_id, None)
        if not lineage.snapshot_ids:
            return None  # Saving a loaded snapshot does not change its lineage.
        events = get_events(transaction.snapshot)
        last_event = events.last_number if events else None
        # Drop `lineage`: it references the weak key of the cache entries, which would never be
        # collected.
        state = replace(transaction.snapshot, lineage=None, events=None, predecessors=None)
        saved_ids = *lineage.snapshot_ids[:-1], transaction.snapshot_id
        last_event_number = last_event or 0
        if events is None and (previous_token := self.get_version_token(lineage)):
            last_event_number = previous_token.last_event_number  # A dispatcher repeated the save.
        content_hash = compute_content_hash(transaction.checksums)
        version_token = VersionToken(content_hash, saved_ids, last_event_number)
        cached_commit = CachedCommit(state, transaction.id, transaction.checksums, last_event)
        self._issue_token(lineage, version_token, cached_commit)
        if events:
            events.mark_saved(events.shared_events)
        return version_token, state

    def load_snapshot(self, run: StoredRun, run_id: str, loaded_ns: int) -> Snapshot:
        """Return the run's snapshot, with a lineage that descends from its stored state."""
        stored_state = run.stored_state
        state = read_snapshot(run)
        lineage = SnapshotLineage(
            state.meta.run_id, stored_state.observed_state_ids, created_ns=loaded_ns
        )
        if state.meta.run_id == run_id:  # Otherwise the directory is a copy of another run.
            last_commit = stored_state.last_commit
            checksums = (
                last_commit.commit_record.views
                if last_commit
                else get_view_checksums(stored_state.views)
            )
            cached_commit = CachedCommit(state, stored_state.state_id, checksums)
            self._issue_token(lineage, VersionToken(compute_content_hash(checksums)), cached_commit)
        return replace(state, lineage=lineage)

    def _issue_token(
        self, lineage: SnapshotLineage, version_token: VersionToken, cached_commit: CachedCommit
    ) -> None:
        registration = self.registrations.setdefault(lineage.run_id, RunRegistration())
        self._registrations_by_token[version_token] = registration
        self._commit_cache[version_token] = cached_commit
        lineage.version_tokens[self._store_key] = version_token

    def get_version_token(self, lineage: SnapshotLineage) -> VersionToken | None:
        return lineage.version_tokens.get(self._store_key)

    def take_over(self, run_id: str, stored_state: StoredRunState | None) -> None:
        if stored_state is None or not stored_state.has_run:
            self._take_overs[run_id] = TakeOver(was_run_missing=True, observed_state_ids=())
        else:
            self._take_overs[run_id] = TakeOver(False, stored_state.observed_state_ids)

    def is_taken_over(self, run_id: str) -> bool:
        """Return whether a `take_over` call is waiting for the run's next save."""
        return run_id in self._take_overs

    def expect_new_run(self, run_id: str) -> None:
        """Accept blobs and logs for `run_id`, although an earlier run with that id was deleted."""
        self.registrations.pop(run_id, None)
