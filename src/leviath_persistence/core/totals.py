"""The component for a run's total usage and cost."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from leviath_persistence.core.keys import NOT_SAVED, get_keys_by_field, saved_as
from leviath_persistence.core.usage import (
    TOKEN_COUNTS,
    TokenCounts,
    add_token_counts,
    build_model_call,
)
from leviath_persistence.models.generated import InferenceUsage

_NOT_GIVEN: Any = None


class RecordedUsage(NamedTuple):
    """The part of a run's totals that comes from recorded model calls with a price."""

    token_count: int = 0
    priced_usd: float = 0.0


def sum_tokens(usage: object) -> int:
    """Return the sum of the four token counts.

    Non-integers are skipped; a snapshot rejects them.
    """
    counts = [getattr(usage, name) for name in TOKEN_COUNTS]
    return sum([count for count in counts if isinstance(count, int)])


@dataclass(slots=True)
class TokenTotals:
    """A run's total usage.

    A call's cost is reported by the provider, computed from a rate card, or unknown. Tokens that
    you add manually have an unknown cost until you set `priced_usd`, even to 0. After that, you
    must keep `priced_usd` up to date.
    """

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    tool_calls: int = 0
    priced_usd: float = field(default=_NOT_GIVEN, metadata=saved_as("cost_priced_usd"))
    reported_calls: int = field(default=0, metadata=NOT_SAVED)
    computed_calls: int = field(default=0, metadata=NOT_SAVED)
    unpriced_calls: int = 0
    _recorded: RecordedUsage | None = field(
        default=None, repr=False, kw_only=True, metadata=NOT_SAVED
    )
    """None once the host has set `priced_usd`, which then covers all tokens."""

    def __post_init__(self) -> None:
        if self.priced_usd is _NOT_GIVEN:
            self.priced_usd = 0.0
            self._recorded = RecordedUsage()
        elif self._recorded and self._recorded.priced_usd != self.priced_usd:
            self._recorded = None  # `dataclasses.replace` has set `priced_usd`.

    if not TYPE_CHECKING:  # With `__setattr__`, type checkers accept any attribute name.

        def __setattr__(self, name: str, value: Any) -> None:
            object.__setattr__(self, name, value)
            if name == "priced_usd":
                self._recorded = None

    @property
    def cost_usd(self) -> float | None:
        """The total cost, or None if any call or token is unpriced."""
        if self.unpriced_calls or _has_unpriced_manual_tokens(self):
            return None
        return self.priced_usd

    @property
    def cost_is_exact(self) -> bool:
        return self.cost_usd is not None and not self.computed_calls

    def record_call(
        self,
        prompt_tokens: int,
        completion_tokens: int = 0,
        cached_tokens: int = 0,
        cache_write_tokens: int = 0,
        cost_usd: float | None = None,
        cost_reported: bool = False,
    ) -> None:
        """Add a model call that belongs to no stage. See `Agent.record_call` for the parameters."""
        counts = TokenCounts(prompt_tokens, completion_tokens, cached_tokens, cache_write_tokens)
        self.add_usage(build_model_call(counts, cost_usd, cost_reported))

    def add_usage(self, call: InferenceUsage) -> None:
        """Not public. Add a validated call."""
        for name, count in add_token_counts(call, self).items():
            setattr(self, name, count)
        if call.cost_usd is None:
            self.unpriced_calls += 1
            return
        recorded = self._recorded
        self.priced_usd += call.cost_usd
        if recorded:
            self._recorded = RecordedUsage(recorded.token_count + sum_tokens(call), self.priced_usd)
        if call.cost_reported_by_provider:
            self.reported_calls += 1
        else:
            self.computed_calls += 1


def _has_unpriced_manual_tokens(totals: TokenTotals) -> bool:
    return totals._recorded is not None and sum_tokens(totals) > totals._recorded.token_count


def get_manual_tokens_priced(totals: TokenTotals) -> bool | None:
    """Return the value of the meta's `manual_tokens_priced`."""
    if totals._recorded is None:
        return True
    if _has_unpriced_manual_tokens(totals) and not totals.unpriced_calls:
        return False
    return None


def set_manual_tokens_priced(totals: TokenTotals, is_priced: bool | None) -> None:
    """Restore the state that `get_manual_tokens_priced` describes."""
    if is_priced:
        totals._recorded = None
    else:
        token_count = sum_tokens(totals) if is_priced is None else 0
        totals._recorded = RecordedUsage(token_count, totals.priced_usd)


def get_stored_key(field_name: str) -> str:
    """Return the key of a `TokenTotals` field in the meta, in stage records and in visits."""
    return get_keys_by_field(TokenTotals)[field_name]
