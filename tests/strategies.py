"""Hypothesis strategies."""

from hypothesis import strategies as st

import leviath_persistence as lp

texts = st.text(max_size=12)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)
calls = st.builds(lp.SerializedToolCall, id=texts, name=texts, arguments=json_values)
kinds = st.one_of(
    st.just(lp.Text()),
    st.just(lp.UserMessage()),
    st.builds(lp.AssistantTurn, tool_calls=st.lists(calls, max_size=2)),
    st.builds(lp.ToolResult, tool_call_id=texts, tool_name=texts, is_error=st.booleans()),
)
parts = st.builds(lp.Part, mime_type=st.just("text/plain"), body=texts)
entries = st.builds(
    lp.RegionEntrySnapshot,
    content=texts | st.lists(parts, max_size=2),
    tokens=st.integers(0, 2**40),
    kind=kinds,
    metadata=json_values,
    key=st.none() | texts,
    taint=st.sampled_from(lp.TaintLevel),
)
