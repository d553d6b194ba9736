"""The `lev-runs` commands."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from rich.cells import cell_len

import leviath_persistence as lp
from command_line import run_cli, run_cli_json
from support import (
    FIXTURES,
    INTERRUPTED_ERROR,
    JOURNALS,
    NOW,
    RECORDED_STORE,
    RUNS,
    SECRET,
    create_agent,
    dump_store,
    get_run_name,
    load_agent,
    load_full_document,
    make_snapshot,
    posix_only,
    rewrite_meta,
    save_agent,
    simulate_leviath_resume,
)

LEV_RUNS = sys.executable, "-c", "from leviath_persistence.cli import main; main()"
CONTROL_SEQUENCE_TEXT = "[red]x[/red] :smile: \x1b]0;owned\x07\x1b[2J\x9b2J\r\u202e[/nope]"


def index_rows_by_first_word(text):
    return {line.split()[0]: line.split()[1:] for line in text.splitlines() if line.strip()}


@pytest.mark.parametrize("command", ["ls", "stats"])
def test_status_filter_accepts_waiting(command):
    expected_rows = run_cli_json(command, "--status", "waiting_input")
    assert expected_rows
    actual_rows = run_cli_json(command, "--status", "waiting")
    assert [row.get("run_id", row) for row in actual_rows] == [
        row.get("run_id", row) for row in expected_rows
    ]


def test_status_filter_accepts_interrupted(recorded):
    rewrite_meta(recorded, "running", status="error", error=INTERRUPTED_ERROR)
    listed_ids = [
        row["run_id"] for row in run_cli_json("ls", "--status", "interrupted", store=recorded)
    ]
    assert "running" in listed_ids
    assert "error" not in listed_ids


def test_ls_prints_runs_as_table_and_json():
    text = run_cli("ls").stdout
    actual = index_rows_by_first_word(text)
    assert actual["complete"] == ["complete", "report", "17.6k", "$0.05", "3s", "-"]
    assert actual["webhook"][3] == "unknown" and "needs_setup (credits_exhausted)" in text
    lines = text.splitlines()
    parent = next(n for n, line in enumerate(lines) if line.startswith("fan-out "))
    assert lines[parent + 1].startswith("└ fan-out-child")


def test_ls_sorts_by_activity(store):
    save_agent(store, create_agent("newer", NOW + 1), NOW + 9)
    (older := create_agent("older")).pause(NOW + 5)
    save_agent(store, older, NOW + 5)
    assert [row["run_id"] for row in run_cli_json("ls", "--order", "activity", store=store)] == [
        "older",
        "newer",
    ]


def test_ls_fits_80_columns_without_truncating_ids(store):
    names = ["helper", "a-very-long-agent-name-that-takes-up-room"]
    agents = [lp.start_agent(name, "t", ["調査する段階の長い名前"], now_secs=NOW) for name in names]
    for agent in agents:
        agent.state.status, agent.state.waiting_on = "waiting", lp.FanOutWorkers(outstanding=12)
        store.save(lp.snapshot_agent(agent, NOW))
    text = run_cli("ls", store=store).stdout
    assert max(map(cell_len, text.splitlines())) <= 80
    assert all(agent.metadata.run_id in text for agent in agents)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ("--status error --status cancelled", 2),
        ("--agent fixer", 2),
        ("--parent fan-out", 2),
        ("--label team=billing", 1),
        ("--needs-person", 5),
        ("--since 1798870251", 1),
        ("--since 2027-01-02T06:10:51", 1),
        ("--since 36500d", 26),
        ("--until 1798870251", 25),
        ("--idle-for 0s", 6),
        ("--limit 3", 3),
    ],
)
def test_filters_select_matching_runs(options, count):
    assert len(run_cli_json("ls", *options.split())) == count


@pytest.mark.parametrize(
    "arguments",
    [
        "ls --since soon",
        "ls --label x",
        "ls --dir /no/such",
        "show wait",
        "check /no/such",
        "schema x",
        "prune",
        "prune --older-than 30",
    ],
)
def test_invalid_arguments_are_usage_errors(arguments):
    assert "Error" in run_cli(*arguments.split(), code=2).stderr


def test_ls_reports_unreadable_runs_on_stderr(recorded):
    (recorded.root / "long/meta.json").write_text("{")
    (recorded.root / "complete/context.json").write_text("")
    result = run_cli("ls", "--json", store=recorded)
    assert (
        len(result.stdout.splitlines()) == 25
        and f"long{os.sep}meta.json: the JSON is truncated" in result.stderr
    )
    result = run_cli("show", "complete", store=recorded, code=1)
    assert "now rounds" in result.stdout and "context.json: the file is empty" in result.stderr
    for name in ("nobody", "../x", "x" * 300, "", "/"):
        assert "run" in run_cli("show", name, store=recorded, code=1).stderr


def test_show_prints_run_summary():
    actual = index_rows_by_first_word(run_cli("show", "comp").stdout)
    assert actual["rescue"][0] == "skipped" and actual["stage_instructions"][:2] == [
        "█" * 20,
        "100%",
    ]
    conversation = run_cli("show", "comp", "--context").stdout
    assert 'calls read_file [call_survey_1_1] {"path":"cart.py"}' in conversation
    assert "result of read_file [call_survey_1_1]\n    def total(prices):" in conversation
    assert run_cli_json("show", "fan-out")[0]["answer"] == RECORDED_STORE.load_answer("fan-out")
    context = json.loads(lp.dump_context(RECORDED_STORE.load_context("odd-text")))
    assert run_cli_json("show", "odd", "--context") == [context]


WITH_JOURNALS = lp.RunStore(JOURNALS / "0.6.4")


@pytest.mark.parametrize(
    ("run_id", "line"),
    [
        ("waiting-question", "Waiting on +ask_user_text: Which theme"),
        ("waiting-checkpoint", "To review +Done"),
        ("mid-batch", "Doing +shell: sleep 20"),
        ("restarted", "No effect +shell: sleep 20"),
    ],
)
def test_show_prints_current_activity(run_id, line):
    assert re.search(line, run_cli("show", run_id, store=WITH_JOURNALS).stdout)


def test_show_prints_pending_turn_transcript_and_point():
    def show_run(*arguments, **options):
        return run_cli("show", *arguments, store=WITH_JOURNALS, **options).output

    assert "wrote 4 bytes" in show_run("mid-batch", "--context") and "wrote 4 bytes" in show_run(
        "mid-batch", "--history"
    )
    assert [
        call["name"]
        for call in run_cli_json("show", "mid", store=WITH_JOURNALS)[0]["pending_calls"]
    ] == ["shell"]
    assert "[call_answer_2_1] (no effect)" in show_run("restarted", "--context")
    first = "[call_answer_1_0]"
    assert first in show_run("evicted", "--history") and first not in show_run(
        "evicted", "--context"
    )
    assert first in show_run("evicted", "--context", "--at", 0)
    assert len(run_cli_json("show", "evicted", "--history", store=WITH_JOURNALS)) == 28
    assert "edit (2 of 4)" in show_run("complete", "--at", 4) and "ANSWER" not in show_run(
        "complete", "--at", 4
    )
    assert "expected 0 <= index < 10" in show_run("complete", "--at", 10, code=1)
    assert "def total(prices)" in run_cli("show", "complete", "--history").stdout


def test_history_lists_journal_points():
    last = run_cli("history", "comp", store=WITH_JOURNALS).stdout.splitlines()[-1]
    assert last.split() == [
        "9",
        "2027-01-02",
        "10:10:41",
        "report",
        "complete",
        "9",
        "17.6k",
        "$0.05",
        "0%",
    ]
    assert [
        row["point"] for row in run_cli_json("history", "complete", store=WITH_JOURNALS)
    ] == list(range(10))
    assert "no journal" in run_cli("history", "complete", code=1).stderr


def test_stats_prints_totals_by_group():
    assert "$20.31 + 17 unknown" in run_cli("stats").stdout
    (day,) = run_cli_json("stats", "--by", "day")
    assert (day["day"], day["runs"], day["empty"], day["failed"]) == ("2027-01-02", 26, 1, 1)
    assert {row["status"]: row["runs"] for row in run_cli_json("stats", "--by", "status")}[
        "paused"
    ] == 2


@pytest.mark.parametrize(
    "root", [*sorted(RUNS.iterdir()), *sorted(JOURNALS.glob("0.*"))], ids=get_run_name
)
def test_stats_total_is_equal_for_every_grouping(root):
    store = lp.RunStore(root)
    total = lp.total_runs(store.list_runs().runs)
    for group_stats in ("agent", "status", "day", "model", "stage"):
        actual = run_cli_json("stats", "--by", group_stats, store=store)
        for key in (
            "prompt_tokens",
            "completion_tokens",
            "cached_tokens",
            "cache_write_tokens",
            "priced_usd",
        ):
            assert min(row[key] for row in actual) >= 0
            assert sum(row[key] for row in actual) == pytest.approx(getattr(total, key), rel=1e-12)
        assert any(row["unknown_costs"] for row in actual)


def test_stats_groups_by_model_and_stage_from_journal_or_ledger(store):
    agent = create_agent()
    agent.record_call(NOW, "acme", "big", 100, cost_usd=1)
    agent.enter_stage("work", NOW)
    agent.record_call(NOW, "acme", "big", 20, cost_usd=2)
    agent.record_call(NOW, "acme", "small", 3, cost_usd=4)
    agent.totals.record_call(4000)
    save_agent(store, agent)

    def group_stats(key):
        actual = run_cli_json("stats", "--by", key, store=store)
        return {r[key]: (r["prompt_tokens"], r["priced_usd"], r["unknown_costs"]) for r in actual}

    assert group_stats("model") == {
        "acme/big": (120, 3, 0),
        "acme/small": (3, 4, 0),
        "(unattributed)": (4000, 0, 1),
    }
    (store.root / "run/run.lvr").unlink()
    assert group_stats("model") == {"acme/big": (100, 1, 0), "(unattributed)": (4023, 6, 1)}
    assert group_stats("stage") == {
        "plan": (100, 1, 0),
        "work": (23, 6, 0),
        "(unattributed)": (4000, 0, 1),
    }
    rewrite_meta(store, "run", prompt_tokens=110, cost_usd=2.0)  # The ledger is one save ahead.
    assert group_stats("stage") == {"plan": (100, 1, 0), "work": (10, 1, 0)}


def test_stats_groups_by_model_from_journal():
    actual = run_cli_json("stats", "--by", "model", "--agent", "fixer", store=WITH_JOURNALS)
    calls = WITH_JOURNALS.load_journal("complete").model_calls
    (titles,) = (row for row in actual if row["model"] == "scripted/title-1")
    assert (
        titles["prompt_tokens"]
        == sum(call.prompt_tokens for call in calls if call.kind == "title")
        > 0
    )


def test_stats_attributes_usage_before_journal_to_its_model(store):
    shutil.copytree(FIXTURES / "written/0.2.0/running", store.root / "running")
    agent = load_agent(store, "running")
    agent.enter_stage("edit", NOW)
    agent.record_call(NOW, "acme", "small", 5, cost_usd=1)
    save_agent(store, agent)
    actual = run_cli_json("stats", "--by", "model", store=store)
    assert {r["model"]: r["prompt_tokens"] for r in actual} == {"acme/big-1": 1200, "acme/small": 5}


def test_stats_groups_calls_by_their_own_day(store):
    agent = create_agent()
    agent.totals.record_call(7, cost_usd=0)
    agent.record_call(NOW + 86400, "acme", "big", 100, cost_usd=1)
    agent.record_call(NOW + 3 * 86400, "acme", "big", 20, cost_usd=2)
    agent.fail("no", NOW + 3 * 86400)
    save_agent(store, agent, NOW + 3 * 86400)
    actual = run_cli_json("stats", "--by", "day", store=store)
    assert [(r["day"], r["prompt_tokens"], r["priced_usd"], r["failed"]) for r in actual] == [
        ("2027-01-15", 7, 0, 1),
        ("2027-01-16", 100, 1, 0),
        ("2027-01-18", 20, 2, 0),
    ]


NOVEMBER, DECEMBER = 1_796_000_000, 1_797_300_000
MONTHS = [("--until", "2026-12-01"), ("--since", "2026-12-01", "--until", "2027-01-01")]


def save_two_month_chat(store):
    agent = create_agent(now=NOVEMBER)
    agent.totals.record_call(5, cost_usd=0.5)
    for at, tokens, usd in (NOVEMBER, 10, 1), (DECEMBER, 100, 50), (DECEMBER, 1000, None):
        agent.record_call(at, "acme", "big", tokens, cost_usd=usd)
        save_agent(store, agent, at)


@pytest.mark.parametrize("by", ["agent", "status", "day", "model", "stage"])
def test_stats_includes_only_usage_within_period(store, by):
    save_two_month_chat(store)

    def get_usage(*period):
        actual = run_cli_json("stats", "--by", by, *period, store=store)
        return [
            sum(row[key] for row in actual)
            for key in ("prompt_tokens", "priced_usd", "unknown_costs")
        ]

    assert [get_usage(*month) for month in MONTHS] == [[15, 1.5, 0], [1100, 50, 1]]
    assert get_usage() == [1115, 51.5, 1] and get_usage("--since", "2027-01-01") == [0, 0, 0]
    total = index_rows_by_first_word(run_cli("stats", "--by", by, *MONTHS[1], store=store).stdout)[
        "TOTAL"
    ]
    assert total[:6] == ["1", "1.1k", "$50.00", "+", "1", "unknown"]


def test_stats_dates_other_calls_correctly_when_one_transaction_is_corrupt(store):
    save_two_month_chat(store)
    path = store.root / "run/run.lvr"
    path.write_bytes(path.read_bytes().replace(b'"cost_usd":1.0', b'"cost_usd":9.0'))
    assert "does not match" in run_cli("stats", *MONTHS[1], store=store).stderr
    assert [run_cli_json("stats", *month, store=store)[0]["priced_usd"] for month in MONTHS] == [
        1.5,
        50,
    ]


def test_history_lists_points_of_python_run(store):
    agent = create_agent()
    for text in ("first", "second"):
        agent.window.region("conversation").entries.clear()
        agent.add_user_message(text)
        save_agent(store, agent)
    show_run = run_cli_json("show", "run", "--history", store=store)
    assert [entry["content"] for entry in show_run] == ["Help", "first", "second"]
    assert len(run_cli_json("history", "run", store=store)) == 2
    assert "first" in run_cli("show", "run", "--at", 0, "--context", store=store).stdout


def test_cli_prints_only_scheme_and_host_of_webhook(store):
    save_agent(
        store,
        create_agent(callback_url="https://bot:hunter2@example.com:8443/hooks/T0KEN?key=T0KEN"),
    )
    assert run_cli_json("ls", store=store)[0]["callback_url"] == "hidden:https://example.com"
    for arguments in (["ls", "--json"], ["show", "run"], ["show", "run", "--json"]):
        assert not re.search("hunter2|T0KEN", run_cli(*arguments, store=store).output)


def test_logs_prints_stage_lines(store):
    save_agent(store, create_agent())
    assert "no log lines" in run_cli("logs", "run", store=store).stderr
    store.append_lines("run", 10, ["late", CONTROL_SEQUENCE_TEXT])
    store.append_lines("run", 2, ["early"], "logs")
    text = run_cli("logs", "run", store=store).stdout
    assert text.startswith("stage 2, logs\n  early\nstage 10, output\n  late\n")
    assert text.replace("\n", "").isprintable()
    assert [row["line"] for row in run_cli_json("logs", "r", "--pane", "output", store=store)] == [
        "late",
        CONTROL_SEQUENCE_TEXT,
    ]
    assert run_cli_json("logs", "run", "--stage", 2, store=store) == [
        {"stage_index": 2, "pane": "logs", "line": "early"}
    ]


def test_logs_follow_exits_when_run_stops(store, monkeypatch):
    save_agent(store, agent := create_agent())
    store.append_lines("run", 0, ["one"])

    def write(data):
        with (store.root / "run/stages/0/output.log").open("ab") as log:
            log.write(data)

    def finish():
        agent.finish("done", NOW)
        save_agent(store, agent)

    steps = [
        lambda: write(b"tw\xc3"),
        lambda: write(b"\xb6\n"),
        finish,
        lambda: store.append_lines("run", 1, ["last"]),
    ]
    monkeypatch.setattr(time, "sleep", lambda _: steps.pop(0)())
    assert [row["line"] for row in run_cli_json("logs", "run", "--follow", store=store)] == [
        "one",
        "twö",
        "last",
    ]


def test_prune_deletes_only_old_runs_without_retained_relatives(store):
    old, now = 1000, int(time.time())

    def make(name, status="complete", stopped=old, **keys):
        meta = make_snapshot(name, old, status=status).meta
        store.save(lp.Snapshot(meta.model_copy(update={"updated_at": stopped, **keys})))

    for name, status in {
        "done": "complete",
        "failed": "error",
        "cancelled": "cancelled",
        "live": "active",
        "paused": "paused",
    }.items():
        make(name, status)
    make("started-long-ago", stopped=now - 3600)
    make("interrupted", "active")
    rewrite_meta(store, "interrupted", status="error", error=INTERRUPTED_ERROR)
    make("newer")
    (store.root / "newer/run.lvr").unlink()
    rewrite_meta(store, "newer", status="sleeping")
    make("child-of-live", parent_run_id="live")
    make("parent-of-live", children=["paused"])
    make("named-by-live")
    make("live-child", "active", parent_run_id="named-by-live")
    make("damaged")
    make("bad-window")
    make("parent-of-damaged", children=["damaged"])
    for name in ("damaged", "bad-window"):
        (store.root / name / "run.lvr").unlink()
    (store.root / "damaged/meta.json").write_text("{")
    (store.root / "bad-window/context.json").write_text("{")
    make("takes-messages")
    rewrite_meta(store, "takes-messages", status="complete_interactive")
    simulate_leviath_resume(store, "takes-messages")
    shutil.copytree(store.root / "done", store.root / "backup")
    before, command = dump_store(store), ("prune", "--older-than", "1d")

    *_, summary, left = run_cli(*command, store=store).stdout.splitlines()
    assert summary == "would remove 3 runs; add --yes to do it"
    assert left.startswith("left 10 matching runs: ")
    assert "6 not stopped" in left and "4 with a relative that stays" in left
    assert dump_store(store) == before
    assert [
        row["run_id"] for row in run_cli_json(*command, "--status", "error", "--yes", store=store)
    ] == ["failed"]
    assert "removed 2 runs" in run_cli(*command, "--yes", store=store).stdout
    deleted = {name.partition("/")[0] for name in before.keys() - dump_store(store).keys()}
    assert deleted == {"done", "failed", "cancelled"} and not (store.root / "done").exists()


def test_schema_prints_exported_schema():
    assert (
        json.loads(run_cli("schema", "meta").stdout)
        == run_cli_json("schema", "meta")[0]
        == lp.load_schema("meta")
    )


@pytest.mark.parametrize("as_json", [[], ["--json"]])
@pytest.mark.parametrize(
    "command",
    [
        "ls",
        "stats",
        "show run",
        "show run --context",
        "show run --history",
        "stats --by stage",
        "check",
    ],
)
def test_commands_escape_text_redact_secrets_and_modify_no_files(store, command, as_json):
    agent = lp.start_agent(
        CONTROL_SEQUENCE_TEXT,
        CONTROL_SEQUENCE_TEXT,
        [CONTROL_SEQUENCE_TEXT],
        run_id="run",
        callback_secret=SECRET,
    )
    agent.add_assistant_turn(
        CONTROL_SEQUENCE_TEXT,
        [
            lp.SerializedToolCall(
                id=CONTROL_SEQUENCE_TEXT,
                name=CONTROL_SEQUENCE_TEXT,
                arguments=CONTROL_SEQUENCE_TEXT,
            )
        ],
    )
    agent.window.regions[0].name = agent.metadata.title = CONTROL_SEQUENCE_TEXT
    agent.record_call(NOW, CONTROL_SEQUENCE_TEXT, CONTROL_SEQUENCE_TEXT, 1)
    agent.finish(CONTROL_SEQUENCE_TEXT, NOW)
    store.save(lp.snapshot_agent(agent, NOW))
    (store.root / "run/run.lvr").unlink()
    rewrite_meta(
        store, "run", status=CONTROL_SEQUENCE_TEXT, started_at=2**63 - 1, prompt_tokens=2**64 - 1
    )
    (bad := store.root / ("bad\x9b2J" if os.name == "nt" else "bad\x1b[2J\udcff")).mkdir()
    (bad / "meta.json").write_text("{")
    before = dump_store(store)
    text = run_cli(*command.split(), *as_json, store=store, code=int(command == "check")).output
    assert text.replace("\n", "").isprintable() and "[red]" in text and SECRET not in text
    assert dump_store(store) == before


def test_check_passes_every_recording():
    assert run_cli("check", *RUNS.iterdir()).stdout == "55 checked, 0 faults\n"


def test_check_passes_every_recorded_journal():
    roots = *JOURNALS.glob("0.*"), *(FIXTURES / "written").iterdir()
    assert run_cli("check", *roots).stdout.endswith(" checked, 0 faults\n")


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("context.json", b"Hello", b"Howdy", "is stale and ignored"),
        ("meta.json", b"Help", b"Edit", "is stale and ignored"),
        ("run.lvr", b"Hello", b"Howdy", "checksum that does not match its transaction"),
        ("run.lvr", b'\x78{"SaveSeal', b'\x79{"SaveSeal', "last commit record, and is corrupt"),
    ],
)
def test_check_reports_corrupt_journal_and_stale_view(store, name, old, new, cause):
    agent = create_agent()
    agent.add_user_message("Hello")
    save_agent(store, agent)
    assert run_cli_json("check", store=store) == []
    path = store.root / "run" / name
    path.write_bytes(path.read_bytes().replace(old, new))
    (fault,) = run_cli_json("check", store=store, code=1)
    assert fault["file"] == str(path) and cause in fault["cause"]


def test_cli_reports_answer_that_is_not_utf8(recorded):
    (answer := recorded.root / "webhook/final_output").write_bytes(b"T\xf6ld.")
    expected = f"{answer}: is not UTF-8 at byte 1; expected UTF-8\n"
    assert run_cli("check", answer, code=1).stdout.startswith(expected)
    assert run_cli("check", answer.parent, code=1).stdout.startswith(expected)
    assert run_cli("show", "webhook", store=recorded, code=1).stderr.endswith(expected)


def test_check_reports_every_validation_error(recorded):
    root = recorded.root

    def edit(name, *replacements):
        data = (root / name).read_bytes()
        for old, new in replacements:
            data = data.replace(old, new, 1)
        (root / name).write_bytes(data)

    edit(
        "error/meta.json",
        (b"{", b'\xef\xbb\xbf{"pid": 1,'),
        (b'"depth": 0', b'"depth": "0"'),
        (b's": "error"', b's": "x"'),
    )
    edit("paused/meta.json", (b'"depth": 0', b'"depth": -0'))
    edit("waiting-workers/meta.json", (b'"outstanding"', b'"outstanding": 1, "outstanding"'))
    edit("long/context.json", (b'{"path"', b'{"path":1,"path"'), (b"{", b'{"new":1,"new":2,'))
    edit("webhook/meta.json", (b'"team"', b'"team": "twice is fine here", "team"'))
    edit("complete/final_output", (b"\n", b"\r\n"))
    (root / "fan-out/final_output").unlink()
    (root / "empty/meta.json").unlink()
    (root / "running").rename(root / "renamed")
    faults = [
        (Path(f["file"]).relative_to(root).as_posix(), f["pointer"])
        for f in run_cli_json("check", root, code=1)
    ]
    assert faults == [
        ("complete/meta.json", "/final_output/bytes"),
        ("empty/meta.json", ""),
        ("error/meta.json", ""),
        ("error/meta.json", "/status"),
        ("error/meta.json", "/depth"),
        ("error/meta.json", "/pid"),
        ("fan-out/final_output", ""),
        ("paused/meta.json", "/depth"),
        ("renamed/meta.json", "/run_id"),
        ("waiting-workers/meta.json", "/waiting_on/outstanding"),
    ]


@pytest.mark.parametrize("kind", ["meta", "context", "stages"])
def test_check_accepts_file_with_any_name(tmp_path, kind):
    (path := tmp_path / "saved.txt").write_text(json.dumps(load_full_document(kind)))
    run_cli("check", path)
    path.write_text(json.dumps(load_full_document(kind)), "utf-16")
    assert "UTF-16" in run_cli("check", path, code=1).stdout


def run_in_terminal(*arguments, **environment):
    local, stored = os.openpty()
    environment = {"TERM": "xterm", "PATH": os.environ["PATH"]} | environment
    with subprocess.Popen([*LEV_RUNS, *arguments], stdout=stored, stderr=stored, env=environment):
        os.close(stored)
        show_run = b""
        with suppress(OSError), open(local, "rb", buffering=0) as terminal:
            while block := terminal.read(65536):
                show_run += block
    return show_run


@pytest.mark.slow
@posix_only
def test_color_and_progress_appear_only_on_terminal():
    green, listing = b"\x1b[32m", ("ls", "--dir", RECORDED_STORE.root)
    assert green in run_in_terminal(*listing)
    assert green not in run_in_terminal(*listing, NO_COLOR="1")
    assert b"Checking" in run_in_terminal("check", *RUNS.iterdir())


def test_cli_handles_closed_pipe_and_ascii_locale():
    command = [*LEV_RUNS, "show", "long", "--context", "--dir", RECORDED_STORE.root]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, **options
    ) as process:
        assert b"\\u2014" in process.stdout.read(2000)
        process.stdout.close()
        assert process.stderr.read() == b""
