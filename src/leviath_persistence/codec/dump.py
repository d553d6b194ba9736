"""Serialization of models to JSON, with a cache for each entry, region and stage record.

Models are immutable, so each caches its own encoded bytes. Serializing a window after a turn
therefore encodes one entry and copies the rest. pydantic does all encoding; this module only
concatenates chunks.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import pydantic_core
from pydantic_core import PydanticSerializationError

from leviath_persistence.codec.load import ANSWER_FILE, CONTEXT_FILE, META_FILE, STAGES_FILE
from leviath_persistence.core.snapshot import Snapshot
from leviath_persistence.core.text import encode_utf8
from leviath_persistence.errors import Fault, InvalidDocument
from leviath_persistence.models.base import Model, copy_without_validation, to_generated_model
from leviath_persistence.models.generated import (
    ContextSnapshot,
    RegionSnapshot,
    RunMeta,
    StageRecord,
)
from leviath_persistence.models.secret import SECRET_KEYS, Secret, require_unredacted

T = TypeVar("T")
Chunks = list[bytes | memoryview]
"""Chunks of a document, to be concatenated. The chunk of a list item starts with a comma."""

# Use the slot's descriptor, because `getattr` falls back to the model's unknown keys.
_ENCODED_SLOT = vars(Model)["_encoded"]


def to_json(model: Model, **options: Any) -> bytes:
    try:
        return model.__pydantic_serializer__.to_json(model, **options)
    except PydanticSerializationError:
        cause = "exceeds the nesting depth that pydantic can serialize on this system"
    raise InvalidDocument(type(model).__name__, Fault("", cause))


def _encode_cached(models: Sequence[Any], encode: Callable[[Any], T]) -> list[T]:
    """Return `encode(model)` for each of `models`, caching the result in the model's slot."""
    results: list[T] = []
    for model in models:
        try:
            result = _ENCODED_SLOT.__get__(model)
        except AttributeError:
            result = encode(model)
            _ENCODED_SLOT.__set__(model, result)
        results.append(result)
    return results


def _enclose_items(head: bytes, items: Chunks, tail: bytes) -> Chunks:
    if not items:
        return [head, tail]
    chunks = [head, *items, tail]
    chunks[1] = memoryview(items[0])[1:]  # Strip the first item's leading comma.
    return chunks


@cache
def _get_keys_before(model_class: type[Model], key: str) -> frozenset[str]:
    keys = list(model_class.model_fields)
    return frozenset(keys[: keys.index(key)])


def _encode_list_envelope(model: ContextSnapshot | RegionSnapshot, key: str) -> tuple[bytes, bytes]:
    """Return the JSON that precedes and follows the items of the list field `key`."""
    earlier_keys = _get_keys_before(type(model), key)
    before = to_json(model, include=earlier_keys).removesuffix(b"}")
    after = to_json(model, exclude=earlier_keys | {key}).removeprefix(b"{")
    return b'%b,"%b":[' % (before, key.encode()), b"]}" if after == b"}" else b"]," + after


class _EncodedRegion(NamedTuple):
    entries: Chunks
    chunks: Chunks


def _encode_region(region: RegionSnapshot) -> _EncodedRegion:
    if not region.entries:  # Leviath omits `entries` when it is empty.
        return _EncodedRegion([], [b"," + to_json(region)])
    entries: Chunks = _encode_cached(region.entries, lambda entry: b"," + to_json(entry))
    head, tail = _encode_list_envelope(region, "entries")
    return _EncodedRegion(entries, _enclose_items(b"," + head, entries, tail))


def get_entry_chunks(region: RegionSnapshot) -> Chunks:
    """Return each entry's comma-prefixed JSON. An entry always yields the same cached object."""
    (encoded,) = _encode_cached([region], _encode_region)
    return encoded.entries


def _encode_stage(record: StageRecord) -> bytes:
    # Indent the record by one level. JSON strings contain no raw newline, so `replace` is safe.
    return b",\n  " + to_json(record, indent=2).replace(b"\n", b"\n  ")


def dump_meta(meta: RunMeta) -> bytes:
    """Serialize `meta` as Leviath's `meta.json`. No other output includes the webhook's secrets.

    Raises `InvalidDocument` if `callback_url` is redacted, as it is in pydantic's JSON.
    """
    meta = to_generated_model(meta, RunMeta, META_FILE)
    require_unredacted(meta, META_FILE)
    return _encode_meta(meta)


def _encode_meta(meta: RunMeta) -> bytes:
    secrets = {key: vars(meta)[key] for key in SECRET_KEYS if vars(meta)[key] is not None}
    if not secrets:
        return to_json(meta, indent=2)
    # Serialize the secrets as null, then substitute them. A custom serializer could write them, but
    # pydantic swallows a KeyboardInterrupt that is raised inside one.
    data = to_json(copy_without_validation(meta, **dict.fromkeys(secrets)), indent=2)
    for key, secret in secrets.items():
        text = secret.get_secret_value() if isinstance(secret, Secret) else secret
        line = b'\n  "%b": ' % key.encode()
        if line not in data:  # A deprecated key is omitted when it is null.
            data = b"%b,%bnull\n}" % (data.removesuffix(b"\n}"), line)
        data = data.replace(line + b"null", line + pydantic_core.to_json(text), 1)
    return data


def dump_context(context: ContextSnapshot) -> bytes:
    """Serialize `context` as Leviath's `context.json`.

    Each entry caches its encoding. Raises `InvalidDocument` if `context` is not a
    `ContextSnapshot`.
    """
    context = to_generated_model(context, ContextSnapshot, CONTEXT_FILE)
    regions: Chunks = []
    for region in _encode_cached(context.regions, _encode_region):
        regions += region.chunks
    head, tail = _encode_list_envelope(context, "regions")
    return b"".join(_enclose_items(head, regions, tail))


def dump_stages(stages: Iterable[StageRecord]) -> bytes:
    """Serialize `stages` as Leviath's `stages.json`.

    Raises `InvalidDocument` if an item is not a `StageRecord`.
    """
    records = [to_generated_model(record, StageRecord, STAGES_FILE) for record in stages]
    if not records:
        return b"[]"
    chunks: Chunks = _encode_cached(records, _encode_stage)
    return b"".join(_enclose_items(b"[", chunks, b"\n]"))


def dump_views(snapshot: Snapshot) -> dict[str, bytes]:
    """Serialize the parts of `snapshot`. Return the bytes by file name, in write order."""
    files = {}
    if snapshot.answer is not None:
        files[ANSWER_FILE] = encode_utf8(snapshot.answer, ANSWER_FILE)
    if snapshot.context is not None:
        files[CONTEXT_FILE] = dump_context(snapshot.context)
    if snapshot.stages:
        files[STAGES_FILE] = dump_stages(snapshot.stages)
    files[META_FILE] = _encode_meta(snapshot.meta)
    return files
