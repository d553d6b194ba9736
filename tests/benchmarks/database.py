"""The PostgreSQL store, against LangGraph's `PostgresSaver` on the same private server."""

import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psycopg
from langgraph.checkpoint.postgres import PostgresSaver
from measure import (
    NOW,
    create_timer,
    format_ms,
    measure_interleaved,
    print_comparison,
    print_row,
)
from whole_turn import EARLIER_TURNS, create_graph_chat, create_store_chat

import leviath_persistence as lp
from leviath_persistence.postgres.store import PostgresRunStore

sys.path.append(str(Path(__file__).parent.parent))
from postgres_server import PostgresServer, find_binary_directory

_COPY_RUN = """
INSERT INTO listing.runs
SELECT 'run-' || n, CASE WHEN n % 50 = 0 THEN 'error' ELSE 'complete' END, 'agent-' || n % 20,
    'run-' || n / 10, started_at + n, started_at + n::bigint * 7919 % 100000,
    n % 500 = 0, n % 300 = 0, jsonb_build_object('user', 'u' || n % 2000, 'team', 't' || n % 5),
    journal_id, 0, '', '{}', meta
FROM listing.runs, generate_series(1, 100000) AS n;
ANALYZE listing.runs
"""
_FILTERS = (
    {"labels": {"user": "u7"}, "order": "activity"},
    {"labels": {"team": "t1"}},
    {"status": "error", "order": "activity"},
    {"agent": "agent-3"},
    {"parent": "run-77"},
    {"needs_person": True},
    {"idle_for": 600, "now_secs": NOW + 200_000},
)


class Session:
    def __init__(self, server, cleanup):
        self.server, self.cleanup = server, cleanup
        self.connection = cleanup.enter_context(psycopg.connect(server.url, autocommit=True))

    def open_store(self, schema):
        store = self.cleanup.enter_context(PostgresRunStore(self.server.url, schema=schema))
        store.create_tables()
        return store

    def open_saver(self, schema):
        self.connection.execute(f"CREATE SCHEMA {schema}")
        url = f"{self.server.url}&options=-csearch_path%3D{schema}"
        saver = self.cleanup.enter_context(PostgresSaver.from_conn_string(url))
        saver.setup()
        return saver

    def measure_megabytes(self, schema):
        self.connection.execute("VACUUM FULL")
        statement = (
            "SELECT sum(pg_total_relation_size(oid)) / 1e6 FROM pg_class"
            " WHERE relnamespace = %s::regnamespace AND relkind = 'r'"
        )
        return self.connection.execute(statement, [schema]).fetchone()[0]


def bench_turns(session):
    for max_entries in 20, 200:
        open_store = partial(session.open_store, f"chat_{max_entries}")
        local, graph = measure_interleaved(
            create_timer(create_store_chat(open_store, max_entries), 10),
            create_timer(
                create_graph_chat(session.open_saver(f"graph_{max_entries}"), max_entries), 10
            ),
        )
        print_comparison(f"A turn on PostgreSQL, {max_entries} entries", local, "a graph", graph, 2)


def bench_space(session):
    for run_turn in (
        create_store_chat(partial(session.open_store, "space"), 200),
        create_graph_chat(session.open_saver("graph_space"), 200),
    ):
        for _ in range(1_000 - EARLIER_TURNS):
            run_turn()
    local, graph = map(session.measure_megabytes, ("space", "graph_space"))
    sizes = f"{local:.1f} MB", f"`PostgresSaver`: {graph:.0f} MB", f"1/{graph / local:.0f}"
    print_row("1,000 turns on PostgreSQL, 200 entries", *sizes, "")


def bench_age(session):
    old, new = (create_store_chat(partial(session.open_store, name), 20) for name in ("old", "new"))
    for _ in range(10_000 - EARLIER_TURNS):
        old()
    late, early = measure_interleaved(create_timer(old, 3), create_timer(new, 3))
    print_comparison("A turn on PostgreSQL after 10,000 turns", late, "after 150", early)


def bench_listing(session):
    store = session.open_store("listing")
    store.save(lp.start_agent("chat", "Help", ["chat"], now_secs=NOW))
    session.connection.execute(_COPY_RUN)
    timers = [create_timer(partial(store.list_runs, limit=50, **filters)) for filters in _FILTERS]
    times = measure_interleaved(*timers)
    target_status = "met" if max(times) < 0.01 else "**missed**"
    time_range = f"{format_ms(min(times))} to {format_ms(max(times))}"
    print_row(
        "A filtered page of 50 in 100,000 runs", time_range, "", "", f"10 ms: {target_status}"
    )


def bench_database(benchmarks=(bench_turns, bench_listing, bench_space, bench_age)):
    if find_binary_directory() is None:
        return print_row("PostgreSQL is not installed, so its benchmarks are omitted", *[""] * 4)
    with PostgresServer() as server:
        for bench in benchmarks:
            with ExitStack() as cleanup:
                bench(Session(server, cleanup))
