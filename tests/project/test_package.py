"""The package's interface for an importing program."""

import os
import re
import sys
from types import ModuleType

import pytest

import leviath_persistence as lp
from support import ROOT, run_python

CONSUMER = """
from typing import assert_never, assert_type

import leviath_persistence as lp
from leviath_persistence.postgres import PostgresRunStore


def role(entry: lp.RegionEntrySnapshot) -> str:
    match entry.kind:
        case lp.AssistantTurn() as turn:
            return turn.tool_calls[0].name
        case lp.ToolResult(tool_name=name):
            return name
        case lp.Text() | lp.UserMessage():
            return lp.entry_text(entry)
        case _:
            assert_never(entry.kind)


def outstanding(reason: lp.WaitReason | None) -> int:
    match reason:
        case lp.Children() | lp.FanOutWorkers():
            return reason.outstanding
        case lp.NeedsSetup(blocker=blocker):
            assert_type(blocker, lp.SetupBlocker)
            return 0
        case _:
            return 0


async def host(store: lp.RunStore) -> str | None:
    agent = lp.start_agent("helper", "Help", ["plan"])
    agent.add_assistant_turn("", [lp.SerializedToolCall(id="c", name="ls", arguments={"a": [1]})])
    agent.flags = lp.RunOutcomeFlags(modified_files=["a.py"])
    agent.flags.searches_run += 1
    assert_type(agent.flags.model_dump_json(), str)
    agent.add_user_message("", taint="Private", key=None)
    agent.record_call(5, "acme", "big", 1, completion_tokens=2, cost_usd=0.1)
    agent.totals.record_call(1, 2)
    lp.start_agent("helper", "Help", ["plan"], title="", labels={})
    lp.start_agent("helper", "Help", ["plan"], titel="")  # type: ignore
    agent.add_assistant_turn("", resoning="")  # type: ignore
    agent.add_user_message("", taint="Secret")  # type: ignore
    agent.record_call(5, "acme", "big", 1, cost=0.1)  # type: ignore
    agent.flags.serches_run = 1  # type: ignore
    lp.Text()
    assert_type(lp.providers.openai.record(agent, {}, 5).kind.tool_calls[0].name, str)
    assert_type(agent.add_assistant_turn("").kind, lp.AssistantTurn)
    agent.record_call(provider="acme", model="big", prompt_tokens=1)
    agent.record_call(now_secs=5, provider="acme", model="big", prompt_tokens=1)
    agent.record_call(provider="acme")  # type: ignore
    database_store = PostgresRunStore("postgresql:///app")
    lp.hold(database_store, "run")
    lp.providers.openai.request(agent, database_store)
    lp.WriteLane(database_store)  # type: ignore
    database_store.fork("run")  # type: ignore
    agent.final_output = lp.FinalOutput("Done.", "plan", 5)
    assert_type(agent.final_output.truncated, bool)
    assert_type(store.list_runs().runs[0].cost_usd, float | None)
    assert_type(store.load_meta("run").iteration, int)
    lp.RegionEntrySnapshot(content="", tokens=0, taitn="")  # type: ignore
    async with lp.WriteLane(store, print) as lane:
        lane.submit(lp.snapshot_agent(agent, 5))
    return (await lp.wait_for_run(store, "run", timeout_secs=1)).answer
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "checker",
    [("mypy", "--strict"), ("pyright", "--pythonpath", sys.executable)],
    ids=lambda c: c[0],
)
def test_consumer_passes_type_check(tmp_path, checker):
    if checker[0] == "pyright" and "UNDER_WINE" in os.environ:
        pytest.skip("node does not start under Wine 8")
    # Both checkers reject an unused ignore comment, so each marked error must be detected.
    (tmp_path / "consumer.py").write_text(
        "# pyright: strict, reportUnnecessaryTypeIgnoreComment=true" + CONSUMER
    )
    # Disable the check for a new version.
    offline = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    output_text = run_python("-m", *checker, "consumer.py", cwd=tmp_path, env=offline)
    assert "no issues" in output_text or "0 errors" in output_text


def test_all_lists_exactly_the_public_names():
    values = {name: getattr(lp, name) for name in dir(lp)}
    public = {n for n, v in values.items() if n[0] != "_" and not isinstance(v, ModuleType)}
    assert public == set(lp.__all__)
    errors = [v for v in values.values() if isinstance(v, type) and issubclass(v, Exception)]
    assert errors and all(issubclass(error, lp.PersistenceError) for error in errors)


def test_import_starts_no_thread_and_installs_no_hook():
    watch = "import atexit, os, pydantic, threading; atexit.register = os.register_at_fork = None"
    preloaded = "import logging, uuid, weakref, random, tempfile, concurrent.futures.thread"
    program = (
        f"{preloaded}; {watch}; from leviath_persistence import *; print(threading.active_count())"
    )
    assert run_python("-c", program).strip() == "1"


def test_every_public_name_is_documented():
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    assert [name for name in lp.__all__ if not re.search(rf"(`|\.|### ){name}\b", manual)] == []


def test_import_loads_no_optional_dependency():
    loaded = run_python(
        "-c", "import sys; from leviath_persistence import *; print(*sys.modules)"
    ).split()
    optional = {
        "click",
        "rich",
        "fastapi",
        "esper",
        "jsonschema",
        "duckdb",
        "psycopg",
        "openai",
        "anthropic",
    }
    assert "pydantic" in loaded and not optional & set(loaded)


def test_load_meta_imports_only_models_and_codec():
    program = (
        "import sys, leviath_persistence as lp; "
        "lp.load_meta(open(sys.argv[1], 'rb').read()); print(*sys.modules)"
    )
    loaded = run_python("-c", program, ROOT / "tests/fixtures/vectors/full/meta.json").split()
    layers = {name.split(".")[1] for name in loaded if name.startswith("leviath_persistence.")}
    assert layers == {"_exports", "codec", "errors", "models"}


def test_first_use_is_safe_from_many_threads():
    program = """
import sys, leviath_persistence as lp
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)
def use(name):
    getattr(lp, name)
    return lp.dump_meta(lp.snapshot_agent(lp.start_agent("a", "b", ["c"]), 0).meta)
print(len(list(ThreadPoolExecutor(16).map(use, lp.__all__))))
"""
    assert int(run_python("-c", program)) == len(lp.__all__)


def test_fastapi_request_body_emits_no_warning_before_first_validation():
    program = """
import leviath_persistence as lp
from fastapi import FastAPI

app = FastAPI()

@app.post("/")
def receive(meta: lp.RunMeta) -> None: ...

print(list(app.openapi()["paths"]))
"""
    assert run_python("-W", "error::UserWarning", "-c", program).strip() == "['/']"
