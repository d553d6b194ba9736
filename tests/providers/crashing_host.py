"""A host on an official SDK, which is killed just before or after it saves a tool result.

Usage: crashing_host.py PROVIDER URL RUNS_DIR streamed|whole never|before|after
"""

import os
import sys

from clients import create_api_caller

import leviath_persistence as lp

name, url, root, how, dies = sys.argv[1:]
provider, store = getattr(lp.providers, name), lp.RunStore(root)
call_model = create_api_caller(name, url, how == "streamed")

try:
    agent = lp.restore_agent(store.load("run"))
except lp.RunNotFound:
    agent = lp.start_agent("helper", "Look around", ["work"], run_id="run", system="Be brief.")

while agent.state.status == "active":
    now = agent.metadata.started_at
    if calls := agent.pending_tool_calls():
        print("ran", calls[0].id, flush=True)
        image = store.attach("run", b"GIF89a\1\0\1\0", "image/gif")
        agent.add_tool_result(calls[0].id, calls[0].name, [f"saw {calls[0].id}", image])
        if dies == "before":
            os._exit(9)
    else:
        build_reply = call_model(provider.request(agent, store))
        turn = provider.record(agent, build_reply, now, cost_usd=0.25)
        if not turn.kind.tool_calls:
            agent.finish(turn.content, now)
    store.save(lp.snapshot_agent(agent, now))
    if calls and dies == "after":
        os._exit(9)
