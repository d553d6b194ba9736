"""Restore a recorded run, add one turn, save it to another store and validate the files.

Usage: continue_run.py RUNS_DIR RUN_ID OUTPUT_DIR
"""

import json
import sys

import jsonschema

import leviath_persistence as lp

source, run_id, target = sys.argv[1:]
agent = lp.restore_agent(lp.RunStore(source).load(run_id))

agent.record_call(provider="scripted", model="answer-1", prompt_tokens=1400, cost_usd=0.003)
agent.add_assistant_turn("Picked up in Python, and finished.")
agent.finish("Finished in Python.")

store = lp.RunStore(target)
store.save(agent)

for name in ("meta", "context", "stages"):
    path = store.root / run_id / f"{name}.json"
    jsonschema.validate(json.loads(path.read_bytes()), lp.load_schema(name))
    print(f"wrote {target}/{run_id}/{path.name}, valid against {name}.schema.json")
