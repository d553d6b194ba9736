"""The base of the generated entry model, which supports editing an entry by copying it."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from leviath_persistence.models.base import Model
from leviath_persistence.models.verbatim_arguments import remove_stale_arguments


class CopyProvenance(NamedTuple):
    """Relates an entry to its copies, so that an edit can be distinguished from a new entry."""

    origin_id: object
    """The same object for an original and all its copies. It references none of their content."""
    generation: int
    """The number of `model_copy` calls between the original and this entry."""


class EntryModel(Model):
    __slots__ = ("_provenance",)

    def _normalize_fields(self) -> None:
        fields = vars(self)
        if fields["reasoning"]:
            calls = getattr(fields["kind"], "tool_calls", ())
            arguments = [call.arguments for call in calls]
            fields["reasoning"] = remove_stale_arguments(fields["reasoning"], arguments)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy with `update` validated and applied. Unknown keys are preserved."""
        copy = super().model_copy(update=update, deep=deep)
        copy._normalize_fields()
        origin_id, generation = _ensure_provenance(self)
        _PROVENANCE_SLOT.__set__(copy, CopyProvenance(origin_id, generation + 1))
        return copy

    def __copy__(self) -> Self:
        copy = super().__copy__()
        _PROVENANCE_SLOT.__set__(copy, _ensure_provenance(self))
        return copy

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        copy = super().__deepcopy__(memo)
        _PROVENANCE_SLOT.__set__(copy, _ensure_provenance(self))
        return copy

    # An agent may be pickled between an edit and its next snapshot.
    def __getstate__(self) -> dict[Any, Any]:
        return super().__getstate__() | {"provenance": get_provenance(self)}

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state)
        _PROVENANCE_SLOT.__set__(self, state["provenance"])


# Unlike `getattr`, the slot's descriptor does not fall back to the unknown keys.
_PROVENANCE_SLOT = vars(EntryModel)["_provenance"]


def get_provenance(entry: EntryModel) -> CopyProvenance | None:
    """Return None if `entry` is not a copy and has never been copied."""
    try:
        provenance: CopyProvenance | None = _PROVENANCE_SLOT.__get__(entry)
    except AttributeError:
        return None
    return provenance


def _ensure_provenance(entry: EntryModel) -> CopyProvenance:
    provenance = get_provenance(entry) or CopyProvenance(object(), 0)
    _PROVENANCE_SLOT.__set__(entry, provenance)
    return provenance
