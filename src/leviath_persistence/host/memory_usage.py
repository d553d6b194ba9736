"""Estimation of the memory that a queued snapshot retains beyond its successor's.

Snapshots of one agent share most of their objects, so only unshared objects count.
"""

from collections.abc import Iterator
from sys import getsizeof

from pydantic import BaseModel

from leviath_persistence.core.snapshot import Snapshot
from leviath_persistence.models.generated import RegionEntrySnapshot

_BYTES_PER_SNAPSHOT = 8 * 1024
"""The fixed overhead of the meta, the regions and the change tracking."""
_BYTES_PER_ENTRY_REFERENCE = 32


def iterate_entries(snapshot: Snapshot) -> Iterator[RegionEntrySnapshot]:
    for region in snapshot.context.regions if snapshot.context else ():
        yield from region.entries


def measure_exclusive_bytes(snapshot: Snapshot, successor: Snapshot) -> int:
    """Return the size of the objects that `snapshot` does not share with `successor`."""
    objects = _index_objects(snapshot)
    exclusive_ids = objects.keys() - _index_objects(successor).keys()
    overhead_bytes = _BYTES_PER_SNAPSHOT + _BYTES_PER_ENTRY_REFERENCE * len(objects)
    return overhead_bytes + sum(_measure_bytes(objects[key]) for key in exclusive_ids)


def measure_unshared_bytes(snapshot: Snapshot, old_successor: Snapshot, successor: Snapshot) -> int:
    """Return the size of what `snapshot` shares with `old_successor` but not with `successor`."""
    objects = _index_objects(snapshot)
    shared_ids = objects.keys() & _index_objects(old_successor).keys()
    unshared_ids = shared_ids - _index_objects(successor).keys()
    return sum(_measure_bytes(objects[key]) for key in unshared_ids)


def _index_objects(snapshot: Snapshot) -> dict[int, object]:
    """Return the potentially large, shareable objects of `snapshot`, keyed by `id`."""
    meta_values = vars(snapshot.meta).values()
    objects: list[object] = [
        value for value in meta_values if isinstance(value, (str, dict, tuple))
    ]
    objects += [snapshot.answer, *iterate_entries(snapshot)]
    for record in snapshot.stages or ():
        objects += [record, *record.visits]
    return dict(zip(map(id, objects), objects, strict=True))


def _measure_bytes(value: object) -> int:
    size = getsizeof(value)
    if isinstance(value, BaseModel):
        fields = vars(value)
        size += getsizeof(fields) + getsizeof(value.model_fields_set)
        size += _measure_bytes(value.__pydantic_extra__)
        for name, item in fields.items():
            is_indexed_separately = name == "visits"
            size += getsizeof(item) if is_indexed_separately else _measure_bytes(item)
    elif isinstance(value, dict):
        size += sum(map(_measure_bytes, value.values()))
    elif isinstance(value, (list, tuple)):
        size += sum(map(_measure_bytes, value))
    elif value is None or isinstance(value, int):
        return 0  # Most of these are interned.
    return size
