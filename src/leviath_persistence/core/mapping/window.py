"""Conversion between a `ContextWindow` and `context.json`."""

from leviath_persistence.core.keys import get_constructor_arguments, get_values_by_key
from leviath_persistence.core.window import ContextWindow, Region
from leviath_persistence.models.base import build_model, copy_without_validation
from leviath_persistence.models.generated import ContextSnapshot, RegionSnapshot

_RENAMED_KINDS = {"sliding": "sliding_window", "history": "compact_history"}
"""The current name of each region kind that Leviath has renamed."""


def build_context_snapshot(window: ContextWindow, stage_name: str) -> ContextSnapshot:
    """Build the model of `context.json`, with token counts summed from the entries.

    Raises `InvalidDocument` if `window` holds an invalid value.
    """
    regions = [region.snapshot() for region in window.regions]
    keys = get_values_by_key(ContextWindow, window) | {
        "stage_name": stage_name,
        "total_tokens": sum([region.current_tokens for region in regions]),
        "regions": regions,
    }
    return build_model(ContextSnapshot, window.origin, keys)


def restore_window(context: ContextSnapshot) -> ContextWindow:
    regions = [_restore_region(saved) for saved in context.regions]
    # `origin` only supplies unmapped keys. Drop its regions, so that evicted entries are freed.
    origin = copy_without_validation(context, regions=())
    return ContextWindow(
        **get_constructor_arguments(context, ContextWindow, regions=regions, origin=origin)
    )


def _restore_region(saved: RegionSnapshot) -> Region:
    kind = _RENAMED_KINDS.get(saved.kind, saved.kind)
    return Region(
        **get_constructor_arguments(
            saved, Region, kind=kind, origin=copy_without_validation(saved, entries=())
        )
    )
