"""Parsing of a reply's usage into four disjoint token counts that sum to the billed total."""

from typing import Any

from leviath_persistence.core.usage import TokenCounts
from leviath_persistence.providers.json_values import JsonPath, get_at_path, reject_reply


def parse_anthropic_usage(usage: Any) -> TokenCounts:
    """Sum the top-level counts and those of other billed iterations, such as compaction."""
    if not _has_key(usage, "input_tokens"):
        return TokenCounts()
    usage_paths: list[JsonPath] = [()]
    for index, step in enumerate(usage.get("iterations") or ()):
        if isinstance(step, dict) and step.get("type") not in (None, "message", "fallback_message"):
            usage_paths.append(("iterations", index))

    def sum_counts(key: str) -> int:
        return sum(_get_token_count(usage, *usage_path, key) for usage_path in usage_paths)

    return TokenCounts(
        prompt_tokens=sum_counts("input_tokens"),
        completion_tokens=sum_counts("output_tokens"),
        cached_tokens=sum_counts("cache_read_input_tokens"),
        cache_write_tokens=sum_counts("cache_creation_input_tokens"),
    )


def parse_openai_usage(usage: Any, prompt_key: str, completion_key: str) -> TokenCounts:
    """Use `total_tokens` to infer what each count includes, which differs between servers."""
    if not _has_key(usage, prompt_key):
        return TokenCounts()
    prompt = _get_token_count(usage, prompt_key)
    completion = _get_token_count(usage, completion_key)
    cached = _get_token_count(usage, f"{prompt_key}_details", "cached_tokens")
    written = _get_token_count(usage, f"{prompt_key}_details", "cache_write_tokens")
    reasoning = _get_token_count(usage, f"{completion_key}_details", "reasoning_tokens")
    total_tokens = _get_token_count(usage, "total_tokens")
    unaccounted_tokens = max(0, total_tokens - prompt - completion)

    if cached + written > prompt:
        is_excluded_from_prompt = (
            unaccounted_tokens == cached + written if total_tokens else cached > prompt
        )
        if is_excluded_from_prompt:
            return TokenCounts(prompt, completion, cached, written)
        # The same tokens are reported as both read and written.
        cached = min(cached, prompt)
        written = prompt - cached

    # Some servers exclude reasoning tokens from the completion count.
    if reasoning > completion:
        completion += reasoning
    elif reasoning:
        completion += min(unaccounted_tokens, reasoning)
    else:
        completion += unaccounted_tokens
    return TokenCounts(prompt - cached - written, completion, cached, written)


def get_reported_cost(usage: Any) -> float | None:
    cost = _get_price(usage, "cost")
    if cost is None or usage.get("is_byok") is not True:
        return cost
    # With the user's own key, OpenRouter's cost is only its fee; the provider bills the rest.
    upstream_cost = _get_price(usage.get("cost_details"), "upstream_inference_cost")
    return None if upstream_cost is None else cost + upstream_cost


def _get_price(container: Any, key: str) -> float | None:
    price = container[key] if _has_key(container, key) else None
    return price if type(price) in (int, float) else None


def _has_key(usage: Any, key: str) -> bool:
    return isinstance(usage, dict) and usage.get(key) is not None


def _get_token_count(usage: Any, *path: str | int) -> int:
    """Return the token count at `path`, or 0 if it is missing."""
    try:
        count = get_at_path(usage, path) or 0
    except (LookupError, TypeError):
        return 0
    if type(count) is not int or count < 0:
        reject_reply(("usage", *path), "expected a non-negative integer token count")
    return count
