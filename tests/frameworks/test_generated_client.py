"""A client that openapi-python-client generates from a service that returns the models."""

import importlib
import json
import sys

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import leviath_persistence as lp
from support import ALL_RUNS, RECORDED_STORE, RUNS, get_run_name, run_python

pytestmark = pytest.mark.frameworks


def service(**options):
    app = FastAPI(generate_unique_id_function=lambda route: route.name, **options)

    @app.get("/{release}/{run_id}/meta")
    def meta(release: str, run_id: str) -> lp.RunMeta:
        return lp.RunStore(RUNS / release).load_meta(run_id)

    @app.get("/{release}/{run_id}/context")
    def context(release: str, run_id: str) -> lp.ContextSnapshot | None:
        return lp.RunStore(RUNS / release).load_context(run_id)

    @app.get("/{release}/{run_id}/stages")
    def stages(release: str, run_id: str) -> list[lp.StageRecord]:
        return list(lp.RunStore(RUNS / release).load_stages(run_id))

    @app.get("/runs")
    def runs() -> lp.RunListing:
        return RECORDED_STORE.list_runs()

    return app


class GeneratedClient:
    def __init__(self, app, package, directory):
        self.package = package
        self.http = TestClient(app)
        (directory / "openapi.json").write_text(json.dumps(app.openapi()))
        (directory / "config.yml").write_text("post_hooks: []")
        command = "generate --path openapi.json --config config.yml --meta none --fail-on-warning"
        run_python(
            "-m", "openapi_python_client", *command.split(), "--output-path", package, cwd=directory
        )
        sys.path.append(str(directory))
        self.client = importlib.import_module(package).Client("").set_httpx_client(self.http)
        sys.path.remove(str(directory))

    def call(self, operation, *arguments, **keywords):
        module = importlib.import_module(f"{self.package}.api.default.{operation}")
        return module.sync(*arguments, client=self.client, **keywords)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    return GeneratedClient(service(), "runs_client", tmp_path_factory.mktemp("client"))


@pytest.mark.parametrize("run", ALL_RUNS, ids=get_run_name)
def test_client_reads_recorded_run(client, run):
    location = run.parent.name, run.name
    url = "/".join(location)
    assert client.call("meta", *location).to_dict() == client.http.get(f"{url}/meta").json()
    assert client.call("context", *location).to_dict() == client.http.get(f"{url}/context").json()
    stages = [stage.to_dict() for stage in client.call("stages", *location)]
    assert stages == client.http.get(f"{url}/stages").json()


def test_client_discriminates_entry_kind(client):
    regions = client.call("context", "0.6.4", "webhook").regions
    kinds = {type(entry.kind).__name__ for region in regions for entry in region.entries or ()}
    assert {"Text", "AssistantTurn", "ToolResult"} <= kinds


def test_client_reads_listing(client):
    assert [run.run_id for run in client.call("runs").runs] == list(RECORDED_STORE.scan().runs)


def test_client_sends_meta_as_request_body(tmp_path):
    app = service(separate_input_output_schemas=False)

    @app.post("/secret")
    def has_secret(meta: lp.RunMeta) -> bool:
        return meta.callback_secret is not None

    client = GeneratedClient(app, "posting_client", tmp_path)
    meta = client.call("meta", "0.6.4", "webhook")
    assert client.call("has_secret", body=meta) is False
    meta.callback_secret = "another"
    assert client.call("has_secret", body=meta) is True
