"""The documented backup procedure, on a directory that is being written."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import leviath_persistence as lp
from pages import extract_commands, find_code_blocks
from support import ROOT, create_agent, posix_only

pytestmark = [pytest.mark.slow, posix_only]

LEV_RUNS = Path(sys.executable).with_name("lev-runs")
PAGE = ROOT / "docs/operations.md"


def test_backup_of_active_run_loads_completely_with_blobs(tmp_path):
    store, agent, enough = (
        lp.RunStore(tmp_path / "runs", always_sync=False),
        create_agent(),
        threading.Event(),
    )
    commands = [
        command
        for _, text in find_code_blocks(PAGE, "console")
        for command in extract_commands(text)
    ]
    back_up_and_restore = [command for command in commands if "backup.tar" in command]

    def run_turn():
        agent.resume()
        agent.record_call(provider="acme", model="big", prompt_tokens=1)
        number = str(agent.state.iteration)
        agent.add_user_message([store.attach("run", number.encode(), "text/plain")])
        del agent.window.region("conversation").entries[:-3]
        agent.finish(number)
        store.save(agent)

    def write_continuously():
        while not enough.is_set():
            run_turn()

    run_turn()
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write_continuously)
        try:
            for _ in range(10):
                for command in ("rm -rf restored", *back_up_and_restore):
                    subprocess.run(command, shell=True, check=True, cwd=tmp_path)
                copy = lp.RunStore(tmp_path / "restored")
                saved = copy.load("run")
                blob = saved.context.regions[1].entries[-1].content[0].body
                assert copy.read_blob("run", blob.sha256).decode() == saved.answer
                assert int(saved.answer) == saved.meta.iteration == saved.stages[0].prompt_tokens
                copy.save(saved)
                subprocess.run([LEV_RUNS, "check", copy.root], check=True)
        finally:
            enough.set()
        writer.result()
