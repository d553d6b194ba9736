"""The package is imported before gevent's monkey patch, as under `gunicorn --preload`."""

import pytest

from support import load_conversation_texts, posix_only, run_python

pytestmark = [pytest.mark.slow, posix_only]

WORKER = """
import sys
from leviath_persistence import *
from gevent import monkey, joinall, sleep, spawn
monkey.patch_all()

store = RunStore(sys.argv[1])
with WriteLane(store) as lane, SnapshotDispatcher(lane) as dispatcher:
    dispatcher.tick([start_agent("helper", "Help", ["plan"], run_id="run")])
    lane.flush(timeout_secs=30)

def run_turn():
    with hold(store, "run", timeout_secs=30) as agent:
        sleep(0.01)
        agent.add_user_message(str(len(store.list_runs().runs)))

joinall([spawn(run_turn) for _ in range(5)], raise_error=True)
"""


def test_lane_and_hold_work_after_a_late_monkey_patch(store):
    run_python("-c", WORKER, store.root, timeout=60)
    assert load_conversation_texts(store) == ["1"] * 5
