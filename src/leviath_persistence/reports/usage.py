"""Splitting of a run's usage and cost into items, each with a time, model and stage."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import isclose
from typing import NamedTuple

from leviath_persistence.core.run_state import get_priced_usd
from leviath_persistence.core.totals import get_stored_key
from leviath_persistence.core.usage import TOKEN_COUNTS
from leviath_persistence.models.generated import InferenceUsage, RunMeta, StageRecord

Amounts = dict[str, float]
"""The four token counts, and `priced_usd`."""


class UsageItem(NamedTuple):
    """A model call, or usage that has no call record. An unknown model or stage is empty."""

    at: int
    """Usage without a timestamp is attributed to the start of its run."""
    model: str
    stage: str
    amounts: Amounts
    is_unpriced: bool


def split_usage(
    meta: RunMeta, calls: Sequence[InferenceUsage], stages: Sequence[StageRecord]
) -> list[UsageItem]:
    """Return items that sum to the totals in `meta`, even if `calls` or `stages` disagree."""
    items = []
    remaining = _get_amounts(meta, get_priced_usd(meta))
    is_cost_unknown = meta.cost_usd is None
    for candidate in (*map(_build_call_item, calls), *_find_ledger_only_items(meta, calls, stages)):
        amounts = {key: min(candidate.amounts[key], remaining[key]) for key in remaining}
        is_unpriced = candidate.is_unpriced and is_cost_unknown
        if any(amounts.values()) or is_unpriced:
            items.append(candidate._replace(amounts=amounts, is_unpriced=is_unpriced))
            remaining = {key: remaining[key] - amounts[key] for key in remaining}

    if isclose(remaining["priced_usd"], 0, abs_tol=1e-12 * abs(get_priced_usd(meta))):
        remaining["priced_usd"] = 0  # The remainder is only floating-point rounding error.
    if any(remaining.values()):
        unpriced_in_calls = sum(call.cost_usd is None for call in calls)
        unpriced_in_run = vars(meta)[get_stored_key("unpriced_calls")]
        has_other_unpriced = is_cost_unknown and unpriced_in_calls < max(1, unpriced_in_run)
        items.append(UsageItem(meta.started_at, "", "", remaining, has_other_unpriced))
    if is_cost_unknown and not any(item.is_unpriced for item in items):
        items.append(UsageItem(meta.started_at, "", "", dict.fromkeys(remaining, 0), True))
    return items


def _get_amounts(usage: InferenceUsage | StageRecord | RunMeta, usd: float) -> Amounts:
    return {key: getattr(usage, key) for key in TOKEN_COUNTS} | {"priced_usd": usd}


def _build_call_item(call: InferenceUsage) -> UsageItem:
    amounts = _get_amounts(call, call.cost_usd or 0)
    return UsageItem(
        call.at, f"{call.provider}/{call.model}", call.stage, amounts, call.cost_usd is None
    )


def _find_ledger_only_items(
    meta: RunMeta, calls: Sequence[InferenceUsage], stages: Sequence[StageRecord]
) -> Iterator[UsageItem]:
    """Yield the ledger's usage that has no call record, as from before the run had a journal."""
    call_amounts_by_stage = defaultdict[str, Counter[str]](Counter)
    for call in calls if stages else ():
        call_amounts_by_stage[call.stage].update(_get_amounts(call, call.cost_usd or 0))
    for stage in stages:
        remainder: Amounts = {}
        for key, total in _get_amounts(stage, stage.cost_priced_usd).items():
            call_total = call_amounts_by_stage[stage.name][key]
            remainder[key] = 0 if isclose(total, call_total) else max(0, total - call_total)
        # The ledger does not split a stage's usage among several models.
        models = [f"{use.provider}/{use.model}" for use in stage.models]
        model = models[0] if len(models) == 1 else ""
        if any(remainder.values()):
            yield UsageItem(meta.started_at, model, stage.name, remainder, stage.cost_usd is None)
