"""Model prices. The library has no rate card, so add your models here.

Each model has one set of rates, so use those of your service tier.
"""

import re

from openai.types import CompletionUsage

USD_PER_MILLION_TOKENS = {
    # input, cached input, output
    "scripted": (2.0, 0.2, 8.0),
}


def compute_cost(
    model: str, input_tokens: int, cached_tokens: int, output_tokens: int
) -> float | None:
    """Return the cost in USD, or None if it is unknown. `input_tokens` includes `cached_tokens`."""
    without_date = re.sub(r"-(\d{4}-\d\d-\d\d|\d{8})$", "", model)
    rates = USD_PER_MILLION_TOKENS.get(model) or USD_PER_MILLION_TOKENS.get(without_date)
    if rates is None or input_tokens == 0:  # Frameworks report zeros for a reply without usage.
        return None
    input_usd, cached_usd, output_usd = rates
    fresh_tokens = input_tokens - cached_tokens
    return (
        fresh_tokens * input_usd + cached_tokens * cached_usd + output_tokens * output_usd
    ) / 1e6


def compute_completion_cost(model: str, usage: CompletionUsage | None) -> float | None:
    if usage is None:
        return None
    details = usage.prompt_tokens_details
    cached_tokens = (details.cached_tokens or 0) if details else 0
    return compute_cost(model, usage.prompt_tokens, cached_tokens, usage.completion_tokens)
