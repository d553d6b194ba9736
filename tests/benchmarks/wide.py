"""`make bench-wide`: every interface at two sizes, on inputs unlike the recorded runs."""

import asyncio
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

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
    print_heading,
    print_row,
)

import leviath_persistence as lp

LEV_RUNS = Path(sys.executable).with_name("lev-runs")


def build_tool_call(number):
    rows = [{"id": n, "name": f"row {n}", "tags": ["a", "b"], "score": n / 7} for n in range(200)]
    return lp.SerializedToolCall(id=str(number), name="insert", arguments={"rows": rows})


# A function that adds entry n, and the entry count of the smaller run.
SHAPES = {
    "tiny entries": (lambda agent, n: agent.add_user_message(f"ok {n}"), 5_000),
    "1 MB entries": (lambda agent, n: agent.add_user_message(f"line {n:4}\n" * 100_000), 3),
    "non-ASCII entries": (lambda agent, n: agent.add_user_message(f"調査 {n} 🦀 café " * 80), 300),
    "large tool calls": (lambda agent, n: agent.add_assistant_turn("", [build_tool_call(n)]), 30),
}


def measure_median(work, prepare=None, repeats=1):
    return measure_interleaved(create_timer(work, repeats, prepare), rounds=3)[0]


def time_command(store, *arguments):
    line = [LEV_RUNS, "--dir", store.root, *arguments]
    return create_timer(
        lambda: subprocess.run(
            line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True
        )
    )()


def measure_megabytes(make):
    tracemalloc.start()
    retained = make()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    del retained
    return f"{held / 1e6:,.1f} MB"


async def measure_stall(work):
    task, longest = asyncio.create_task(work), 0.0
    while not task.done():
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - before - 0.001)
    await task
    return longest


def measure_max_stall(work):
    return asyncio.run(measure_stall(work()))


async def drain_changes(changes):
    async for _ in changes:
        drain_changes.count += 1


def measure_idle_cost(followers, first_changes=0):
    """Measure the idle CPU share of the watchers, and the event loop's longest stall."""
    share = []

    async def main():
        drain_changes.count, tasks = 0, list(map(asyncio.create_task, followers))
        while await asyncio.sleep(0.5) or drain_changes.count < first_changes:
            pass
        before = time.process_time()
        await asyncio.sleep(5)
        share.append((time.process_time() - before) / 5)
        stall = await measure_stall(asyncio.sleep(3))
        for task in tasks:
            task.cancel()
        return stall

    stall = asyncio.run(main())
    return f"{share[0]:.1%}", stall


def run_turn(agent):
    agent.resume()
    agent.add_user_message("A question. " * 20)
    thought = {"type": "thinking", "thinking": "Hm. " * 100, "signature": "s" * 300}
    reply = {"model": "m", "content": [thought, {"type": "text", "text": "An answer. " * 100}]}
    lp.providers.anthropic.request(agent)
    agent.finish(lp.providers.anthropic.record(agent, reply).content)


def bench_chat(store, count):
    """Each turn uses a new `hold`, and the window retains 100 turns."""

    def turn():
        with lp.hold(store, "run", start=lambda: lp.start_agent("chat", "", ["chat"])) as agent:
            del agent.window.region("conversation").entries[:-200]
            run_turn(agent)

    def undo_turn():
        with lp.hold(store, "run") as agent:
            _latest, previous = itertools.islice(store.load_journal("run").points(reverse=True), 2)
            agent.rewind(previous)

    def load_without_views():
        (store.root / "run/context.json").unlink(missing_ok=True)
        store.load("run")

    for _ in range(count):
        turn()
    agent, journal = lp.restore_agent(store.load("run")), store.load_journal("run")
    yield "size of run.lvr", f"{(store.root / 'run/run.lvr').stat().st_size / 1e6:,.1f} MB"
    yield "`hold` with a turn", measure_median(turn)
    yield "`anthropic.request`", measure_median(lambda: lp.providers.anthropic.request(agent))
    yield "`transcript`", measure_median(journal.transcript)
    yield "`model_calls`", measure_median(lambda: journal.model_calls)
    yield "undo, through `points` and `rewind`", measure_median(undo_turn)
    yield "`fork(at=)`", measure_median(lambda: store.fork("run", at=count - 1))
    yield "`lev-runs show --history`", time_command(store, "show", "run", "--history")
    yield "`load` with the window from the journal", measure_median(load_without_views)
    yield "`compact_journal`", create_timer(lambda: store.forget_history("run"))()


def bench_single_run(store, add, count):
    def build():
        agent = lp.start_agent("helper", "Help", ["work"], run_id="run", now_secs=NOW)
        for number in range(count):
            add(agent, number)
        return agent

    def restore_and_encode():
        agent = create_live_agent(store.load("run"))
        encode_snapshot(lp.snapshot_agent(agent, NOW))
        return agent

    agent, rng = build(), random.Random(0)
    store.save(snapshot := lp.snapshot_agent(agent, NOW))
    data, turn = lp.dump_context(snapshot.context), create_turn_function(agent)
    entries = agent.window.region("conversation").entries

    def edit_middle_entry():
        at = rng.randrange(count)
        entries[at] = entries[at].model_copy(update={"tokens": at})
        encode_snapshot(lp.snapshot_agent(agent, NOW))

    def run_held_turn():
        with lp.hold(store, "run") as held:
            run_turn(held)

    async def run_async_held_turn():
        async with lp.hold(store, "run") as held:
            run_turn(held)

    yield "size of context.json", f"{len(data) / 1e6:,.1f} MB"
    yield "memory of the agent", measure_megabytes(restore_and_encode)
    yield "(memory of `json.loads`)", measure_megabytes(lambda: json.loads(data))
    yield "add every entry", measure_median(build)
    yield "first encode", measure_median(lp.dump_context, lambda: lp.load_context(data))
    yield "(`json.dumps`)", measure_median(json.dumps, lambda: json.loads(data))
    yield "`load_context`", measure_median(lambda: lp.load_context(data))
    yield "(`json.loads`)", measure_median(lambda: json.loads(data))
    yield "`restore_agent`", measure_median(lambda: lp.restore_agent(snapshot))
    yield "encode a turn", measure_median(lambda: encode_snapshot(turn()), repeats=5)
    yield "encode an edit in the middle", measure_median(edit_middle_entry, repeats=5)
    yield "save a turn", measure_median(lambda: store.save(turn()), repeats=5)
    for name in ("openai", "anthropic", "responses"):
        yield (
            f"`{name}.request`",
            measure_median(partial(getattr(lp.providers, name).request, agent)),
        )
    yield "`hold` with a turn", measure_median(run_held_turn)
    yield "`async hold` with a turn", measure_median(lambda: asyncio.run(run_async_held_turn()))
    yield "`fork`", measure_median(lambda: store.fork("run"))
    yield "`compact_journal`", measure_median(lambda: store.forget_history("run"))
    yield "`lev-runs show`", time_command(store, "show", "run")
    yield "`lev-runs show --context`", time_command(store, "show", "run", "--context")
    yield "`lev-runs check`", time_command(store, "check", store.root / "run")


def bench_many_runs(store, count):
    fill_directory(store.root, count)

    async def watch():
        changes = lp.watch_runs(lp.RunStore(store.root))
        for _ in range(count):
            await anext(changes)

    yield "`list_runs`, first time", measure_median(lambda: lp.RunStore(store.root).list_runs())
    yield "memory of the listing", measure_megabytes(store.list_runs)
    yield "`list_runs` again", measure_median(store.list_runs)
    yield "a filtered page", measure_median(lambda: store.list_runs(needs_person=True, limit=50))
    yield "a page by activity", measure_median(lambda: store.list_runs(order="activity", limit=50))
    runs = store.list_runs().runs
    yield "`run_tree`", measure_median(lambda: lp.run_tree(runs))
    yield "`total_runs`", measure_median(lambda: lp.total_runs(runs))
    yield "`restore_unfinished`", create_timer(lambda: lp.restore_unfinished(store))()
    yield "longest loop stall in `watch_runs`", measure_max_stall(watch)
    for many in (1, 100):
        cpu, stall = measure_idle_cost(
            [drain_changes(lp.watch_runs(store)) for _ in range(many)], count * many
        )
        yield f"idle CPU, {many} watching", cpu
        yield f"longest idle stall, {many} watching", stall
    live = [run.run_id for run in runs if not lp.has_stopped(run)]
    for many in (1, 1_000):
        cpu, stall = measure_idle_cost(
            [lp.wait_for_run(store, r, timeout_secs=None) for r in live[:many]]
        )
        yield f"idle CPU, {many:,} waiting", cpu
        yield f"longest idle stall, {many:,} waiting", stall
    for arguments in (
        "ls",
        "ls --json",
        "stats",
        "stats --by model",
        "stats --by day",
        "prune --older-than 1d",
        f"show {runs[0].run_id[:-1]}",
    ):
        yield (
            f"`lev-runs {arguments.split(' ' + runs[0].agent_name)[0]}`",
            time_command(store, *arguments.split()),
        )
    for run in runs:
        if run.final_output:
            (store.root / run.run_id / "final_output").write_bytes(b"x" * run.final_output.bytes)
    yield "`lev-runs check`", time_command(store, "check")


def bench_many_agents(store, count):
    agents = create_small_agents(count)

    def run_turns(some):
        for agent in some:
            agent.record_call(NOW, "acme", "big-1", 100)
            agent.add_user_message("next")

    async def run_host():
        for first in range(0, count, 10):
            run_turns(agents[first : first + 10])
            dispatcher.tick(agents, NOW)
            await asyncio.sleep(0)
        await lane.aflush()

    def append():
        for number in range(100 * count):
            lane.append_line(f"run-{number % count}", 0, "a line of output")
        lane.flush()

    with lp.WriteLane(store) as lane, lp.SnapshotDispatcher(lane) as dispatcher:

        def prepare():
            lane.flush()
            run_turns(agents)

        def tick_and_flush(_):
            dispatcher.tick(agents, NOW)
            lane.flush()

        def poll_for_cancels():
            dispatcher.tick(agents, next(seconds))
            lane.flush()

        yield (
            "a tick in which all changed",
            measure_median(lambda _: dispatcher.tick(agents, NOW), prepare),
        )
        yield (
            "that tick and its flush",
            measure_median(tick_and_flush, prepare),
        )
        seconds = itertools.count(NOW + 1)
        yield "an idle second's look for cancels", measure_median(poll_for_cancels)
        yield "longest loop stall, 10 changes a tick", measure_max_stall(run_host)
        yield "100 lines each, flushed", measure_median(append)


def bench_busy_host(store, count):
    """Save on a lane while the host's thread is CPU-bound, and releases the GIL only on request."""
    turn_functions, usual_interval = (
        list(map(create_turn_function, create_small_agents(count))),
        sys.getswitchinterval(),
    )

    def save_all():
        for run_turn in turn_functions:
            lane.submit(run_turn())
        flushed = waiter.submit(lane.flush)
        while not flushed.done():
            sum(range(1_000))

    with lp.WriteLane(store) as lane, ThreadPoolExecutor(1) as waiter:
        yield "save each once", measure_median(save_all)
        sys.setswitchinterval(0.0002)
        yield "with `sys.setswitchinterval(0.0002)`", measure_median(save_all)
        sys.setswitchinterval(usual_interval)


def measure_lane_lag(store, agent_count, duration_secs=25, tick_secs=0.05):
    """Each agent replaces one entry on every tick, so the lane can skip no snapshot."""
    agents = [
        lp.start_agent("browser", "", ["work"], run_id=f"run-{index}")
        for index in range(agent_count)
    ]
    tick_times = []
    max_lag_secs = 0.0
    with lp.WriteLane(store) as lane, lp.SnapshotDispatcher(lane) as dispatcher:
        deadline = time.monotonic() + duration_secs
        while (tick_time := time.monotonic()) < deadline:
            tick_times.append(tick_time)
            for agent in agents:
                agent.window.region("conversation").entries.clear()
                agent.add_user_message(f"observation {len(tick_times)} " * 100)
                agent.record_call(provider="acme", model="big", prompt_tokens=1, cost_usd=0.01)
            dispatcher.tick(agents)
            if len(tick_times) == 1:
                lane.flush()
            sampled_run_id = agents[len(tick_times) % agent_count].metadata.run_id
            saved_tick_count = store.load_meta(sampled_run_id).iteration
            if saved_tick_count < len(tick_times):
                max_lag_secs = max(max_lag_secs, time.monotonic() - tick_times[saved_tick_count])
            time.sleep(max(0, tick_time + tick_secs - time.monotonic()))
    yield "ticks in 25 s, at most 20 a second", str(len(tick_times))
    yield "largest lag of the disk (target: under 1 s)", max_lag_secs


def bench_long_ledger(_store, count):
    agent = lp.start_agent("helper", "Help", [f"stage-{n}" for n in range(count)], now_secs=NOW)
    for visit in range(128 * count):
        agent.enter_stage(visit % count, NOW)
    agent.add_user_message("first")
    run_turn, data = create_turn_function(agent), lp.dump_stages(agent.ledger.records)
    yield "encode a turn", measure_median(lambda: encode_snapshot(run_turn()), repeats=20)
    yield "`enter_stage`", measure_median(lambda: agent.enter_stage(0, NOW), repeats=20)
    yield "`load_stages`", measure_median(lambda: lp.load_stages(data))


def bench_evicting_journal(store, steps):
    """A full window of 200 entries, which each step replaces."""
    directory, meta = store.root / "run", json.loads((RUNS / "running/meta.json").read_bytes())
    directory.mkdir()
    (directory / "meta.json").write_text(json.dumps(meta))
    with (directory / "run.lvr").open("wb") as file:
        file.write(b"LVR1\0\1")
        for step in range(steps):
            entries = [{"content": f"{n} " * 50, "tokens": 1} for n in range(step, step + 200)]
            region = {
                "name": "conversation",
                "kind": "sliding_window",
                "entries": entries,
                "current_tokens": 200,
                "max_tokens": 999,
            }
            delta = {
                "stage_name": "s",
                "total_tokens": 200,
                "max_tokens": 999,
                "regions": [{"Set": region}],
            }
            record = json.dumps({"Progress": {"meta": meta, "delta": delta, "at": NOW}}).encode()
            file.write(len(record).to_bytes(8) + record)
    journal = store.load_journal("run")
    yield "size of run.lvr", f"{(directory / 'run.lvr').stat().st_size / 1e6:,.1f} MB"
    yield "`pending`", measure_median(lambda: journal.pending)
    yield "`transcript`", measure_median(journal.transcript)
    yield "`fork`", measure_median(lambda: store.fork("run"))
    yield "`lev-runs show`", time_command(store, "show", "run")
    yield "`lev-runs history`", time_command(store, "history", "run")


def bench_large_files(store, size):
    agent, text = lp.start_agent("helper", "Help", ["work"], run_id="run"), "é" * (size // 2)
    blobs = (number.to_bytes(size) for number in range(9))
    yield "`finish`", measure_median(lambda: agent.finish(text, NOW))
    store.save(lp.snapshot_agent(agent, NOW))
    yield "`load_answer`", measure_median(lambda: store.load_answer("run"))
    yield (
        "`wait_for_run`",
        measure_median(lambda: asyncio.run(lp.wait_for_run(store, "run", timeout_secs=9))),
    )
    yield (
        "`write_blob`",
        measure_median(lambda data: store.write_blob("run", data), lambda: next(blobs)),
    )
    yield (
        "`read_blob`",
        measure_median(
            lambda h: store.read_blob("run", h), lambda: store.write_blob("run", bytes(size))
        ),
    )


def compare_sizes(title, bench, count, *arguments):
    results = []
    for size in (count, 10 * count):
        with tempfile.TemporaryDirectory() as root:
            results.append(dict(bench(lp.RunStore(root), *arguments, size)))
    print_row(f"**{title}**", f"**{count:,}**", f"**{10 * count:,}**")
    for name in results[0]:
        print_row(
            name, *(r[name] if isinstance(r[name], str) else format_ms(r[name]) for r in results)
        )


def bench_memory_growth():
    run_turn = create_turn_function(create_live_agent(lp.RunStore(RUNS).load("long")))
    tracemalloc.start()
    held = []
    for count in (10_000, 90_000):
        for _ in range(count):
            encode_snapshot(run_turn())
        held.append(f"{tracemalloc.get_traced_memory()[0] / 1e6:.2f} MB")
    tracemalloc.stop()
    print_row("**turns that are encoded but never saved**", "**10,000**", "**100,000**")
    print_row("memory", *held)


if __name__ == "__main__":
    print(describe_machine(), end="\n\n")
    print_heading("Work", "Smaller", "Ten times that")
    for shape, (add_entry, entry_count) in SHAPES.items():
        compare_sizes(shape, bench_single_run, entry_count, add_entry)
    compare_sizes("turns of a chat", bench_chat, 100)
    compare_sizes("runs in a directory", bench_many_runs, 5_000)
    compare_sizes("agents on one lane", bench_many_agents, 100)
    compare_sizes("agents of a host that never waits", bench_busy_host, 5)
    compare_sizes("agents that replace an entry on every tick", measure_lane_lag, 5)
    compare_sizes("stages of 128 visits", bench_long_ledger, 3)
    compare_sizes("steps of a journal that evicts", bench_evicting_journal, 100)
    compare_sizes("bytes of answer or blob", bench_large_files, 1_000_000)
    bench_memory_growth()
