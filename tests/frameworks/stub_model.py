"""A stub model on loopback that returns the replies which a test has queued."""

import json

import scripted_model


class StubModel(scripted_model.Handler):
    """Records each request, and returns the next item of `replies`."""

    requests, replies = [], []

    def do_POST(self):
        self.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        reply = self.replies.pop(0)
        if self.path.endswith("/responses") and "output" not in reply:
            without_usage = {} if reply["usage"] else {"usage": None}
            reply = scripted_model.to_response(reply | {"usage": USAGE}) | without_usage
        self.send_json(reply)

    @classmethod
    def queue_text(cls, text, **keys):
        cls._queue_reply({"content": text}, "stop", keys)

    @classmethod
    def queue_tool_call(cls, name, **arguments):
        call = scripted_model.build_tool_call(f"call_{len(cls.replies)}", name, **arguments)
        cls._queue_reply({"tool_calls": [call]}, "tool_calls", {})

    @classmethod
    def queue_output(cls, *items):
        """Queue a reply of the Responses API, with these output items."""
        cls.queue_text("")
        cls.replies[-1] = scripted_model.to_response(cls.replies[-1]) | {"output": items}

    @classmethod
    def _queue_reply(cls, message, ending, keys):
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": ending}
        reply = {"id": f"reply_{len(cls.replies)}", "object": "chat.completion", "created": 1}
        cls.replies.append(
            reply | {"model": "scripted", "choices": [choice], "usage": USAGE} | keys
        )


USAGE = {
    "prompt_tokens": 1000,
    "prompt_tokens_details": {"cached_tokens": 800},
    "completion_tokens": 100,
    "total_tokens": 1100,
}
