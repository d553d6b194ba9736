"""Reading and following of a run's stage logs."""

import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from leviath_persistence.cli import output
from leviath_persistence.core.run_state import has_stopped
from leviath_persistence.store.disk.names import Pane
from leviath_persistence.store.logs import list_logged_stages, read_log, split_lines
from leviath_persistence.store.reading.loading import open_readable_directory
from leviath_persistence.store.run_store import RunStore

_FOLLOW_INTERVAL_SECS = 0.2


def read_new_lines(
    store: RunStore, run_id: str, stage: int | None, panes: Sequence[Pane], follow: bool
) -> Iterator[tuple[int, Pane, list[str]]]:
    """Yield batches of lines. With `follow`, poll until the run stops, and then once more."""
    offsets = Counter[tuple[int, Pane]]()
    is_last_poll = not follow
    while True:
        with open_readable_directory(store.directory, run_id) as directory:
            for index in list_logged_stages(directory) if stage is None else [stage]:
                for pane in panes:
                    data = read_log(
                        directory, index, pane, store.max_file_bytes, offsets[index, pane]
                    )
                    if not is_last_poll:  # The last line may be incomplete.
                        data = data[: data.rfind(b"\n") + 1]
                    offsets[index, pane] += len(data)
                    if data:
                        yield index, pane, split_lines(data)
        if is_last_poll:
            return
        is_last_poll = has_stopped(store.load_meta(run_id))
        time.sleep(_FOLLOW_INTERVAL_SECS)


def print_logs(batches: Iterator[tuple[int, Pane, list[str]]], as_json: bool) -> None:
    out = output.create_console()
    last_heading = None
    for stage, pane, lines in batches:
        if as_json:
            for line in lines:
                output.print_json({"stage_index": stage, "pane": pane, "line": line})
        else:
            heading = f"stage {stage}, {pane}"
            if heading != last_heading:
                output.print_lines(out, [[(heading, "bold")]])
                last_heading = heading
            output.print_lines(out, ([(output.escape_block(line, "  "), "")] for line in lines))
        sys.stdout.flush()
    if last_heading is None and not as_json:
        output.print_warning("the run has no log lines for this stage and pane")
