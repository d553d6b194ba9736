"""Four processes take turns on one run while they and the server are killed."""

import random
import subprocess
import sys
import time
from collections import Counter

import pytest

import leviath_persistence as lp
from support import create_agent, run_sql, save_agent, wait_until

pytestmark = pytest.mark.postgres

WORKER = """
import os, sys, uuid
import leviath_persistence as lp
from leviath_persistence.postgres import PostgresRunStore

store = PostgresRunStore(sys.argv[1], schema=sys.argv[2])
log_fd = os.open(sys.argv[3], os.O_WRONLY | os.O_APPEND)
while True:
    text = uuid.uuid4().hex
    try:
        with lp.hold(store, "run", timeout_secs=60) as agent:
            agent.add_user_message(text)
            agent.record_call(provider="acme", model=text, prompt_tokens=1, cost_usd=1)
            del agent.window.region("conversation").entries[:-5]
    except (lp.RunTakenOver, lp.StorageError):
        continue
    os.write(log_fd, f"{text}\\n".encode())
"""


def test_acknowledged_turns_are_stored_exactly_once(server, database_store, tmp_path):
    store, log, rng = database_store, tmp_path / "acknowledged", random.Random(0)
    save_agent(store, create_agent())
    log.touch()
    command = [sys.executable, "-c", WORKER, server.url, store.schema, log]
    workers = [subprocess.Popen(command) for _ in range(4)]
    try:
        for round_index in range(12):
            count = len(log.read_text().split())
            wait_until(lambda count=count: len(log.read_text().split()) > count + 10)
            time.sleep(rng.random() / 50)
            assert [worker.poll() for worker in workers] == [None] * 4
            if round_index % 3 == 2:
                server.restart()
            else:
                workers[0].kill()
                workers.pop(0).wait()
                workers.append(subprocess.Popen(command))
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    server.restart()

    texts = Counter(map(lp.entry_text, store.load_journal("run").transcript()))
    assert set(texts.values()) == {1} and texts.keys() >= set(log.read_text().split())
    assert Counter(model for (model,) in run_sql(store, "SELECT model FROM model_calls")) == texts
    assert store.load_meta("run").cost_usd == len(texts)
