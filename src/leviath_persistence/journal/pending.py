"""Leviath's pending batch: a turn whose tools are running, and which only the journal has."""

import re
from collections import deque
from collections.abc import Iterable

from leviath_persistence.core.agent import CONVERSATION, DEFAULT_WINDOW_TOKENS
from leviath_persistence.core.mapping.window import build_context_snapshot, restore_window
from leviath_persistence.core.text import TAINT_RANK, create_entry
from leviath_persistence.core.tool_calls import parse_tool_call
from leviath_persistence.core.window import Region
from leviath_persistence.journal.frames import STEPS, Frame, FrameReader
from leviath_persistence.journal.points import get_record_meta, read_last_point
from leviath_persistence.models.generated import (
    AssistantTurn,
    ContextSnapshot,
    RegionEntrySnapshot,
    RunMeta,
    ToolBatch,
    ToolResult,
)

_KINDS_WITH_META = frozenset({"Header", "Progress", "Checkpoint", "SaveSplice"})
_HIGHEST_TAINT = max(TAINT_RANK, key=TAINT_RANK.__getitem__)
_NEVER_ESCAPED = re.compile(r"[A-Za-z0-9_.:-]+")


def find_pending_batch(frames: FrameReader) -> ToolBatch | None:
    batch_and_results: list[Frame] = []
    last_metas = deque[Frame](maxlen=2)  # The last one may be torn.
    for frame in frames:
        if frame.kind in _KINDS_WITH_META:
            last_metas.append(frame)
        elif frame.kind == "ToolBatch":
            batch_and_results = [frame]
        elif frame.kind == "ToolCallDone" and batch_and_results:
            batch_and_results.append(frame)
    batch = _read_unfinished_batch(frames, batch_and_results)
    meta = _read_last_meta(frames, last_metas)
    if batch is None or meta is None or meta.iteration != batch.iteration:
        return None
    return None if _is_in_last_window(frames, batch.calls[0].id) else batch


def _read_last_meta(frames: FrameReader, candidates: Iterable[Frame]) -> RunMeta | None:
    meta = None
    for record in frames.parse_records(candidates):
        meta = get_record_meta(record) or meta
    return meta


def _read_unfinished_batch(frames: FrameReader, batch_and_results: list[Frame]) -> ToolBatch | None:
    """Return the batch with later results merged in, or None if it was written complete."""
    records = list(frames.parse_records(batch_and_results))
    batch = records[0].tool_batch if records else None
    if batch is None or all(call.result is not None for call in batch.calls):
        return None
    calls = list(batch.calls)
    ids = [call.id for call in calls]
    for record in records:
        result_record = record.tool_call_done
        if (
            result_record
            and result_record.iteration == batch.iteration
            and result_record.call_id in ids
        ):
            index = ids.index(result_record.call_id)
            calls[index] = calls[index].model_copy(update={"result": result_record.result})
    return batch.model_copy(update={"calls": calls})


def _is_in_last_window(frames: FrameReader, call_id: str) -> bool:
    # Fast path: an id that occurs in no step is in no window, and a search avoids the replay.
    if _NEVER_ESCAPED.fullmatch(call_id):
        steps = (frame for frame in frames if frame.kind in STEPS)
        if not any(call_id.encode() in frames.read_record(step) for step in steps):
            return False
    point = read_last_point(frames)
    regions = point.context.regions if point else ()
    kinds = (entry.kind for region in regions for entry in region.entries)
    turns = (kind for kind in kinds if isinstance(kind, AssistantTurn))
    return any(call.id == call_id for turn in turns for call in turn.tool_calls)


def build_batch_entries(batch: ToolBatch) -> list[RegionEntrySnapshot]:
    """Return the batch's turn and results as entries.

    Their taint is unknown, so use the highest.
    """
    calls = [
        parse_tool_call(call.id, call.name, call.arguments, call.thought_signature)
        for call in batch.calls
    ]
    entries = [create_entry(batch.response, AssistantTurn(tool_calls=calls), taint=_HIGHEST_TAINT)]
    for call in batch.calls:
        if call.result is not None:
            kind = ToolResult(tool_call_id=call.id, tool_name=call.name, is_error=False)
            entries.append(create_entry(call.result, kind, taint=_HIGHEST_TAINT))
    return entries


def append_pending_turn(context: ContextSnapshot, batch: ToolBatch | None) -> ContextSnapshot:
    if batch is None:
        return context
    window = restore_window(context)
    if all(region.name != CONVERSATION for region in window.regions):
        window.regions.append(Region(CONVERSATION, "sliding_window", DEFAULT_WINDOW_TOKENS))
    window.region(CONVERSATION).entries += build_batch_entries(batch)
    return build_context_snapshot(window, context.stage_name)
