"""A file-by-file copy of a live run loads as one of the run's committed states."""

import shutil
from itertools import product

import pytest

import leviath_persistence as lp
from support import NOW, create_agent, load_agent, read_files, save_agent

FILES = ["context.json", "final_output", "meta.json", "run.lvr", "stages.json"]


def run_turn(agent, number):
    agent.resume(NOW + number)
    agent.record_call(NOW + number, "acme", "big", 10, cost_usd=1)
    agent.add_assistant_turn(f"turn {number}")


def restore_backup(tmp_path, files):
    shutil.rmtree(tmp_path / "copy", ignore_errors=True)
    (tmp_path / "copy/run").mkdir(parents=True)
    for name, data in files.items():
        if data is not None:
            (tmp_path / "copy/run" / name).write_bytes(data)
    return lp.RunStore(tmp_path / "copy", always_sync=False)


@pytest.mark.parametrize(
    "ends", [lambda agent: agent.finish("last", NOW + 2), lambda agent: agent.cancel(NOW + 2)]
)
def test_backup_loads_with_files_from_different_saves(store, tmp_path, ends):
    agent, states, moments = create_agent(), [], []
    for number, end in enumerate([lambda agent: agent.finish("first", NOW), id, ends]):
        run_turn(agent, number)
        end(agent)
        states.append(save_agent(store, agent, NOW + number))
        moments.append(read_files(store.root / "run"))

    for ages in product(range(3), repeat=len(FILES)):
        age_of = dict(zip(FILES, ages, strict=True))
        copy = restore_backup(
            tmp_path, {name: moments[age].get(name) for name, age in age_of.items()}
        )
        expected = states[age_of["run.lvr"]]
        assert copy.load("run") == expected and copy.list_runs().runs == [expected.meta]


@pytest.mark.parametrize("share", [0.1, 0.5, 0.99])
def test_backup_loads_with_journal_copied_during_save(store, tmp_path, share):
    agent = create_agent()
    run_turn(agent, 0)
    first = save_agent(store, agent)
    start = (store.root / "run/run.lvr").stat().st_size
    run_turn(agent, 1)
    agent.finish("done", NOW + 1)
    save_agent(store, agent, NOW + 1)
    files = read_files(store.root / "run")
    files["run.lvr"] = files["run.lvr"][: start + int(share * (len(files["run.lvr"]) - start))]

    copy = restore_backup(tmp_path, files)
    assert copy.load("run") == first
    run_turn(reloaded := load_agent(copy), 2)
    assert save_agent(copy, reloaded, NOW + 2) == copy.load("run")
    assert [entry.content for entry in copy.load_journal("run").transcript()] == [
        "turn 0",
        "turn 2",
    ]
    assert "final_output" not in read_files(copy.root / "run")
