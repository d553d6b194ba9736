"""The usage and cost of one model call."""

from typing import Any, NamedTuple

from leviath_persistence.errors import InvalidArgument, InvalidDocument
from leviath_persistence.models.base import build_model
from leviath_persistence.models.generated import InferenceUsage, StageModelUse


class TokenCounts(NamedTuple):
    """The token counts of a call. `prompt_tokens` excludes both cache counts."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0


TOKEN_COUNTS = TokenCounts._fields


def build_model_call(
    counts: TokenCounts,
    cost_usd: float | None,
    cost_reported: bool,
    *,
    at: int = 0,
    provider: str = "",
    model: str = "",
    stage: str = "",
    iteration: int = 0,
) -> InferenceUsage:
    """Validate the arguments of `record_call` before any total is modified."""
    keys = {
        **counts._asdict(),
        "cost_usd": cost_usd,
        "cost_reported_by_provider": None if cost_usd is None else bool(cost_reported),
        "at": at,
        "provider": provider,
        "model": model,
        "stage": stage,
        "iteration": iteration,
    }
    try:
        return build_model(InferenceUsage, None, keys)
    except InvalidDocument as error:
        fault = error.faults[0]
    argument = "now_secs" if fault.pointer == "/at" else fault.pointer.lstrip("/")
    raise InvalidArgument(f"{argument}: {fault.cause}")


def add_token_counts(call: InferenceUsage, totals: Any) -> dict[str, Any]:
    """Return the token counts of `totals` (a run, stage or visit) with `call` added."""
    return {name: getattr(totals, name) + getattr(call, name) for name in TOKEN_COUNTS}


def get_model_pair(use: StageModelUse | InferenceUsage) -> tuple[str, str]:
    return use.provider, use.model
