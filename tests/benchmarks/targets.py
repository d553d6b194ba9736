"""`make bench`: each speed target, measured beside its baseline."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from database import bench_database
from fastapi import FastAPI
from fastapi.testclient import TestClient
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.sqlite import SqliteSaver
from measure import (
    NOW,
    RUNS,
    create_live_agent,
    create_small_agents,
    create_timer,
    create_turn_function,
    describe_machine,
    encode_snapshot,
    fill_directory,
    format_ms,
    measure_interleaved,
    print_comparison,
    print_heading,
    print_row,
)
from whole_turn import create_checkpointer_chat, create_graph_chat, create_store_chat

import leviath_persistence as lp

CRATE = Path(__file__).parent / "rust"
REPEATS = {"small": 400, "usual": 100, "large": 30}


def start_rust():
    """Return a factory for timers of the Rust baseline. Without cargo, each timer is None."""
    if not shutil.which("cargo"):
        print("cargo was not found, so the Rust baselines are left out.\n")
        return lambda *_: None
    build = ["cargo", "run", "--quiet", "--release", "--ignore-rust-version"]
    program = subprocess.Popen(
        build, cwd=CRATE, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )

    def create_rounds(work, repeats, source, target=""):
        def run_round():
            print(work, repeats, source, target, sep="\t", file=program.stdin, flush=True)
            return float(program.stdout.readline())

        return run_round

    return create_rounds


def build_sized_runs(scratch):
    """Return a run directory and its snapshot for each size."""
    recorded = lp.RunStore(RUNS)
    agents = {size: create_live_agent(recorded.load("long")) for size in ("usual", "large")}
    agents = {"small": create_live_agent(recorded.load("complete")), **agents}
    agents["large"].window.region("conversation").entries *= 10
    for size, agent in agents.items():
        store = lp.RunStore(scratch / size)
        store.save(lp.snapshot_agent(agent, NOW))
        yield size, store.root / agent.metadata.run_id, store.load(agent.metadata.run_id)


def to_message(entry):
    text = lp.entry_text(entry)
    match entry.kind:
        case lp.AssistantTurn(tool_calls=calls):
            dumped = (call.model_dump(mode="json") for call in calls)
            return AIMessage(
                text,
                tool_calls=[
                    {"id": c["id"], "name": c["name"], "args": c["arguments"]} for c in dumped
                ],
            )
        case lp.ToolResult(tool_call_id=call_id, tool_name=name):
            return ToolMessage(text, tool_call_id=call_id, name=name)
    return HumanMessage(text)


def create_checkpointer_functions(saver, snapshot):
    """Return functions that save one turn of the conversation, and load the latest checkpoint."""
    entries = [entry for region in snapshot.context.regions for entry in region.entries]
    messages, upcoming = list(map(to_message, entries)), itertools.cycle(entries)
    thread = {"configurable": {"thread_id": "run", "checkpoint_ns": ""}}

    def save():
        messages.append(to_message(next(upcoming)))
        del messages[0]
        checkpoint = empty_checkpoint() | {"channel_values": {"messages": messages}}
        saver.put(thread, checkpoint, {"source": "loop", "step": 1}, {})

    return save, lambda: saver.get_tuple(thread)


def bench_encode(rust, size, directory, snapshot):
    run_turn = create_turn_function(create_live_agent(snapshot))
    local, stored = measure_interleaved(
        create_timer(lambda: encode_snapshot(run_turn()), REPEATS[size]),
        rust("encode", REPEATS[size], directory),
    )
    print_comparison(
        f"Encode a turn, {size}", local, "Rust", stored, {"usual": 2, "large": 6}.get(size)
    )


def wrap_with_slow_syncs(work):
    """Add 10 ms to each sync, as on a spinning or networked disk."""

    def slow_fsync(fd, real=os.fsync):
        time.sleep(0.01)
        real(fd)

    def run_slowed():
        with mock.patch.object(os, "fsync", slow_fsync):
            work()

    return run_slowed


def bench_save_and_load(rust, size, directory, snapshot):
    scratch, repeats, run_id = directory.parent, REPEATS[size] // 8, snapshot.meta.run_id
    store, run_turn = (
        lp.RunStore(scratch / "synced"),
        create_turn_function(create_live_agent(snapshot)),
    )
    unsynced, other_turn = (
        lp.RunStore(scratch / "unsynced", always_sync=False),
        create_turn_function(create_live_agent(snapshot)),
    )
    (scratch / "rust").mkdir()
    with SqliteSaver.from_conn_string(str(scratch / "langgraph.db")) as saver:
        put, get = create_checkpointer_functions(saver, snapshot)
        local, stored, unsynced_result, in_rust = measure_interleaved(
            create_timer(lambda: store.save(run_turn()), repeats),
            create_timer(put, repeats),
            create_timer(lambda: unsynced.save(other_turn()), repeats),
            rust("save", repeats, directory, scratch / "rust"),
        )
        target = {"usual": 1.2, "large": 3.5}.get(size)
        print_comparison(
            f"Durable save of a turn, {size}", local, "`SqliteSaver.put`", stored, target
        )
        (slow,) = measure_interleaved(
            create_timer(wrap_with_slow_syncs(lambda: store.save(run_turn())), repeats),
            rounds=5,
        )
        # SQLite's sync cannot be patched. In WAL mode, a commit syncs at least once.
        print_comparison("The same with a 10 ms sync", slow, "`put` and 10 ms", stored + 0.01)
        print_comparison(f"Unsynced save, {size}", unsynced_result, "Rust", in_rust)
        window = (store.root / run_id / "context.json").read_bytes()
        local, parsing, stored = measure_interleaved(
            create_timer(lambda: lp.restore_agent(store.load(run_id)), repeats),
            create_timer(lambda: lp.ContextSnapshot.model_validate_json(window), repeats),
            create_timer(get, repeats),
        )
        target = None if size == "small" else 1.5
        print_comparison(
            f"Load and restore, {size}", local, "`SqliteSaver.get_tuple`", stored, target
        )
        print_comparison("Of that, pydantic's parse of the window", parsing, "the same", stored)


def bench_whole_turn(scratch):
    for max_entries, target in (20, 1.2), (200, 1.5):
        open_store = partial(lp.RunStore, scratch / f"chat-{max_entries}")
        with (
            SqliteSaver.from_conn_string(str(scratch / f"graph-{max_entries}.db")) as for_graph,
            SqliteSaver.from_conn_string(str(scratch / f"bare-{max_entries}.db")) as bare,
        ):
            local, graph, checkpointer = measure_interleaved(
                create_timer(create_store_chat(open_store, max_entries), 10),
                create_timer(create_graph_chat(for_graph, max_entries), 10),
                create_timer(create_checkpointer_chat(bare, max_entries), 10),
            )
        print_comparison(f"A whole turn, {max_entries} entries", local, "a graph", graph, target)
        print_comparison("The same", local, "`SqliteSaver` alone", checkpointer)


def bench_import():
    meta_path = RUNS / "complete/meta.json"
    programs = (
        f"import leviath_persistence as lp; lp.load_meta(open({str(meta_path)!r}, 'rb').read())",
        "import pydantic\nclass Model(pydantic.BaseModel): value: int\nModel(value=1)",
    )
    local, baseline = measure_interleaved(
        *(
            create_timer(partial(subprocess.run, [sys.executable, "-c", program], check=True))
            for program in programs
        ),
        rounds=15,
    )
    print_comparison("Import and parse one meta", local, "one pydantic model", baseline, 1 / 1.35)


def bench_parsed_dict(_rust, size, directory, _snapshot):
    data = (directory / "context.json").read_bytes()
    local, baseline = measure_interleaved(
        create_timer(partial(lp.load_context, json.loads(data)), 5),
        create_timer(partial(lp.load_context, data), 5),
    )
    print_comparison(f"`load_context` of a dict, {size}", local, "of its bytes", baseline, 0.8)


def bench_serving(_rust, size, directory, snapshot):
    """One request for a run's three files, through a test client."""
    store, app = lp.RunStore(directory.parent), FastAPI()

    @app.get("/models")
    def serve_models() -> lp.Snapshot:
        return store.load(snapshot.meta.run_id)

    @app.get("/dicts")
    def serve_dicts() -> dict[str, Any]:
        names = "meta", "context", "stages"
        return {name: json.loads((directory / f"{name}.json").read_bytes()) for name in names}

    with TestClient(app) as client:
        local, stored = measure_interleaved(
            create_timer(lambda: client.get("/models").raise_for_status(), 5),
            create_timer(lambda: client.get("/dicts").raise_for_status(), 5),
        )
    print_comparison(
        f"Serve a run through FastAPI, {size}",
        local,
        "its JSON as dicts",
        stored,
        {"small": 0.8, "usual": 1}.get(size),
    )


def generate_chat_turns(store, max_entries, is_cold_load=False):
    """Return a function that saves one 3.6 kB turn through a sliding window."""
    agent, numbers = lp.start_agent("chat", "Help", ["chat"], run_id="run"), itertools.count()

    def run_turn():
        nonlocal agent
        if (number := next(numbers)) and is_cold_load:
            agent = lp.restore_agent(store.load("run"))
        agent.record_call(NOW + number, "acme", "big-1", 1200, 80, cost_usd=0.004)
        agent.add_user_message(f"{number:03600}")
        del agent.window.region("conversation").entries[:-max_entries]
        store.save(lp.snapshot_agent(agent, NOW + number))

    return run_turn


def bench_history(scratch):
    store = lp.RunStore(scratch / "history", always_sync=False)
    run_turn = generate_chat_turns(store, 125)
    for _ in range(1_000):
        run_turn()
    local = sum(path.stat().st_size for path in (store.root / "run").iterdir())
    with SqliteSaver.from_conn_string(str(database := scratch / "history.db")) as saver:
        thread, messages = {"configurable": {"thread_id": "run", "checkpoint_ns": ""}}, []
        for number in range(1_000):
            messages = [*messages[-124:], HumanMessage(f"{number:03600}")]
            saver.put(
                thread, empty_checkpoint() | {"channel_values": {"messages": messages}}, {}, {}
            )
    stored, target_status = database.stat().st_size, "met" if local <= 15e6 else "**missed**"
    sizes = (
        f"{local / 1e6:.1f} MB",
        f"`SqliteSaver`: {stored / 1e6:.0f} MB",
        f"1/{stored / local:.0f}",
    )
    print_row("1,000 turns through a 450 kB window", *sizes, f"15 MB: {target_status}")


def bench_age(scratch):
    """Use a new run for each round, so that its history stays short."""
    for is_cold, name in (False, "A save"), (True, "A load and a save"):

        def measure_after(steps, is_cold=is_cold):
            store = lp.RunStore(tempfile.mkdtemp(dir=scratch), always_sync=False)
            run_turn = generate_chat_turns(store, 10, is_cold)
            for _ in range(steps):
                run_turn()
            return run_turn

        old = measure_after(10_000)
        late, early = measure_interleaved(
            create_timer(old, 10),
            lambda measure_after=measure_after: create_timer(measure_after(10), 10)(),
        )
        print_comparison(f"{name} at step 10,000, unsynced", late, "at step 10", early)


def bench_replay(scratch):
    """Repeat a typical journal's turns 100 times, with a growing window."""
    recorded = lp.RunStore(RUNS.parent.parent / "journals/0.6.4")
    data, at, steps = (recorded.root / "long/run.lvr").read_bytes(), 6, []
    while at < len(data):
        frame = data[at : (at := at + 8 + int.from_bytes(data[at : at + 8]))]
        steps += [] if frame[8:].startswith((b'{"Header"', b'{"ContextCheckpoint"')) else [frame]
    (scratch / "replay/long").mkdir(parents=True)
    (scratch / "replay/long/run.lvr").write_bytes(data + b"".join(steps) * 99)
    for work, read, target in (
        ("Replay a journal 100 times as long", lambda point: point, 130),
        ("The same, reading every point's window", lambda point: point.context, None),
    ):

        def replay(store, read=read):
            deque(map(read, store.load_journal("long").points()), maxlen=0)

        usual, long = measure_interleaved(
            create_timer(partial(replay, recorded), 100),
            create_timer(partial(replay, lp.RunStore(scratch / "replay"))),
            rounds=7,
        )
        target_status = (
            f"{target}x: {'met' if long / usual <= target else '**missed**'}" if target else ""
        )
        print_row(
            work, format_ms(long), format_ms(usual), f"{long / usual:.0f}x the time", target_status
        )


def bench_providers(_rust, size, _directory, snapshot):
    """The baseline is the minimum work that an SDK does for a request."""
    usage = {"prompt_tokens": 9, "completion_tokens": 3, "input_tokens": 9, "output_tokens": 3}
    text = "A reply. " * 100
    bodies = {
        "openai": {"choices": [{"message": {"content": text}}]},
        "anthropic": {"content": [{"type": "text", "text": text}]},
        "responses": {
            "output": [{"type": "message", "content": [{"type": "output_text", "text": text}]}]
        },
    }
    for name in ("openai", "anthropic", "responses") if size != "usual" else ():
        provider, asking, told = (
            getattr(lp.providers, name),
            create_live_agent(snapshot),
            create_live_agent(snapshot),
        )
        asked, recorded, dumped = measure_interleaved(
            create_timer(partial(provider.request, asking), 3),
            create_timer(
                partial(provider.record, told, {"model": "m", "usage": usage, **bodies[name]}, NOW),
                3,
            ),
            create_timer(partial(json.dumps, provider.request(asking)), 3),
        )
        print_comparison(f"`{name}.request`, {size}", asked, "`json.dumps` of it", dumped)
        print_row(f"`{name}.record`, {size}", format_ms(recorded), "", "", "")


def bench_listing(rust, root):
    paths, store = fill_directory(root, 5_000), lp.RunStore(root)

    def change_one_percent():
        for path in paths[::100]:
            path.write_bytes(path.read_bytes())

    first, as_dicts, reloaded, stored = measure_interleaved(
        create_timer(lambda: lp.RunStore(root).list_runs()),
        create_timer(lambda: [json.loads(path.read_bytes()) for path in root.glob("*/meta.json")]),
        create_timer(lambda _: store.list_runs(), prepare=change_one_percent),
        rust("scan", 1, root),
    )
    print_comparison("List 5,000 runs, first time", first, "as dicts", as_dicts, 0.8)
    print_comparison("The same", first, "Rust", stored)
    print_comparison("List them again, 1% changed", reloaded, "Rust", stored, 1.5)


def bench_journal(rust):
    store = lp.RunStore(RUNS.parent.parent / "journals/0.6.4")
    pending, points, stored = measure_interleaved(
        create_timer(lambda: store.load_journal("long").pending, 10),
        create_timer(
            lambda: deque((p.context for p in store.load_journal("long").points()), 0), 10
        ),
        rust("fold", 10, store.root / "long"),
    )
    print_comparison("A journal's pending turn", pending, "Rust's read and fold", stored, 2)
    print_comparison(
        "All its points, with their windows", points, "Rust's read and fold", stored, 1 / 3
    )


def bench_lane(root):
    turn_functions = list(map(create_turn_function, create_small_agents(1_000)))

    def save_all():
        for run_turn in turn_functions:
            lane.submit(run_turn())
        lane.flush()

    with lp.WriteLane(lp.RunStore(root)) as lane:
        (secs,) = measure_interleaved(create_timer(save_all), rounds=5)
    print_row(
        "1,000 small agents on one lane",
        f"{len(turn_functions) / secs:,.0f} durable saves/s",
        "",
        "",
        "",
    )


def main(scratch):
    print(describe_machine(), end="\n\n")
    rust, runs = start_rust(), list(build_sized_runs(scratch))
    print_heading("Work", "Ours", "Baseline", "Times as fast", "Target")
    bench_whole_turn(scratch)
    bench_database()
    bench_import()
    for bench in (
        bench_serving,
        bench_parsed_dict,
        bench_encode,
        bench_save_and_load,
        bench_providers,
    ):
        for run in runs:
            bench(rust, *run)
    bench_listing(rust, scratch / "many")
    bench_journal(rust)
    bench_replay(scratch)
    bench_history(scratch)
    bench_age(scratch)
    bench_lane(scratch / "lane")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
