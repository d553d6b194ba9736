"""Recordings, and helpers that several test files use."""

import json
import pickle
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import leviath_persistence as lp
from leviath_persistence.store.disk import system
from leviath_persistence.store.disk.names import TOMBSTONES as TOMBSTONES
from releases import DUMP as DUMP
from releases import FIXTURES, VECTORS_RELEASE, dump_normalized
from releases import LOAD as LOAD

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "docs/examples"
RUNS = FIXTURES / "runs"
RECORDED_STORE = lp.RunStore(RUNS / "0.6.4")
JOURNALS = FIXTURES / "journals"
ALL_RUNS = sorted(RUNS.glob("*/*"))
NOW = 1_800_000_000
SECRET = "not-a-real-secret-4f9c"
INTERRUPTED_ERROR = "the daemon exited while this run was active, and it could not be resumed"
MODEL_SETTINGS = "MODEL", "OPENAI_BASE_URL", "OPENAI_API_KEY"

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it is about POSIX")


def get_run_name(directory):
    return f"{directory.parent.name}/{directory.name}"


def load_full_document(kind):
    return json.loads((FIXTURES / f"vectors/full/{kind}.json").read_bytes())


def load_vectors(name):
    lines = (FIXTURES / f"vectors/{name}.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines]


def build_meta(**keys):
    return lp.load_meta(json.dumps(load_full_document("meta") | keys))


def dump_for_comparison(kind, model):
    """Return a dump for comparison with a vector."""
    return json.loads(dump_normalized(VECTORS_RELEASE, kind, model))


def build_nested_list(levels):
    return json.loads("[" * levels + "]" * levels)


def create_agent(run_id="run", now=NOW, **options):
    return lp.start_agent(
        "helper", "Help", ["plan", "work"], run_id=run_id, now_secs=now, **options
    )


def make_snapshot(run_id="run", now=NOW, **state):
    agent = create_agent(run_id, now)
    for name, value in state.items():
        setattr(agent.state, name, value)
    return lp.snapshot_agent(agent, now)


def save_agent(store, agent, now=NOW):
    store.save(snapshot := lp.snapshot_agent(agent, now))
    return snapshot


def reopen_store(store, **options):
    """Return another store on the same runs, as another process would have."""
    if isinstance(store, lp.RunStore):
        return lp.RunStore(store.root, **options)
    return store.reopen(**options)


def load_agent(store, run_id="run"):
    return lp.restore_agent(store.load(run_id))


def update_run(store, run_id="run", **state):
    """Load a run, set keys of its state, and save it."""
    agent = load_agent(store, run_id)
    for name, value in state.items():
        setattr(agent.state, name, value)
    return save_agent(store, agent)


def pickle_round_trip(value):
    return pickle.loads(pickle.dumps(value))


def read_record_kinds(store, run_id="run"):
    return [next(iter(json.loads(r))) for r in read_records(store.root / run_id / "run.lvr")]


def simulate_leviath_resume(store, run_id="run"):
    """Append a record to the run's journal, as Leviath does when it takes the run."""
    record = {"OwnershipChanged": {"machine_id": "m", "world_id": "w", "at": NOW}}
    path = store.root / run_id / "run.lvr"
    path.write_bytes(encode_journal([*(read_records(path) if path.exists() else []), record]))


def load_conversation_texts(store, run_id="run"):
    """Return the texts of the stored conversation."""
    return [lp.entry_text(entry) for entry in store.load_context(run_id).regions[1].entries]


def rewrite_meta(store, run_id, /, **keys):
    """Modify meta.json outside the store, as Leviath does."""
    path = store.root / run_id / "meta.json"
    path.with_suffix(".new").write_text(json.dumps(json.loads(path.read_bytes()) | keys))
    system.retry_on_sharing_violation(lambda: path.with_suffix(".new").replace(path))


def read_records(journal):
    """Return each record's bytes, parsed independently of the package."""
    data, offset, records = journal.read_bytes(), 6, []
    while offset < len(data):
        length = int.from_bytes(data[offset : offset + 8])
        records.append(data[offset + 8 : offset + 8 + length])
        offset += 8 + length
    return records


def encode_journal(records):
    encoded = (r if isinstance(r, bytes) else json.dumps(r).encode() for r in records)
    return b"LVR1\0\1" + b"".join(len(record).to_bytes(8) + record for record in encoded)


def read_files(directory):
    return {
        p.relative_to(directory).as_posix(): p.read_bytes()
        for p in directory.rglob("*")
        if p.is_file()
    }


def run_sql(store, statement, parameters=None):
    """Run SQL in a PostgreSQL store's schema, on a separate connection."""
    import psycopg

    options = f"-c search_path={store.schema}"
    with psycopg.connect(store.url, options=options, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description is not None else None


def dump_store(store):
    """Return all stored bytes, by file or by table and row."""
    if isinstance(store, lp.RunStore):
        return read_files(store.root)
    return {
        f"{table}/{index}": b" ".join(
            value if isinstance(value, bytes) else str(value).encode() for value in row
        )
        for table in ("runs", "transactions", "model_calls", "blobs")
        for index, row in enumerate(run_sql(store, f"SELECT * FROM {table} ORDER BY 1, 2"))
    }


def run_python(*arguments, interpreter=sys.executable, **options):
    command = [interpreter, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wait_until(predicate, timeout_secs=60):
    """Return the first true value of `predicate`. The timeout only prevents a hang."""
    deadline = time.monotonic() + timeout_secs
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"predicate is false after {timeout_secs} s"
        time.sleep(0.01)
    return value


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def start_process(*command, **options):
    process = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def list_root(root):
    """Return the sorted names in a runs directory, apart from its tombstones."""
    return sorted(path.name for path in root.iterdir() if path.name != TOMBSTONES)
