"""The chat service, as two worker processes."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import httpx
import pytest

import leviath_persistence as lp
from support import (
    EXAMPLES,
    MODEL_SETTINGS,
    find_free_port,
    is_listening,
    start_process,
    wait_until,
)

pytestmark = pytest.mark.slow

# The service, with a tool that kills its worker after paying the invoice "fatal", and raises for
# the invoice "broken".
WORKER = """
import os, sys, uvicorn, chat
real_tool = chat.run_tool
def crashing_tool(call):
    if call.arguments == {"invoice": "broken"}:
        raise RuntimeError("the bank is down")
    result = real_tool(call)
    return os._exit(9) if call.arguments == {"invoice": "fatal"} else result
chat.run_tool = crashing_tool
uvicorn.run(chat.app, port=int(sys.argv[1]))
"""


@pytest.fixture
def database_url():
    return ""


@pytest.fixture
def workers(tmp_path, database_url):
    environment = {key: value for key, value in os.environ.items() if key not in MODEL_SETTINGS}
    environment["LEVIATH_RUNS_DIR"] = str(tmp_path / "runs")
    environment["DATABASE_URL"] = database_url
    with ExitStack() as stack:
        started = []
        for port in (find_free_port(), find_free_port()):
            log = stack.enter_context((tmp_path / f"{port}.log").open("w"))
            command = sys.executable, "-c", WORKER, port
            process = stack.enter_context(
                start_process(*command, env=environment, stdout=log, cwd=EXAMPLES)
            )
            client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=90)
            stack.enter_context(client)
            started.append(SimpleNamespace(port=port, process=process, client=client))
        wait_until(lambda: all(is_listening(worker.port) for worker in started))
        yield started


def post(worker, path, on_text=lambda: None, **body):
    """Return the received events, even if the worker died, or the HTTP status of a rejection."""
    events = []
    with suppress(httpx.TransportError), worker.client.stream("POST", path, json=body) as reply:
        if reply.status_code != 200:
            return reply.status_code
        for line in reply.iter_lines():
            events.append(json.loads(line))
            if "text" in events[-1]:
                on_text()
    return events


def build_payment(invoice):
    return {"name": "pay", "arguments": {"invoice": invoice}}


def request_payment(worker, invoice):
    """Returns the id of the approval."""
    *_, asked, done = post(worker, "/ann/one/messages", text=f"Pay {invoice}")
    assert asked["approve"] == [build_payment(element) for element in invoice.split(" and ")]
    assert done == {"done": True}
    return asked["id"]


def read_payments(tmp_path):
    lines = "".join(log.read_text() for log in tmp_path.glob("*.log")).splitlines()
    return sorted(line for line in lines if line.startswith("paid"))


def get_conversation(worker, path="/ann/one"):
    return [message["text"].strip() for message in worker.client.get(path).json()["messages"]]


def test_chat_is_consistent_with_two_workers_and_kill(workers, store, tmp_path):
    killed_worker, surviving_worker = workers
    texts = [f"Message {number}." for number in range(14)]
    with ThreadPoolExecutor(14) as pool:
        sent = [
            pool.submit(post, workers[number % 2], "/ann/one/messages", text=text)
            for number, text in enumerate(texts)
        ]
    for text, events in zip(texts, (element.result() for element in sent), strict=True):
        assert "".join(event.get("text", "") for event in events) == f"The user said: {text} "
        assert events[0] == {"saved": True} and events[-1] == {"done": True}

    approval = {"id": request_payment(surviving_worker, "17"), "approves": True}
    assert store.load_meta("ann.one").waiting_on == lp.ToolApproval()
    with ThreadPoolExecutor(4) as pool:
        racing = {}

        def race_and_kill():
            if not racing:
                killed_worker.process.kill()
                for number, worker in enumerate([*workers, surviving_worker]):
                    text = f"During the kill {number}."
                    racing[text] = pool.submit(post, worker, "/ann/one/messages", text=text)

        assert {"saved": True} in post(
            killed_worker, "/ann/one/approval", race_and_kill, **approval
        )
    acknowledged = [text for text, reply in racing.items() if {"saved": True} in reply.result()]
    assert len(acknowledged) == 2
    assert post(surviving_worker, "/ann/one/approval", **approval) == 409

    history = get_conversation(surviving_worker)
    assert all(history.count(text) == 1 for text in [*texts, *acknowledged, "Paid."])
    assert read_payments(tmp_path) == ["paid '17'"]
    assert len(store.load_context("ann.one").regions[-1].entries) == 20 < len(history)
    meta = store.load_meta("ann.one")
    tariff = 2 * meta.prompt_tokens + 0.2 * meta.cached_tokens + 8 * meta.completion_tokens
    assert surviving_worker.client.get("/ann/one").json()["cost_usd"] == pytest.approx(tariff / 1e6)


def test_approval_is_bound_to_displayed_calls_and_single_use(workers, store, tmp_path):
    killed_worker, surviving_worker = workers
    assert post(killed_worker, "/ann/one/approval", id="x", approves=True) == 404
    assert store.scan() == ({}, [])

    small, huge = request_payment(killed_worker, "small"), request_payment(surviving_worker, "huge")
    assert post(killed_worker, "/ann/one/approval", id=small, approves=True) == 409
    post(killed_worker, "/ann/one/approval", id=huge, approves=False)
    assert "[denied]" in store.load_answer("ann.one")

    fatal = request_payment(killed_worker, "fatal")
    post(killed_worker, "/ann/one/approval", id=fatal, approves=True)
    assert killed_worker.process.wait(60) == 9
    assert surviving_worker.client.get("/ann/one").json()["approval"] is None
    assert post(surviving_worker, "/ann/one/approval", id=fatal, approves=True) == 409
    post(surviving_worker, "/ann/one/messages", text="Well?")
    assert "may have run" in get_conversation(surviving_worker)[-3] and read_payments(tmp_path) == [
        "paid 'fatal'"
    ]


def test_retry_creates_one_turn(workers, store):
    killed_worker, surviving_worker = workers
    hello = {"text": "Hello " * 30, "id": "first"}
    post(killed_worker, "/ann/one/messages", killed_worker.process.kill, **hello)
    replies = [post(surviving_worker, "/ann/one/messages", **hello) for _ in range(2)]
    texts = ["".join(event.get("text", "") for event in events) for events in replies]
    assert (
        texts == [store.load_answer("ann.one")] * 2 and len(get_conversation(surviving_worker)) == 2
    )

    paying = [
        post(surviving_worker, "/ann/one/messages", text="Pay 1", id="second") for _ in range(2)
    ]
    assert paying[0] == paying[1] and "approve" in paying[0][1]
    for number in range(10):
        post(surviving_worker, "/ann/one/messages", text=str(number))
    assert post(surviving_worker, "/ann/one/messages", **hello) == [{"saved": True}, {"done": True}]
    assert store.load_meta("ann.one").iteration == 12


def test_undo_and_chat_listing_work(workers, store, tmp_path):
    first, second = workers
    post(first, "/ann/one/messages", text="Hello.")
    after_hello = store.load("ann.one")
    passed_over = request_payment(second, "17")
    for number in range(13):
        post(first, "/ann/one/messages", text=str(number))
    for _ in range(13):
        assert second.client.post("/ann/one/undo").status_code == 204
    assert get_conversation(first) == ["Hello.", "The user said: Hello.", "Pay 17", ""]
    assert first.client.get("/ann/one").json()["approval"]["approve"] == [build_payment("17")]
    assert post(first, "/ann/one/approval", id=passed_over, approves=True) == 409

    second.client.post("/ann/one/undo")
    undone = store.load("ann.one")
    assert (undone.context, undone.answer) == (after_hello.context, after_hello.answer)
    assert undone.meta.prompt_tokens > after_hello.meta.prompt_tokens
    codes = [first.client.post(f"/ann/{chat}/undo").status_code for chat in ("one", "one", "none")]
    assert codes == [204, 409, 404]

    post(first, "/bob/one/messages", text="Hello.")
    store.forget_history("bob.one")
    assert first.client.post("/bob/one/undo").status_code == 409
    post(first, "/ann/two/messages", text="Pay 18")
    assert second.client.get("/ann").json()["chats"] == [
        {"chat": "two", "status": "waiting_input"},
        {"chat": "one", "status": "running"},
    ]
    assert read_payments(tmp_path) == []


def test_tool_exception_becomes_error_result(workers, store, tmp_path):
    worker = workers[0]
    post(worker, "/ann/one/approval", id=request_payment(worker, "broken and 2"), approves=True)
    assert get_conversation(worker)[2:4] == ["[error] This failed, and may have run.", "Paid."]
    assert store.load_meta("ann.one").status == "complete"


def test_only_started_call_is_reported_as_interrupted_after_kill(workers):
    killed_worker, surviving_worker = workers
    post(
        killed_worker,
        "/ann/one/approval",
        id=request_payment(killed_worker, "1 and fatal and 3"),
        approves=True,
    )
    post(surviving_worker, "/ann/one/messages", text="Well?")
    assert get_conversation(surviving_worker)[2:5] == [
        "Paid.",
        "[error] This was interrupted, and may have run.",
        "[error] This was not run.",
    ]


def test_undo_works_for_turn_larger_than_window(workers):
    worker = workers[0]
    invoices = " and ".join(map(str, range(22)))
    post(worker, "/ann/one/approval", id=request_payment(worker, invoices), approves=True)
    assert worker.client.post("/ann/one/undo").status_code == 204
    assert get_conversation(worker) == []


@pytest.mark.postgres
class TestOnPostgres:
    @pytest.fixture
    def database_url(self, server):
        return server.url

    def test_two_servers_share_one_chat(self, workers, tmp_path):
        def send_message(index):
            return post(workers[index % 2], "/ann/one/messages", text=f"Message {index}")[-1]

        with ThreadPoolExecutor(4) as executor:
            assert list(executor.map(send_message, range(8))) == [{"done": True}] * 8
        assert workers[0].client.post("/ann/one/undo").status_code == 204
        messages = workers[1].client.get("/ann/one").json()["messages"]
        assert [message["kind"] for message in messages] == ["UserMessage", "AssistantTurn"] * 7
        assert len({message["text"] for message in messages}) == 14
        assert workers[0].client.get("/ann").json()["chats"][0]["chat"] == "one"
        assert not (tmp_path / "runs").exists()
