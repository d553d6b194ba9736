"""Cost reports for a run tree, and by day in a time zone."""

import json
import os
from datetime import datetime

import pytest
from click.testing import CliRunner

import leviath_persistence as lp
from leviath_persistence.cli.commands import lev_runs
from support import NOW, create_agent, save_agent, update_run


def run_command(store, *arguments):
    return CliRunner().invoke(lev_runs, [*arguments, "--dir", str(store.root)])


def get_tree_totals(store, *arguments):
    return json.loads(run_command(store, "show", *arguments, "--json").stdout)["tree"]


def create_spending_agent(run_id, usd, parent=None):
    agent = create_agent(run_id, parent=parent)
    agent.record_call(NOW, "acme", "big", 50, cost_usd=usd)
    return agent


@pytest.fixture
def job(store):
    parent_agent = create_spending_agent("boss", 2)
    team = create_spending_agent("team", 5, parent_agent)
    worker_agents = (
        create_spending_agent("hand-1", 30, team),
        create_spending_agent("hand-2", 30, team),
    )
    for agent in (*worker_agents, team, parent_agent, create_spending_agent("unrelated", 900)):
        save_agent(store, agent)
    return store


def test_show_totals_all_descendants(job):
    assert "4 runs, 200 tokens, $67.00" in run_command(job, "show", "boss").stdout
    tree = get_tree_totals(job, "boss")
    assert (tree["runs"], tree["prompt_tokens"], tree["priced_usd"]) == (4, 200, 67)
    assert (tree["unknown_costs"], tree["missing"]) == (0, [])


def test_tree_total_excludes_ancestors(job):
    assert get_tree_totals(job, "team")["priced_usd"] == 65


def test_show_omits_tree_total_without_children(job):
    assert "tree" not in run_command(job, "show", "hand-1").stdout


def test_tree_total_lists_missing_descendant(job):
    job.delete("hand-2")
    assert "$37.00 + 1 missing or unreadable: hand-2" in run_command(job, "show", "boss").stdout
    assert get_tree_totals(job, "boss")["missing"] == ["hand-2"]


def test_tree_total_counts_descendants_with_unknown_cost(job):
    with lp.hold(job, "hand-2") as agent:
        agent.record_call(NOW, "acme", "big", 1)
    assert "$67.00 + 1 of unknown cost" in run_command(job, "show", "boss").stdout


def test_tree_total_counts_cyclic_run_once(job):
    update_run(job, "hand-1", children=["boss", "hand-2"])
    assert get_tree_totals(job, "boss")["priced_usd"] == 67


def test_tree_total_is_omitted_at_earlier_point(job):
    assert get_tree_totals(job, "boss", "--at", "0") is None


def test_tree_total_does_not_list_runs_directory(job, monkeypatch):
    monkeypatch.delattr(os, "scandir")
    monkeypatch.delattr(os, "listdir")
    assert get_tree_totals(job, "boss")["runs"] == 4


def record_dollar_at(store, *times):
    moments = [int(datetime.fromisoformat(time).timestamp()) for time in times]
    agent = create_agent(now=moments[0])
    for moment in moments:
        agent.record_call(moment, "acme", "big", 1, cost_usd=1)
    save_agent(store, agent, moments[-1])


def get_dollars_by_day(store, *options):
    lines = run_command(store, "stats", "--by", "day", "--json", *options).stdout.splitlines()
    return {row["day"]: row["priced_usd"] for row in map(json.loads, lines)}


def test_stats_days_default_to_utc(store):
    record_dollar_at(store, "2026-11-01T07:30+09:00", "2026-11-01T14:00+09:00")
    assert get_dollars_by_day(store) == {"2026-10-31": 1, "2026-11-01": 1}


def test_tz_option_applies_to_days_and_dates(store):
    record_dollar_at(store, "2026-10-31T23:59+09:00", "2026-11-01T00:00+09:00")
    assert get_dollars_by_day(store, "--since", "2026-11-01", "--tz", "Asia/Seoul") == {
        "2026-11-01": 1
    }


def test_date_offset_overrides_tz_option(store):
    record_dollar_at(store, "2026-11-01T08:59+09:00", "2026-11-01T09:00+09:00")
    options = "--tz", "Asia/Seoul", "--since", "2026-11-01T00:00Z"
    assert get_dollars_by_day(store, *options) == {"2026-11-01": 1}


def test_day_has_25_hours_at_end_of_daylight_saving_time(store):
    first, last = "2026-11-01T00:00-04:00", "2026-11-01T23:59-05:00"
    record_dollar_at(store, "2026-10-31T23:59-04:00", first, last, "2026-11-02T00:00-05:00")
    zone = "--tz", "America/New_York"
    assert get_dollars_by_day(store, *zone) == {"2026-10-31": 1, "2026-11-01": 2, "2026-11-02": 1}
    that_day = "--since", "2026-11-01", "--until", "2026-11-02"
    assert get_dollars_by_day(store, *zone, *that_day) == {"2026-11-01": 2}


@pytest.mark.parametrize("name", ["Mars/Olympus", "Asia", "../passwd", ""])
def test_invalid_time_zone_is_usage_error(job, name):
    result = run_command(job, "stats", "--tz", name)
    assert result.exit_code == 2
    assert "is not a time zone" in result.output
