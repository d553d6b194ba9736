"""A private, offline Leviath with a scripted model on loopback."""

import json
import os
import shutil
import subprocess
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

import leviath_persistence as lp
from support import find_free_port, is_listening, start_process, wait_until

INSTALL = "cargo install leviath-cli --version 0.6.4 --locked --ignore-rust-version --debug"
ANSWER = "Leviath finished it."
TOKEN = "a-token-for-this-test-only"

FILES = {
    "config.toml": """\
default_provider = "scripted"
update_check = false
[model_providers.scripted]
script = "scripted"
[title]
provider = "scripted"
model = "title-1"
[security]
allow_local_network = true
""",
    "providers/scripted.rhai": """\
// @max_context_tokens 400000
fn initialize(config) { #{} }
fn inference(state, request) {
    let headers = #{"content-type": "application/json"};
    parse_json(http_post("http://127.0.0.1:PORT/", to_json(request), headers))
}
""",
    "agents/helper/agent.leviath": """\
[agent]
name = "helper"
version = "1.0.0"
description = "helper"
entry_stage = "answer"

[stages.answer]
mode = "autonomous"
model = { models = [{ provider = "scripted", model = "answer-1" }] }
available_tools = ["list_dir", "write_file", "shell", "submit_output"]
max_iterations = 20
system_prompt = "Answer."
[stages.answer.transitions]

[context.regions]
task = { kind = "pinned", max_tokens = 8000, seed = "task" }
conversation = { kind = "sliding_window", max_items = 2000, max_tokens = 300000 }
""",
    "agents/staged/agent.leviath": """\
[agent]
name = "staged"
version = "1.0.0"
description = "staged"
entry_stage = "plan"

[stages.plan]
mode = "autonomous"
model = { models = [{ provider = "scripted", model = "plan-1" }] }
system_prompt = "Make a plan."
[stages.plan.transitions.check]

[stages.check]
mode = "autonomous"
model = { models = [{ provider = "scripted", model = "check-1" }] }
system_prompt = "Check the plan."
[stages.check.transitions.answer]

[stages.answer]
mode = "autonomous"
model = { models = [{ provider = "scripted", model = "answer-1" }] }
available_tools = ["submit_output"]
system_prompt = "Give the answer."
[stages.answer.transitions]

[context.regions]
brief = { kind = "pinned", max_tokens = 8000, seed = "task" }
conversation = { kind = "sliding_window", max_items = 2000, max_tokens = 300000 }
""",
}


def find_lev():
    lev = shutil.which(os.environ.get("LEV") or "lev")
    if not lev or "0.6.4" not in subprocess.check_output([lev, "--version"], text=True):
        pytest.fail(f"lev 0.6.4 is not at $LEV or on PATH. Install it: {INSTALL}", pytrace=False)
    return os.path.abspath(lev)


class ScriptedModel(BaseHTTPRequestHandler):
    """Makes any `first_calls`, then submits an answer, and then ends its turn."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(request)
        reply = {"content": "Done.", "tool_calls": [], "finish_reason": "Complete"}
        if request["model"] == "answer-1" and self.server.first_calls:
            reply |= {"tool_calls": self.server.first_calls.copy(), "finish_reason": "ToolCall"}
            self.server.first_calls.clear()
        elif request["model"] == "answer-1" and ANSWER not in json.dumps(request):
            call = {"id": "submit", "name": "submit_output", "arguments": {"content": ANSWER}}
            reply |= {"tool_calls": [call], "finish_reason": "ToolCall"}
        body = json.dumps(reply | {"tokens_used": {"prompt_tokens": 9, "completion_tokens": 3}})
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


class Leviath(ExitStack):
    def __init__(self, home):
        super().__init__()
        self.lev, self.home = find_lev(), home
        self.store = lp.RunStore(home / ".leviath/runs")
        self.blueprint = home / ".leviath/agents/helper/agent.leviath"
        (workdir := home / "project").mkdir()
        self.options = {
            "cwd": workdir,
            "env": {
                "PATH": os.environ["PATH"],
                "LANG": "C.UTF-8",
                "HOME": str(home),
                "LEVIATH_HOME": str(home),
                "LEVIATH_SKIP_DOTENV": "1",
                "LEVIATH_API_TOKEN": TOKEN,
            },
        }
        model = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), ScriptedModel))
        model.first_calls = self.first_calls = []
        model.requests = self.model_requests = []
        threading.Thread(target=model.serve_forever, daemon=True).start()
        self.callback(model.shutdown)
        for name, text in FILES.items():
            path = home / ".leviath" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text.replace("PORT", str(model.server_port)))
            path.chmod(0o600)

    def start_daemon(self):
        self.enter_context(start_process(self.lev, "daemon", **self.options))
        wait_until((self.home / ".leviath/control.sock").exists)
        self("ps")  # The daemon responds only after it has scanned the runs directory.

    def __call__(self, *arguments):
        return self._run(self.lev, *arguments)

    def _run(self, *command):
        options = {"stdin": subprocess.DEVNULL, "text": True, "timeout": 60, **self.options}
        return subprocess.check_output(command, **options)

    def api(self):
        port = find_free_port()
        command = self.lev, "serve", "--host", "127.0.0.1", "--port", port
        self.enter_context(start_process(*command, **self.options))
        wait_until(lambda: is_listening(port))
        headers = {"Authorization": f"Bearer {TOKEN}"}
        url = f"http://127.0.0.1:{port}/api"
        return self.enter_context(httpx.Client(base_url=url, headers=headers, trust_env=False))

    def dashboard(self):
        """Start `lev dash`, and return a function that presses keys and reads the screen."""
        tmux = "tmux", "-u", "-S", self.home / "tmux.sock"
        self._run(*tmux, "new-session", "-d", "-x", "100", "-y", "30", self.lev, "dash")
        self.callback(self._run, *tmux, "kill-server")

        def screen(*keys):
            if keys:
                self._run(*tmux, "send-keys", *keys)
            return self._run(*tmux, "capture-pane", "-p")

        return screen
