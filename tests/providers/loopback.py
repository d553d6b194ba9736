"""A server that implements all three APIs, with and without streaming, and enforces their rules."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import rules

SCRIPT = [["a", "b"], ["c"], []]
"""The calls of each turn."""


def get_next_calls(request):
    text = json.dumps(request)
    return SCRIPT[2 if "saw c" in text else 1 if "saw b" in text else 0]


def build_chat_reply(request, size):
    rules.check_openai(request)
    usage = {"prompt_tokens": size, "completion_tokens": 5, "total_tokens": size + 5}
    usage["prompt_tokens_details"] = {"cached_tokens": size // 2}
    created = [
        rules.build_function_call(c, json.dumps({"at": c, "é": 1.0}))
        for c in get_next_calls(request)
    ]
    return rules.build_openai_reply(
        usage, content=None if created else "Done.", tool_calls=created or None
    )


def generate_chat_events(reply):
    message = reply["choices"][0]["message"]
    deltas = [{"role": "assistant"}, *({"content": letter} for letter in message["content"] or "")]
    for index, call in enumerate(message["tool_calls"] or ()):
        deltas.append(
            {"tool_calls": [call | {"index": index, "function": {"name": "look", "arguments": ""}}]}
        )
        for letter in call["function"]["arguments"]:
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": letter}}]})
    chunk = reply | {"object": "chat.completion.chunk", "usage": None}
    for delta in (*deltas, {}):
        choice = {"index": 0, "delta": delta, "finish_reason": None if delta else "stop"}
        yield chunk | {"choices": [choice]}
    yield chunk | {"choices": [], "usage": reply["usage"]}


def build_anthropic_reply(request, size):
    rules.check_anthropic(request)
    blocks = []
    for call in get_next_calls(request):
        thought = rules.build_thinking_block(f"Now {call}.\n")
        thought["signature"] += f".{rules.compute_binding(request)}"
        blocks += [thought, rules.build_tool_use(call, at=call)]
    usage = {"input_tokens": size, "output_tokens": 5, "cache_read_input_tokens": 7}
    blocks = blocks or [{"type": "text", "text": "Done."}]
    return rules.build_anthropic_reply(*blocks, usage=usage, stop_reason="end_turn")


def generate_anthropic_events(reply):
    yield {"type": "message_start", "message": reply | {"content": [], "stop_reason": None}}
    for index, block in enumerate(reply["content"]):
        keys = [key for key in ("text", "thinking", "signature") if key in block]
        deltas = [{"type": f"{key}_delta", key: block[key]} for key in keys]
        start = block | dict.fromkeys(keys, "")
        if "input" in block:
            deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            start["input"] = {}
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": d} for d in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": reply["usage"]}
    yield {"type": "message_stop"}


def build_responses_reply(request, size):
    rules.check_responses(request)
    assert request["store"] is False and "previous_response_id" not in request
    calls = get_next_calls(request)
    items = [rules.build_call_item(c, json.dumps({"at": c})) for c in calls] or [
        rules.build_message_item("Done.")
    ]
    usage = {"input_tokens": size, "output_tokens": 5, "total_tokens": size + 5}
    return rules.build_responses_reply(
        rules.build_reasoning_item(f"rs_{len(calls)}"), *items, usage=usage
    )


def generate_responses_events(reply):
    yield {"type": "response.created", "response": reply | {"output": [], "status": "in_progress"}}
    for index, item in enumerate(reply["output"]):
        for step in ("added", "done"):
            yield {"type": f"response.output_item.{step}", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": reply}


APIS = {
    "completions": (build_chat_reply, generate_chat_events),
    "messages": (build_anthropic_reply, generate_anthropic_events),
    "responses": (build_responses_reply, generate_responses_events),
}


class Provider(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        is_streamed = request.pop("stream", False)
        self.server.requests.append(request)
        reply_to, events_of = APIS[self.path.rpartition("/")[2]]
        try:
            status, reply = 200, reply_to(request, len(json.dumps(request)))
        except (AssertionError, LookupError, ValueError) as error:
            status, reply, is_streamed = 400, {"error": {"message": repr(error)}}, False
        self.send_response(status)
        self.send_header("content-type", "text/event-stream" if is_streamed else "application/json")
        self.end_headers()
        for event in events_of(reply) if is_streamed else ():
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        if not is_streamed:
            self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serve_loopback():
    """Yield the server's URL, and the list of received requests."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.requests
        finally:
            server.shutdown()
