"""Rendering of one run's summary."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from rich.table import Table

from leviath_persistence.cli import output
from leviath_persistence.cli.conversation import format_tool_call, had_no_effect
from leviath_persistence.cli.descendants import TreeTotals
from leviath_persistence.cli.output import build_text, escape_block
from leviath_persistence.core.clock import compute_elapsed_secs
from leviath_persistence.core.run_state import (
    get_clock_end_time,
    has_stopped,
    idle_secs,
    needs_person,
    should_be_working,
    working_secs,
)
from leviath_persistence.core.snapshot import Snapshot
from leviath_persistence.core.text import entry_text
from leviath_persistence.core.tool_calls import pair_calls
from leviath_persistence.core.totals import sum_tokens
from leviath_persistence.models.generated import (
    AssistantTurn,
    ContextSnapshot,
    InteractionPoint,
    NeedsSetup,
    RunMeta,
    SerializedToolCall,
    StageRecord,
)
from leviath_persistence.reports.times import format_utc

_BAR_WIDTH = 20
_MAX_FAILED_CALLS = 5
_MAX_SUMMARY_VALUE_LENGTH = 1000


def _format_cost(run: RunMeta) -> str:
    if run.cost_usd is not None:
        return output.format_usd(run.cost_usd) + ("" if run.cost_is_exact else " (estimated)")
    priced = f" ({output.format_usd(run.cost_priced_usd)} in priced calls)"
    return "unknown" + (priced if run.cost_priced_usd else "")


def _format_tree_totals(tree: TreeTotals) -> str:
    totals = tree.totals
    runs = output.pluralize_noun(totals.runs, "run")
    text = f"{runs}, {sum_tokens(totals):,} tokens, {output.format_usd(totals.priced_usd)}"
    if totals.unknown_costs:
        text += f" + {totals.unknown_costs} of unknown cost"
    if tree.missing:
        text += f" + {len(tree.missing)} missing or unreadable: {', '.join(tree.missing)}"
    return text


class ToolActivity(NamedTuple):
    pending: list[SerializedToolCall]
    no_effect: list[SerializedToolCall]


def get_tool_activity(context: ContextSnapshot | None) -> ToolActivity:
    turns = pair_calls(region.entries for region in (context.regions if context else ()))
    pairs = [pair for turn in turns.values() for pair in turn]
    return ToolActivity(
        [pair.call for pair in pairs if pair.result is None],
        [pair.call for pair in pairs if pair.result and had_no_effect(pair.result)],
    )


def _iterate_activity_rows(
    run: RunMeta, context: ContextSnapshot | None
) -> Iterator[tuple[str, str | None]]:
    pending, no_effect = get_tool_activity(context)
    if should_be_working(run):
        label = "Doing"
    elif needs_person(run) is False:
        label = "Unanswered"
    else:
        label = "Waiting on"
    yield from ((label, format_tool_call(call)) for call in pending)
    if isinstance(run.waiting_on, InteractionPoint) and context and not has_stopped(run):
        entries = (entry for region in context.regions for entry in region.entries)
        replies = [entry_text(entry) for entry in entries if isinstance(entry.kind, AssistantTurn)]
        yield "To review", replies[-1] if replies else None
    if len(no_effect) > _MAX_FAILED_CALLS:
        yield "No effect", f"{len(no_effect)} calls, of which the last are:"
    yield from (("No effect", format_tool_call(call)) for call in no_effect[-_MAX_FAILED_CALLS:])


def _build_summary_table(
    run: RunMeta, context: ContextSnapshot | None, tree: TreeTotals | None, now_secs: int
) -> Table:
    status = output.format_status(run)
    reason = output.format_wait_reason(run)
    rows = {
        "Run": run.run_id,
        "Title": run.title,
        "Agent": run.agent_name,
        "Task": run.task,
        "Status": f"{status}: {reason}" if reason else status,
        "Remedy": run.waiting_on.remedy if isinstance(run.waiting_on, NeedsSetup) else None,
        "Error": run.error,
        "Stage": f"{run.current_stage} ({run.stage_index + 1} of {run.num_stages})",
        "Model": run.model,
        "Turns": f"{run.iteration}, with {run.tool_calls} tool calls",
        "Tokens": f"{run.prompt_tokens:,} prompt, {run.completion_tokens:,} completion, "
        f"{run.cached_tokens:,} cache read, {run.cache_write_tokens:,} cache write",
        "Cost": _format_cost(run),
        "Whole tree": _format_tree_totals(tree) if tree and run.children else None,
        "Started": format_utc(run.started_at),
        "Working": output.format_duration(working_secs(run, now_secs)),
        "Idle": None if has_stopped(run) else output.format_duration(idle_secs(run, now_secs)),
        "Parent": run.parent_run_id,
        "Children": ", ".join(run.children),
        "Labels": ", ".join(f"{key}={value}" for key, value in run.metadata.items()),
        "Changed": ", ".join(run.flags.modified_files),
    }
    summary = output.create_table("", "")
    summary.show_header = False
    for name, value in (*rows.items(), *_iterate_activity_rows(run, context)):
        if value:
            if len(value) > _MAX_SUMMARY_VALUE_LENGTH:
                value = value[:_MAX_SUMMARY_VALUE_LENGTH] + "… (--json has all of it)"
            style = output.get_status_style(status) if name == "Status" else ""
            summary.add_row(build_text(name, "bold"), build_text(value, style))
    return summary


def _build_stage_table(stages: Sequence[StageRecord], until_secs: int) -> Table:
    table = output.create_table("STAGE", "STATUS", ">VISITS", ">TOKENS", ">COST", ">WORK")
    for stage in stages:
        cells = (
            stage.name,
            stage.status,
            stage.visit_count or "-",
            output.format_count(sum_tokens(stage)),
            output.format_usd(stage.cost_usd),
            output.format_duration(compute_elapsed_secs(stage.active, until_secs))
            if stage.active
            else "-",
        )
        table.add_row(*map(build_text, cells))
    return table


def _build_region_table(context: ContextSnapshot, ascii_only: bool) -> Table:
    table = output.create_table("REGION", "FULL", ">", ">TOKENS", ">ENTRIES")
    full, empty = "#." if ascii_only else "█░"
    for region in context.regions:
        used = region.current_tokens
        budget = region.max_tokens
        share = used / budget if budget else min(used, 1)
        min_filled = 1 if used else 0
        filled = min(_BAR_WIDTH, max(round(share * _BAR_WIDTH), min_filled))
        table.add_row(
            build_text(region.name),
            build_text(
                full * filled + empty * (_BAR_WIDTH - filled), "red" if share > 1 else "cyan"
            ),
            f"{share:.0%}" if budget else "-",
            f"{output.format_count(used)}/{output.format_count(budget)}",
            str(len(region.entries)),
        )
    return table


def print_run(snapshot: Snapshot, tree: TreeTotals | None, now_secs: int) -> None:
    out = output.create_console()
    out.print(_build_summary_table(snapshot.meta, snapshot.context, tree, now_secs))
    if snapshot.stages:
        out.print(
            "", _build_stage_table(snapshot.stages, get_clock_end_time(snapshot.meta, now_secs))
        )
    if snapshot.context and snapshot.context.regions:
        out.print("", _build_region_table(snapshot.context, out.options.ascii_only))
    descriptor = snapshot.meta.final_output
    if descriptor and snapshot.answer is not None:
        heading = "ANSWER (truncated)" if descriptor.truncated else "ANSWER"
        output.print_lines(out, [[], [(heading, "bold")], [(escape_block(snapshot.answer), "")]])


def serialize_snapshot(
    snapshot: Snapshot, tree: TreeTotals | None, now_secs: int
) -> dict[str, Any]:
    regions = snapshot.context.regions if snapshot.context else ()
    pending, no_effect = get_tool_activity(snapshot.context)
    return {
        "meta": output.serialize_run(snapshot.meta, now_secs),
        "stages": snapshot.stages,
        "regions": [region.model_dump(exclude={"entries"}) for region in regions],
        "answer": snapshot.answer,
        "pending_calls": pending,
        "no_effect_calls": no_effect,
        "tree": asdict(tree.totals) | {"missing": tree.missing} if tree else None,
    }
