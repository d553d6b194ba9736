"""A stub model server that implements OpenAI's Chat Completions and Responses on loopback.

If offered the tool `multiply`, it computes the seconds in a week. Otherwise it echoes, and answers
"Pay 17 and 18" by calling `pay` for each invoice. As a program, it prints its base URL and serves
until it is stopped.
"""

import json
import os
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from zlib import crc32

Json = dict[str, Any]

FACTORS = [24, 60, 60]


def build_tool_call(call_id: str, name: str, **arguments: object) -> Json:
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def build_calculator_reply(messages: list[Json]) -> Json:
    results = [
        message["content"]
        for message in messages
        if message["role"] == "tool" and message["content"].isdigit()
    ]
    product = int(results[-1]) if results else 7
    step = len(results)
    if step == len(FACTORS):
        return {"content": f"A week has {product:,} seconds."}
    return {"tool_calls": [build_tool_call(f"call_{step}", "multiply", a=product, b=FACTORS[step])]}


def build_chat_reply(messages: list[Json]) -> Json:
    role = messages[-1]["role"]
    text = messages[-1]["content"]
    if role == "user" and text.startswith("Pay "):
        invoices = text.removeprefix("Pay ").split(" and ")
        return {
            "tool_calls": [
                build_tool_call(uuid.uuid4().hex, "pay", invoice=invoice) for invoice in invoices
            ]
        }
    return {"content": f"The {role} said: {text}"}


def to_chat_request(request: Json) -> Json:
    """Convert the parts of a Responses request that the script needs."""
    messages = []
    for item in request["input"]:
        if item.get("type") == "function_call_output":
            messages.append({"role": "tool", "content": item["output"]})
        elif "role" in item:
            messages.append(item)
    return {"messages": messages, "tools": [{"function": tool} for tool in request["tools"]]}


def to_response(completion: Json) -> Json:
    message = completion["choices"][0]["message"]
    output = [
        {"type": "function_call", "call_id": call["id"], **call["function"]}
        for call in message.get("tool_calls", ())
    ]
    if "content" in message:
        text = {"type": "output_text", "text": message["content"], "annotations": []}
        item = {"type": "message", "role": "assistant", "status": "completed", "content": [text]}
        output.append(item | {"id": f"msg_{completion['id']}"})
    used = completion["usage"]
    usage = {
        "input_tokens": used["prompt_tokens"],
        "input_tokens_details": used["prompt_tokens_details"] | {"cache_write_tokens": 0},
        "output_tokens": used["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": used["total_tokens"],
    }
    keys = {"id": completion["id"], "model": completion["model"], "created_at": 0}
    return keys | {"object": "response", "status": "completed", "output": output, "usage": usage}


def build_chunks(completion: Json) -> list[Json]:
    choice = completion["choices"][0]
    message = choice["message"]
    deltas: list[Json] = [{"role": "assistant"}]
    deltas += [{"content": f"{word} "} for word in message.get("content", "").split()]
    for index, call in enumerate(message.get("tool_calls", ())):
        deltas.append({"tool_calls": [call | {"index": index}]})
    choices = [{"index": 0, "delta": delta} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]})
    return [
        completion | {"object": "chat.completion.chunk", "choices": [choice_delta]}
        for choice_delta in choices
    ]


class Handler(BaseHTTPRequestHandler):
    def build_choice(self, request: Json) -> Json:
        tools = [tool["function"]["name"] for tool in request.get("tools", ())]
        script = build_calculator_reply if "multiply" in tools else build_chat_reply
        message = {"role": "assistant", **script(request["messages"])}
        return {"finish_reason": "stop", "message": message}

    def complete(self, request: Json) -> Json:
        choice = self.build_choice(request)
        prompt_tokens = len(json.dumps(request["messages"])) // 4
        completion_tokens = len(json.dumps(choice)) // 4
        usage = {
            "prompt_tokens": prompt_tokens,
            "prompt_tokens_details": {"cached_tokens": prompt_tokens // 3},
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }
        keys = {
            "id": f"reply_{crc32(json.dumps(request).encode())}",
            "object": "chat.completion",
            "created": 0,
        }
        return keys | {"model": "scripted", "choices": [choice | {"index": 0}], "usage": usage}

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.endswith("/responses"):
            self.send_json(to_response(self.complete(to_chat_request(request))))
        elif request.get("stream"):
            self.send_stream(build_chunks(self.complete(request)))
        else:
            self.send_json(self.complete(request))

    def send_json(self, reply: Json) -> None:
        self.send_headers("application/json")
        self.wfile.write(json.dumps(reply).encode())

    def send_stream(self, chunks: list[Json]) -> None:
        self.send_headers("text/event-stream")
        for chunk in chunks:
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            time.sleep(0.01)

    def send_headers(self, content_type: str) -> None:
        self.send_response(200)
        self.send_header("content-type", content_type)
        self.end_headers()

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


def start_server(handler: type[Handler] = Handler) -> str:
    """Serve in a daemon thread, and return the base URL."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/v1"


def get_model_from_environment() -> str:
    """Return `$MODEL`.

    If neither it nor `$OPENAI_BASE_URL` is set, start and use the stub server.
    """
    if "MODEL" not in os.environ and "OPENAI_BASE_URL" not in os.environ:
        os.environ.update(OPENAI_BASE_URL=start_server(), OPENAI_API_KEY="none")
    return os.environ.get("MODEL", "scripted")


if __name__ == "__main__":
    print(start_server(), flush=True)
    threading.Event().wait()
