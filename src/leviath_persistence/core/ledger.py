"""The stage ledger: status, visits and usage for each stage of a run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from leviath_persistence.core.keys import NOT_SAVED, SAVED_AS_A_FILE, saved_as
from leviath_persistence.core.stage_records import (
    add_call_usage,
    close_visit,
    create_record,
    open_visit,
    reconcile_current_stage,
    reconcile_other_stage,
    stop_record_clocks,
)
from leviath_persistence.core.status import AgentStatus
from leviath_persistence.core.usage import TokenCounts, build_model_call, get_model_pair
from leviath_persistence.errors import InvalidArgument
from leviath_persistence.models.generated import InferenceUsage, StageModelUse, StageRecord


@dataclass(slots=True, init=False)
class StageLedger:
    """One record for each stage. `current_index` is the index of the run's current stage."""

    records: list[StageRecord] = field(metadata=SAVED_AS_A_FILE)
    current_index: int = field(metadata=saved_as("stage_index"))
    missing_records: int = field(repr=False, compare=False, metadata=NOT_SAVED)
    """Not public. A restored meta's `num_stages` minus its number of stage records."""

    def __init__(self, stage_names: Iterable[str] = ()) -> None:
        if isinstance(stage_names, str):
            raise InvalidArgument(f"stage_names: expected a list, got the string {stage_names!r}")
        self.current_index = 0
        self.missing_records = 0
        self.records = [create_record(name, index) for index, name in enumerate(stage_names)]

    @property
    def stage_models(self) -> list[StageModelUse]:
        """The distinct models that the stages have called, in stage order."""
        uses = {get_model_pair(use): use for record in self.records for use in record.models}
        return list(uses.values())

    def index_of(self, stage: str | int) -> int:
        """Return the index of `stage`, a name or an index.

        Raises `InvalidArgument` if the stage does not exist.
        """
        names = [record.name for record in self.records]
        if stage in names:
            return names.index(stage)
        if type(stage) is int and 0 <= stage < len(names):
            return stage
        raise InvalidArgument(
            f"stage {stage!r} does not exist; expected one of {names} or its index"
        )

    def enter(self, index: int | str, now_secs: int, visit_id: str | None = None) -> None:
        """Close the current visit, and open a visit to the stage `index`, an index or a name.

        Raises `InvalidArgument` if the stage does not exist.
        """
        index = self.index_of(index)
        records = self.records.copy()  # An invalid argument must leave the ledger unchanged.
        if self.current_index < len(records):
            records[self.current_index] = close_visit(records[self.current_index], now_secs)
        records[index] = open_visit(records[index], now_secs, visit_id)
        self.records[:] = records
        self.current_index = index

    def record_call(
        self,
        now_secs: int,
        provider: str,
        model: str,
        prompt_tokens: int,
        completion_tokens: int = 0,
        cached_tokens: int = 0,
        cache_write_tokens: int = 0,
        cost_usd: float | None = None,
        cost_reported: bool = False,
        *,
        region_tokens: Mapping[str, int] | None = None,
    ) -> None:
        """Add a model call to the current stage and its visit. See `Agent.record_call`.

        Pass `region_tokens` if the call is one of the stage's own turns: it then also updates the
        regions' peak sizes and, the first time, sets `first_call_prompt_tokens`.
        """
        counts = TokenCounts(prompt_tokens, completion_tokens, cached_tokens, cache_write_tokens)
        call = build_model_call(
            counts, cost_usd, cost_reported, at=now_secs, provider=provider, model=model
        )
        self.add_usage(call, region_tokens)

    def add_usage(self, call: InferenceUsage, region_tokens: Mapping[str, int] | None) -> None:
        """Not public. Add a validated call."""
        index = self.current_index
        if index < len(self.records):
            self.records[index] = add_call_usage(self.records[index], call, region_tokens)

    def reconcile(self, status: AgentStatus, now_secs: int, clock_runs: bool) -> None:
        """Update each record's status, timestamps and clocks to match the run's `status`."""
        status = AgentStatus(status)
        records = []
        for index, record in enumerate(self.records):
            if index == self.current_index:
                records.append(reconcile_current_stage(record, status, now_secs, clock_runs))
            else:
                records.append(reconcile_other_stage(record, status, now_secs))
        self.records[:] = records

    def stop_clocks(self, at_secs: int) -> None:
        """Stop every running clock at `at_secs`. No other value changes."""
        self.records[:] = [stop_record_clocks(record, at_secs) for record in self.records]
