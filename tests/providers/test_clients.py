"""The official clients, against a server that enforces the rules."""

import json
import subprocess
import sys
from itertools import pairwise, permutations
from pathlib import Path

import pytest
from clients import create_api_caller
from loopback import serve_loopback
from rules import CHECKS

import leviath_persistence as lp
from support import create_agent, load_agent, save_agent


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "how"), [("openai", "streamed"), ("anthropic", "whole"), ("responses", "streamed")]
)
def test_host_killed_around_each_tool_result_matches_uninterrupted_host(name, how, tmp_path):
    def run_host(root, *deaths):
        with serve_loopback() as (url, requests):
            host = [
                sys.executable,
                Path(__file__).with_name("crashing_host.py"),
                name,
                url,
                root,
                how,
            ]
            ends = [
                subprocess.run([*host, dies], capture_output=True, text=True) for dies in deaths
            ]
        assert [end.returncode for end in ends] == [9] * (len(ends) - 1) + [0], ends[-1].stderr
        meta = lp.RunStore(root).load_meta("run")
        totals = lp.total_runs([meta]), meta.iteration, meta.tool_calls, meta.status
        return requests, totals, [end.stdout.split()[1::2] for end in ends]

    requests, totals, ran = run_host(tmp_path / "unkilled", "never")
    assert ran == [["a", "b", "c"]] and totals[1:] == (3, 3, "complete")
    assert totals[0].priced_usd == 0.75
    for earlier, later in pairwise(r.get("messages") or r["input"] for r in requests):
        assert later[: len(earlier)] == earlier
    retained = {
        "openai": '\\"at\\": ',
        "anthropic": '"signature"',
        "responses": '"encrypted_content"',
    }
    assert json.dumps(requests[-1]).count(retained[name]) == (2 if name == "responses" else 3)
    # A tool runs again only if its result was not saved.
    reloaded = run_host(tmp_path / "killed", *["before", "after"] * 3, "never")
    assert reloaded == (requests, totals, [["a"], ["a"], ["b"], ["b"], ["c"], ["c"], []])


def run_turn(store, name, url, streams=False, trim=0):
    agent, provider = load_agent(store), getattr(lp.providers, name)
    del agent.window.region("conversation").entries[:trim]
    turn = provider.record(
        agent, create_api_caller(name, url, streams)(provider.request(agent, store))
    )
    for call in turn.kind.tool_calls:
        agent.add_tool_result(call.id, call.name, f"saw {call.id}")
    save_agent(store, agent)
    return turn


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("names", list(permutations(CHECKS)), ids="-".join)
def test_run_can_switch_between_all_providers(store, names, streams):
    save_agent(store, create_agent())
    with serve_loopback() as (url, _):
        turns = [run_turn(store, name, url, streams) for name in (*names, names[0])]
    assert [turn.content for turn in turns] == ["", "", "Done.", "Done."]


@pytest.mark.both_stores
def test_requests_remain_valid_after_trim(store):
    save_agent(store, create_agent())
    with serve_loopback() as (url, requests):
        for trim in (0, 0, 3):
            run_turn(store, "anthropic", url, trim=trim)
    assert [json.dumps(request).count('"signature"') for request in requests] == [0, 2, 0]
