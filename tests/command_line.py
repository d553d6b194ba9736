"""Invoking `lev-runs` in the test process."""

import json

from click.testing import CliRunner

from leviath_persistence.cli.commands import lev_runs
from support import RECORDED_STORE


def run_cli(*arguments, store=RECORDED_STORE, code=0):
    environment = {"LEVIATH_RUNS_DIR": str(store.root), "COLUMNS": "80", "FORCE_COLOR": None}
    result = CliRunner().invoke(
        lev_runs, list(map(str, arguments)), env=environment, catch_exceptions=False
    )
    assert result.exit_code == code, result.output
    return result


def run_cli_json(*arguments, **options):
    return [
        json.loads(line) for line in run_cli(*arguments, "--json", **options).stdout.splitlines()
    ]
