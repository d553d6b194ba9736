"""Inputs that must not be expanded in memory."""

import os
import random
import tracemalloc

from support import create_agent, save_agent


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_fork_memory_is_proportional_to_hexadecimal_text(store):
    agent = create_agent()
    part = store.attach("run", b"firmware", "text/plain")
    agent.add_user_message([part, random.Random(0).randbytes(50_000).hex()])
    save_agent(store, agent)
    assert measure_peak_bytes(lambda: store.fork("run", "fork", at=0)) < 4_000_000
    assert store.read_blob("fork", part.body.sha256) == b"firmware"


def test_listing_reads_a_zero_filled_tail_in_chunks(store):
    save_agent(store, create_agent())
    os.truncate(store.root / "run/run.lvr", 64 * 2**20)
    assert measure_peak_bytes(store.list_runs) < 8 * 2**20
    assert [meta.run_id for meta in store.list_runs().runs] == ["run"]
