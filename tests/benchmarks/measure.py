"""Timing helpers and shared inputs for the benchmarks."""

import itertools
import json
import os
import platform
import random
import statistics
import time
from pathlib import Path

import pydantic

import leviath_persistence as lp

RUNS = Path(__file__).parent.parent / "fixtures/runs/0.6.4"
NOW = 1_800_000_000


def describe_machine():
    cpu = platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        names = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        cpu = names[0].partition(": ")[2] if names else cpu
    return (
        f"{cpu}, {os.cpu_count()} cores, {platform.system()}, "
        f"Python {platform.python_version()}, pydantic {pydantic.VERSION}"
    )


def create_timer(work, repeats=1, prepare=None):
    """Return a function that measures the mean seconds of `work`. `prepare` is not timed."""

    def run_round():
        inputs = [(prepare(),) if prepare else () for _ in range(repeats)]
        start = time.perf_counter()
        for arguments in inputs:
            work(*arguments)
        return (time.perf_counter() - start) / repeats

    return run_round


def measure_interleaved(*timers, rounds=31):
    """Return each timer's median, after one warm-up round.

    Timers run in shuffled order, so that noise and disk writes affect all equally.
    """
    times, shuffler = {run: [] for run in timers if run}, random.Random(0)
    for _ in range(rounds + 1):
        for run in shuffler.sample(list(times), len(times)):
            times[run].append(run())
    return [run and statistics.median(times[run][1:]) for run in timers]


def format_ms(secs):
    return f"{secs * 1e3:,.0f} ms" if secs >= 0.1 else f"{secs * 1e3:.3g} ms"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(*cells):
    print_row(*cells)
    print("|" + "---|" * len(cells))


def create_live_agent(snapshot):
    agent = lp.restore_agent(snapshot)
    agent.state.status = lp.AgentStatus.ACTIVE
    agent.final_output, agent.flags.produced_output = None, False
    agent.metadata.agent_path = ""  # Without a blueprint, Leviath does not resume the run.
    agent.ledger.enter(agent.ledger.current_index, NOW)
    return agent


def create_small_agents(count):
    recorded = lp.RunStore(RUNS).load("complete")
    agents = [create_live_agent(recorded) for _ in range(count)]
    for number, agent in enumerate(agents):
        agent.metadata.run_id = f"run-{number}"
    return agents


def create_turn_function(agent):
    """Return a function that runs one turn and returns its snapshot.

    Each new entry is built from the values of the evicted one, so the size is constant.
    """
    entries = agent.window.region("conversation").entries
    fields = itertools.cycle([entry.model_dump(mode="json") for entry in entries])
    clock = itertools.count(NOW)

    def run_turn():
        now, values = next(clock), next(fields)
        agent.record_call(now, "acme", "big-1", 1200, 80, cost_usd=0.004, cost_reported=True)
        # Slicing allocates a new string, like a model's reply.
        content = values["content"]
        entries.append(lp.RegionEntrySnapshot(**{**values, "content": content[:1] + content[1:]}))
        del entries[0]
        return lp.snapshot_agent(agent, now)

    return run_turn


def encode_snapshot(snapshot):
    return {
        "context.json": lp.dump_context(snapshot.context),
        "stages.json": lp.dump_stages(snapshot.stages),
        "meta.json": lp.dump_meta(snapshot.meta),
    }


def fill_directory(root, count):
    """Create `count` runs with only a meta.json each, cycling through the recordings."""
    metas = [json.loads(path.read_bytes()) for path in sorted(RUNS.glob("*/meta.json"))]
    paths = []
    for number, meta in zip(range(count), itertools.cycle(metas)):
        run_id = f"{meta['agent_name']}-{NOW - number}-{number:012x}"
        (root / run_id).mkdir(parents=True)
        paths.append(root / run_id / "meta.json")
        meta = meta | {"run_id": run_id, "started_at": NOW - number}
        paths[-1].write_text(json.dumps(meta, indent=2, ensure_ascii=False), "utf-8")
    return paths


def print_comparison(work, local, name, baseline, target=None):
    """Print one row. `target` is the minimum ratio of the baseline's time to this package's."""
    if baseline is None:
        return print_row(work, format_ms(local), f"{name}: needs cargo", "", "")
    speed = baseline / local
    target_status = (
        "" if target is None else f"{target:.3g}x: {'met' if speed >= target else '**missed**'}"
    )
    print_row(
        work, format_ms(local), f"{name}: {format_ms(baseline)}", f"{speed:.2f}x", target_status
    )
