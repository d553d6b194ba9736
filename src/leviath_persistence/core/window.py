"""The components for the context window and its regions."""

from dataclasses import dataclass, field, replace
from operator import is_
from typing import NamedTuple

from leviath_persistence.core.keys import NOT_SAVED, get_values_by_key
from leviath_persistence.errors import InvalidArgument
from leviath_persistence.models.base import build_model
from leviath_persistence.models.generated import (
    ContextSnapshot,
    RegionEntrySnapshot,
    RegionSnapshot,
)


@dataclass(slots=True)
class Region:
    """A section of the window. `entries` is an ordinary mutable list."""

    name: str
    kind: str
    max_tokens: int
    description: str | None = None
    entries: list[RegionEntrySnapshot] = field(default_factory=list)
    origin: RegionSnapshot | None = field(
        default=None, repr=False, compare=False, metadata=NOT_SAVED, kw_only=True
    )
    """The restored region. It supplies the keys that no field holds."""

    _last_snapshot: RegionSnapshot | None = field(
        default=None, init=False, repr=False, compare=False, metadata=NOT_SAVED
    )

    def __post_init__(self) -> None:
        self.entries = list(self.entries)

    @property
    def current_tokens(self) -> int:
        if self._last_snapshot and self._last_snapshot.entries == tuple(self.entries):
            return self._last_snapshot.current_tokens
        try:
            return sum([entry.tokens for entry in self.entries])
        except AttributeError:
            pass
        # An item is not an entry. Validation converts a dict, and rejects any other type.
        return sum(entry.tokens for entry in self._build_snapshot(current_tokens=0).entries)

    def snapshot(self) -> RegionSnapshot:
        """Return an immutable snapshot. It is the same object while the region is unchanged."""
        if self._last_snapshot is None or self._has_changed_since(self._last_snapshot):
            self._last_snapshot = self._build_snapshot(self.current_tokens)
        return self._last_snapshot

    def _build_snapshot(self, current_tokens: int) -> RegionSnapshot:
        keys = get_values_by_key(Region, self) | {"current_tokens": current_tokens}
        return build_model(RegionSnapshot, self.origin, keys)

    def _has_changed_since(self, last: RegionSnapshot) -> bool:
        # Compare by identity, because equal entries can serialize differently (1 and true).
        if len(last.entries) != len(self.entries) or not all(map(is_, last.entries, self.entries)):
            return True
        settings = get_values_by_key(Region, self)
        del settings["entries"]
        return not settings.items() <= vars(last).items()


class LastRequest(NamedTuple):
    """The last provider request, which the next recorded reply responds to."""

    api: str
    model: str | None
    checksum: int


@dataclass(slots=True)
class ContextWindow:
    """An agent's regions, in order. Token budgets are recorded but not enforced."""

    max_tokens: int
    regions: list[Region] = field(default_factory=list)
    origin: ContextSnapshot | None = field(
        default=None, repr=False, compare=False, metadata=NOT_SAVED, kw_only=True
    )
    """The restored window. It supplies the keys that no field holds."""

    last_request: LastRequest | None = field(
        default=None, init=False, repr=False, compare=False, metadata=NOT_SAVED
    )
    """Not public. Set by `request`, and read by `record`."""

    def __post_init__(self) -> None:
        self.regions = list(self.regions)

    def copy(self) -> "ContextWindow":
        """Return a copy of the window with copies of its regions."""
        return replace(self, regions=[replace(region) for region in self.regions])

    def region(self, name: str) -> Region:
        """Return the first region called `name`. Raises `InvalidArgument` if there is none."""
        for region in self.regions:
            if region.name == name:
                return region
        names = [region.name for region in self.regions]
        raise InvalidArgument(f"region {name!r} is not in the window; expected one of {names}")
