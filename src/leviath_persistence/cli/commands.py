"""The commands of `lev-runs`."""

import errno
import os
import sys
import time
from datetime import tzinfo
from pathlib import Path
from typing import Any, get_args

import click
from rich.console import Console

from leviath_persistence.check.discovery import find_targets
from leviath_persistence.check.files import Finding, check_target
from leviath_persistence.check.schemas import SchemaName, load_schema
from leviath_persistence.cli import options, output
from leviath_persistence.cli.conversation import print_context, print_transcript
from leviath_persistence.cli.descendants import compute_tree_totals
from leviath_persistence.cli.history import print_history, serialize_point
from leviath_persistence.cli.logs import print_logs, read_new_lines
from leviath_persistence.cli.ls import print_runs
from leviath_persistence.cli.partial_run import PartialRun
from leviath_persistence.cli.prune import prune
from leviath_persistence.cli.show import print_run, serialize_snapshot
from leviath_persistence.cli.stats import build_report, print_report, serialize_group
from leviath_persistence.errors import PersistenceError, RunNotFound
from leviath_persistence.models.generated import RunMeta
from leviath_persistence.reports.groups import Grouping, Period
from leviath_persistence.store.disk.names import Pane, default_runs_dir
from leviath_persistence.store.run_store import RunStore
from leviath_persistence.store_base.ids import check_run_id
from leviath_persistence.store_base.listing import Order


def _is_closed_pipe(error: Any) -> bool:
    """Windows has no SIGPIPE, and fails the write instead."""
    return error.errno in (errno.EPIPE, errno.EINVAL) and error.filename is None


class _CommandGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (PersistenceError, OSError) as error:
            if type(error) in (OSError, BrokenPipeError) and _is_closed_pipe(error):
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                sys.exit(1)
            output.print_warning(error)
            sys.exit(1)


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@options.runs_dir
@click.version_option(package_name="leviath-persistence")
def lev_runs(root: Path | None) -> None:
    """Read and validate Leviath run directories. Only `prune --yes` modifies anything."""


def _open_store(root: Path | None) -> RunStore:
    before_command = click.get_current_context().find_root().params["root"]
    return RunStore(root or before_command or default_runs_dir())


def _list_runs(root: Path | None, filters: dict[str, Any]) -> list[RunMeta]:
    store = _open_store(root)
    limit = filters.pop("limit", None)
    listing = store.list_runs(order=filters.pop("order", "started"))
    for problem in listing.problems:
        output.print_warning(problem)
    runs = list(filter(options.build_predicate(**filters), listing.runs))
    if not runs:
        noun = "matching runs" if any(filters.values()) else "runs"
        output.print_warning(f"no {noun} in {store.root}")
    return runs[:limit]


def _resolve_run_id(store: RunStore, prefix: str) -> str:
    """Return the run id that starts with `prefix`, or `prefix` itself if there is none."""
    if (store.root / prefix).is_dir() or not store.root.is_dir():
        return prefix
    check_run_id(prefix)
    names = sorted(name for name in os.listdir(store.root) if name.startswith(prefix))
    names = [name for name in names if (store.root / name).is_dir()]
    if len(names) > 1:
        examples = ", ".join([*names[:5], "..."] if len(names) > 5 else names)
        raise click.UsageError(
            output.escape_line(f"{prefix!r} matches {len(names)} runs: {examples}")
        )
    return names[0] if names else prefix


@lev_runs.command()
@options.runs_dir
@options.add_filter_options
@click.option("--order", type=click.Choice(get_args(Order)), default="started", show_default=True)
@click.option(
    "--limit", "-n", type=click.IntRange(min=1), help="Maximum number of runs, newest first."
)
@options.as_json
def ls(root: Path | None, as_json: bool, **filters: Any) -> None:
    """List runs, newest first, with children under their parents."""
    runs = _list_runs(root, filters)
    now = int(time.time())
    if as_json:
        for run in runs:
            output.print_json(output.serialize_run(run, now))
    elif runs:
        print_runs(runs, now)


@lev_runs.command()
@click.argument("run")
@options.runs_dir
@click.option(
    "--context",
    "conversation",
    is_flag=True,
    help="Print the context window instead of the summary.",
)
@click.option(
    "--history", is_flag=True, help="Print the full conversation, including evicted turns."
)
@click.option(
    "--at", type=click.IntRange(min=0), metavar="N", help="Show the run at journal point N."
)
@options.as_json
def show(
    run: str, root: Path | None, conversation: bool, history: bool, at: int | None, as_json: bool
) -> None:
    """Show one run. RUN is a run id or a unique prefix of one."""
    if history and (conversation or at is not None):
        raise click.UsageError("--history cannot be combined with --context or --at")
    store = _open_store(root)
    loader = PartialRun(store, _resolve_run_id(store, run))
    if history:
        _show_transcript(loader, as_json)
    elif conversation:
        _show_window(loader, at, as_json)
    else:
        _show_summary(loader, at, as_json)
    for error in loader.errors:
        output.print_warning(error)
    sys.exit(1 if loader.errors else 0)


def _show_transcript(run: PartialRun, as_json: bool) -> None:
    transcript = run.load_transcript()
    if as_json:
        for transcript_entry in transcript:
            output.print_json(transcript_entry.to_json_data())
    else:
        print_transcript(transcript)


def _show_window(run: PartialRun, at: int | None, as_json: bool) -> None:
    context = run.load_window() if at is None else run.load_at_point(at).context
    if context is None:
        if not run.errors:
            raise RunNotFound(f"run {run.run_id!r} has no context.json")
    elif as_json:
        output.print_json(context)
    else:
        print_context(context)


def _show_summary(run: PartialRun, at: int | None, as_json: bool) -> None:
    snapshot = run.load_current() if at is None else run.load_at_point(at)
    now = int(time.time()) if at is None else snapshot.meta.updated_at
    # A journal does not record the usage of descendants at earlier points.
    tree = compute_tree_totals(run.store, snapshot.meta) if at is None else None
    if as_json:
        output.print_json(serialize_snapshot(snapshot, tree, now))
    else:
        print_run(snapshot, tree, now)


@lev_runs.command()
@click.argument("run")
@options.runs_dir
@options.as_json
def history(run: str, root: Path | None, as_json: bool) -> None:
    """List the points of a run's journal, for `show --at`."""
    store = _open_store(root)
    run_id = _resolve_run_id(store, run)
    journal = store.load_journal(run_id)
    if journal is None:
        raise RunNotFound(f"run {run_id!r} has no journal")
    if as_json:
        for index, point in enumerate(journal.points()):
            output.print_json(serialize_point(index, point))
    else:
        print_history(journal.points())


@lev_runs.command()
@options.runs_dir
@click.option("--by", type=click.Choice(get_args(Grouping)), default="agent", show_default=True)
@options.time_zone
@options.add_filter_options
@options.as_json
def stats(root: Path | None, by: Grouping, zone: tzinfo, as_json: bool, **filters: Any) -> None:
    """Total the runs, tokens and cost by agent, status, day, model or stage.

    Here --since and --until filter by the time of each model call, so that periods are additive.
    """
    period = Period(filters.pop("started_since"), filters.pop("started_before"), zone)
    runs = _list_runs(root, filters)
    report = build_report(_open_store(root), runs, by, period)
    if as_json:
        for name, totals in report.groups.items():
            output.print_json(serialize_group(by, name, totals))
    elif runs:
        print_report(by, report)


@lev_runs.command()
@click.argument("run")
@options.runs_dir
@click.option(
    "--stage",
    type=click.IntRange(min=0),
    metavar="INDEX",
    help="Only the stage with this index, from 0.",
)
@click.option("--pane", type=click.Choice(get_args(Pane)), help="Only this pane.")
@click.option("--follow", "-f", is_flag=True, help="Print new lines until the run stops.")
@options.as_json
def logs(
    run: str, root: Path | None, stage: int | None, pane: Pane | None, follow: bool, as_json: bool
) -> None:
    """Print the lines of a run's Output and Logs panes."""
    store = _open_store(root)
    panes = [pane] if pane else get_args(Pane)
    print_logs(read_new_lines(store, _resolve_run_id(store, run), stage, panes, follow), as_json)


@lev_runs.command("prune")
@options.runs_dir
@click.option(
    "--older-than",
    type=options.parse_age,
    required=True,
    metavar="AGE",
    help="Minimum time since the run stopped, such as 30d.",
)
@options.add_filter_options
@click.option("--yes", is_flag=True, help="Delete the runs. The default is a dry run.")
@options.as_json
def prune_command(
    root: Path | None, older_than: int, yes: bool, as_json: bool, **filters: Any
) -> None:
    """Delete old runs. A tree of related runs is deleted only if all of them match."""
    is_successful = prune(_open_store(root), int(time.time()) - older_than, filters, yes, as_json)
    sys.exit(0 if is_successful else 1)


@lev_runs.command()
@click.argument(
    "paths",
    nargs=-1,
    metavar="[PATH]...",
    type=click.Path(exists=True, readable=False, path_type=Path),
)
@options.runs_dir
@click.option("--strict", is_flag=True, help="Also fail for unknown keys, or if nothing is found.")
@options.as_json
def check(paths: tuple[Path, ...], root: Path | None, strict: bool, as_json: bool) -> None:
    """Check that each run and document under PATH is complete and readable by Leviath 0.6.4.

    The exit status is 0 on success, 1 for validation errors and 2 for a usage error.
    """
    from rich.progress import track  # Imported lazily, because it is slow to import.

    targets = []
    findings = []
    for path in paths or (_open_store(root).root,):
        if not os.path.exists(path):
            raise click.UsageError(output.escape_line(f"the runs directory {path} does not exist"))
        path_targets = find_targets(path)
        targets += path_targets
        if not path_targets and strict:
            findings.append(Finding(path, "", "contains no run and no document"))
        elif not path_targets:
            output.print_warning(f"{path} contains no run and no document")
    error_console = Console(stderr=True)
    is_quiet = len(targets) < 50 or not error_console.is_terminal
    steps = (
        targets if is_quiet else track(targets, "Checking", console=error_console, transient=True)
    )
    findings += [finding for target in steps for finding in check_target(target, strict)]
    for file, pointer, cause in findings:
        if as_json:
            name = os.fsencode(file).decode(errors="backslashreplace")
            output.print_json({"file": name, "pointer": pointer, "cause": cause})
        else:
            print(output.escape_line(": ".join(filter(None, (str(file), pointer, cause)))))
    if not as_json:
        print(f"{len(targets)} checked, {output.pluralize_noun(len(findings), 'fault')}")
    sys.exit(1 if findings else 0)


@lev_runs.command()
@click.argument("name", type=click.Choice(get_args(SchemaName)))
@options.as_json
def schema(name: SchemaName, as_json: bool) -> None:
    """Print a self-contained JSON Schema; with --json, on one line."""
    output.print_json(load_schema(name), indent=None if as_json else 2)
