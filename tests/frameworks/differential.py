"""Running one conversation twice: with a framework's own persistence, and with our example."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stub_model import USAGE, StubModel

import leviath_persistence as lp


@dataclass
class Scenario:
    agent: Any
    prompts: list[str]
    replies: list[str | tuple[str, dict]]
    """The model's replies in order: a text, or a tool's name and arguments."""
    options: dict = field(default_factory=dict)
    """The keywords for the framework's run function."""
    expected_error: type[Exception] | tuple[()] = ()
    """The guardrail error that replaces the turn's answer."""


def run_scenario(scenario: Scenario, run_turn: Callable[[str], Any]):
    """Return the requests that the model received, and each turn's answer."""
    StubModel.requests.clear()
    for reply in scenario.replies:
        if isinstance(reply, str):
            StubModel.queue_text(reply)
        else:
            StubModel.queue_tool_call(reply[0], **reply[1])
    answers = []
    for prompt in scenario.prompts:
        try:
            answers.append(run_turn(prompt))
        except scenario.expected_error as error:
            answers.append(type(error))
    assert StubModel.replies == []
    has_error = any(isinstance(answer, type) for answer in answers)
    assert has_error == bool(scenario.expected_error)
    return StubModel.requests.copy(), answers


def assert_same_as_native(store, scenario, run_native_turn, run_example_turn):
    """Returns the requests. `run_native_turn` returns the answer as text or JSON."""
    expected_requests, expected_answers = run_scenario(scenario, run_native_turn)

    def run_turn_and_load_answer(prompt):
        run_example_turn(lp.RunStore(store.root), prompt)
        return store.load_answer("run")

    requests, answers = run_scenario(scenario, run_turn_and_load_answer)
    assert requests == expected_requests
    assert answers == expected_answers
    meta = store.load_meta("run")
    assert meta.prompt_tokens + meta.cached_tokens == USAGE["prompt_tokens"] * len(requests)
    assert meta.completion_tokens == USAGE["completion_tokens"] * len(requests)
    return requests
