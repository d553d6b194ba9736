"""The tail of a Leviath journal, which may have a turn that no other file has."""

import json

import pytest

import leviath_persistence as lp
from support import JOURNALS, encode_journal, read_records

RECORDS = [json.loads(element) for element in read_records(JOURNALS / "0.6.4/mid-batch/run.lvr")]
BATCH = [record for record in RECORDS if "ToolBatch" in record][-1]["ToolBatch"]


def get_pending_batch(journal_store, records):
    (journal_store.root / "mid-batch/run.lvr").write_bytes(encode_journal(records))
    return journal_store.load_journal("mid-batch").pending


def test_batch_of_other_iteration_is_not_pending(journal_store):
    batch = BATCH | {"iteration": BATCH["iteration"] + 1}
    assert get_pending_batch(journal_store, [*RECORDS, {"ToolBatch": batch}]) is None


def test_batch_before_any_meta_is_not_pending(journal_store):
    assert get_pending_batch(journal_store, [{"ToolBatch": BATCH}]) is None


@pytest.mark.parametrize("call_id", ["plain", 'needs "escapes"'])
def test_batch_in_last_window_is_not_pending(journal_store, call_id):
    agent = lp.restore_agent(journal_store.load("mid-batch"))
    agent.add_assistant_turn("", [lp.SerializedToolCall(id=call_id, name="ls", arguments={})])
    snapshot = lp.snapshot_agent(agent, 1)
    meta = json.loads(lp.dump_meta(snapshot.meta)) | {"iteration": BATCH["iteration"]}
    window = json.loads(lp.dump_context(snapshot.context))
    batch = {"ToolBatch": BATCH | {"calls": [BATCH["calls"][-1] | {"id": call_id, "result": None}]}}
    records = [{"Header": {"meta": meta}}, batch]
    assert get_pending_batch(journal_store, records) is not None
    records.append({"Checkpoint": {"meta": meta, "context": window, "at": 1}})
    assert get_pending_batch(journal_store, records) is None


def test_fork_appends_pending_turn_to_conversation(journal_store):
    regions = journal_store.load_context(journal_store.fork("mid-batch")).regions
    (conversation,) = [region for region in regions if region.name == "conversation"]
    result = conversation.entries[-1]
    assert (result.kind.tool_call_id, result.kind.is_error) == (BATCH["calls"][0]["id"], False)


def test_last_record_with_zeroed_final_byte_is_torn(journal_store):
    path = journal_store.root / "mid-batch/run.lvr"
    calls = journal_store.load_journal("mid-batch").model_calls
    usage = next(record for record in RECORDS if "InferenceUsage" in record)
    path.write_bytes(encode_journal([*RECORDS, usage])[:-1] + b"\0")
    assert journal_store.load_journal("mid-batch").model_calls == calls


def test_corruption_is_reported_at_record_offset(journal_store):
    start = len(encode_journal(RECORDS[:1]))
    with pytest.raises(lp.InvalidDocument, match=f"at byte {start}:"):
        get_pending_batch(journal_store, [RECORDS[0], b"no record", *RECORDS[1:]])
