"""An esper world of scripted agents. If it is killed, the next start resumes the runs.

Usage: world.py RUNS_DIR [SECONDS_PER_TICK]
"""

import sys
import time

import esper

import leviath_persistence as lp

LABELS = {"host": "demo-world"}
AGENT_SPECS = [  # run id, title, parent
    ("lead", "Audit the shop", ""),
    ("cart", "Audit cart.py", "lead"),
    ("tax", "Audit tax.py", "lead"),
    ("deploy", "Deploy to production", ""),
    ("flaky", "Summarise the tickets", ""),
]
TURNS = 4


def spawn_entity(agent: lp.Agent) -> None:
    # Systems can query each component separately. The Agent groups them for saving.
    parts = agent.metadata, agent.state, agent.window, agent.totals, agent.flags, agent.ledger
    esper.create_entity(agent, *parts)


class InferenceSystem(esper.Processor):
    """A stub for a model. The script's position is `iteration`, so it survives a restart."""

    def __init__(self, lane: lp.WriteLane) -> None:
        self.lane = lane

    def process(self, now: int) -> None:
        for _, agent in esper.get_component(lp.Agent):
            if agent.state.status == lp.AgentStatus.ACTIVE:
                self.run_turn(agent, now)

    def run_turn(self, agent: lp.Agent, now: int) -> None:
        run = agent.metadata
        state = agent.state
        agent.record_call(now, "scripted", "demo-1", 900, 40, cost_usd=0.004)
        text = f"{run.title}: step {state.iteration}"
        agent.add_assistant_turn(text)
        self.lane.append_line(run.run_id, agent.ledger.current_index, text)
        if state.iteration == 1:
            agent.enter_stage("work", now)
        elif state.iteration == 2 and state.children:
            state.status = lp.AgentStatus.WAITING
        elif state.iteration == TURNS and run.run_id == "deploy":
            agent.wait(lp.ToolApproval(), now)
        elif state.iteration == TURNS and run.run_id == "flaky":
            agent.fail("the ticket server is down", now)
        elif state.iteration == TURNS:
            agent.finish(f"{run.title}: nothing wrong.", now)


class ChildWaitSystem(esper.Processor):
    def process(self, now: int) -> None:
        runs = [parts for _, parts in esper.get_components(lp.RunMetadata, lp.AgentState)]
        unfinished = {run.run_id for run, state in runs if state.status == lp.AgentStatus.ACTIVE}
        for _, state in runs:
            if state.status == lp.AgentStatus.WAITING and state.children:
                outstanding = len(unfinished.intersection(state.children))
                state.waiting_on = lp.Children(outstanding=outstanding)
                if not outstanding:
                    state.status = lp.AgentStatus.ACTIVE


class PersistenceSystem(esper.Processor):
    def __init__(self, dispatcher: lp.SnapshotDispatcher) -> None:
        self.dispatcher = dispatcher

    def process(self, now: int) -> None:
        self.dispatcher.tick((agent for _, agent in esper.get_component(lp.Agent)), now)


def has_working_agent() -> bool:
    states = (state for _, state in esper.get_component(lp.AgentState))
    return any(lp.clock_runs(state.status, state.waiting_on) for state in states)


def main(runs_dir: str, secs_per_tick: str = "0.05") -> None:
    store = lp.RunStore(runs_dir)
    restored, problems = lp.restore_unfinished(store, labels=LABELS)
    print(f"restored {len(restored)} unfinished runs", *problems, sep="\n")
    agents = {agent.metadata.run_id: agent for agent in restored}
    stored_runs = store.scan().runs
    for run_id, title, parent_id in AGENT_SPECS:
        if run_id not in stored_runs:
            agents[run_id] = lp.start_agent(
                "auditor",
                title,
                ["plan", "work"],
                run_id=run_id,
                title=title,
                labels=LABELS,
                parent=agents.get(parent_id),
            )
    for agent in agents.values():
        spawn_entity(agent)

    with lp.WriteLane(store) as lane, lp.SnapshotDispatcher(lane) as dispatcher:
        esper.add_processor(InferenceSystem(lane), priority=2)
        esper.add_processor(ChildWaitSystem(), priority=1)
        esper.add_processor(PersistenceSystem(dispatcher), priority=0)
        while has_working_agent():
            esper.process(int(time.time()))
            time.sleep(float(secs_per_tick))


if __name__ == "__main__":
    main(*sys.argv[1:])
