"""Transfer of a run to Leviath with `hand_off`."""

import copy
import sys

import pytest

import leviath_persistence as lp
from support import NOW, create_agent, read_record_kinds, save_agent

BLUEPRINT = """
[stages.intro]
system_prompt = "Say hello."
[stages.work]
system_prompt = "Do the work."
[stages.plan]
[context.regions]
notes = { kind = "temporary" }
brief = { kind = "pinned" }
"""


@pytest.fixture
def blueprint(tmp_path):
    (path := tmp_path / "agent.leviath").write_text(BLUEPRINT)
    return path


def get_entry_texts(snapshot):
    return {
        r.name: [entry.content for entry in r.entries]
        for r in snapshot.context.regions
        if r.entries
    }


@pytest.mark.parametrize("resave", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_hand_off_aligns_stage_prompt_and_task(store, blueprint, resave):
    blueprint.write_bytes(resave(BLUEPRINT).encode())
    agent = create_agent()
    agent.window.regions.append(lp.Region("unused", "temporary", 9))
    agent.record_call(NOW, "acme", "big", 5)
    agent.enter_stage("work", NOW)
    agent.enter_stage("plan", NOW)
    lp.hand_off(store, agent, blueprint)
    assert get_entry_texts(store.load("run")) == {"brief": ["Help"]}

    agent.enter_stage("work", NOW)
    lp.hand_off(store, agent, blueprint.parent)
    saved = store.load("run")
    meta = saved.meta
    assert (meta.status, meta.stage_index, meta.num_stages) == ("paused", 1, 3)
    assert (meta.current_stage, meta.agent_path) == ("work", str(blueprint))
    assert [(s.index, s.name, s.prompt_tokens) for s in saved.stages] == [
        (0, "intro", 0),
        (1, "work", 0),
        (2, "plan", 5),
    ]
    assert get_entry_texts(saved) == {
        "brief": ["Help"],
        "stage_instructions": ["[Stage instructions: Do the work.]"],
    }


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("stages.work", "stages.other", r"drop the stages \['work'\]"),
        ("notes =", "other =", r"drop the regions \['notes'\]"),
        ("pinned", "temporary", "no pinned region for the task"),
        ("[stages.plan]", "[stages.plan", "not TOML.*line 6"),
        ("stages.", "steps.", "has no stages"),
        ('{ kind = "pinned" }', "5", "/context/regions"),
        ("", "", "workdir"),
    ],
)
def test_lossy_hand_off_raises_and_modifies_nothing(store, blueprint, old, new, cause):
    blueprint.write_text(BLUEPRINT.replace(old, new))
    agent = create_agent(workdir=None if old else str(blueprint))
    agent.window.regions.append(lp.Region("notes", "temporary", 9))
    agent.add_user_message("A note.", region="notes")
    before = copy.deepcopy(agent)
    with pytest.raises(lp.PersistenceError, match=cause):
        lp.hand_off(store, agent, blueprint)
    assert agent == before and not store.root.exists()


@pytest.mark.parametrize(
    ("setting", "text"),
    [
        ("tool_permissions", 'tool_permissions = { write_file = "deny" }'),
        ("context.hide", 'context = { hide = ["brief"] }'),
        ("context.regions", 'context = { regions = { own = { kind = "pinned" } } }'),
        ("sandbox", 'sandbox = { kind = "container" }'),
        ("accepts_messages", "accepts_messages = false"),
    ],
)
def test_hand_off_rejects_settings_inherited_from_other_stage(store, blueprint, setting, text):
    strict = BLUEPRINT.replace("[stages.plan]", f"[stages.plan]\n{text}")
    blueprint.write_text(strict)
    with pytest.raises(lp.InvalidArgument, match=f"with the {setting} of 'intro'"):
        lp.hand_off(store, create_agent(), blueprint)
    blueprint.write_text(strict.replace("[stages.intro]", f"[stages.intro]\n{text}"))
    lp.hand_off(store, create_agent(), blueprint)
    assert store.load_meta("run").status == "paused"


def test_hand_off_compares_permissions_with_entry_stage(store, blueprint):
    text = BLUEPRINT.replace(
        "[stages.plan]", '[stages.plan]\ntool_permissions = { shell = "allow" }'
    )
    blueprint.write_text('[agent]\nentry_stage = "plan"' + text)
    lp.hand_off(store, agent := create_agent(), blueprint)
    agent.enter_stage("intro", NOW)
    with pytest.raises(lp.InvalidArgument, match="tool_permissions of 'plan'"):
        lp.hand_off(store, agent, blueprint)


@pytest.mark.parametrize(
    ("layout", "size", "limit"),
    [
        ("", 1, "max_items is 10"),
        ('conversation = { kind = "sliding_window", max_items = 39 }', 1, "max_items is 39"),
        ('conversation = { kind = "sliding_window", max_items = 40 }', 600, "max_tokens is 5000"),
        ('brief = { kind = "pinned" }', 1100, "max_tokens is 10000"),
    ],
)
def test_hand_off_rejects_window_that_leviath_would_evict_from(
    store, blueprint, layout, size, limit
):
    layout = layout and f'[context.regions]\ntask = {{ kind = "pinned" }}\n{layout}'
    blueprint.write_text(f"[stages.plan]\n[stages.work]\n{layout}")
    agent = create_agent()
    for _ in range(40):
        agent.add_user_message("x" * size)
    with pytest.raises(lp.InvalidArgument, match=limit):
        lp.hand_off(store, agent, blueprint)


def test_hand_off_leaves_agent_unchanged_when_save_fails(faulty_store, blueprint):
    save_agent(faulty_store, agent := create_agent())
    before, faulty_store.full_disk_run_ids = copy.deepcopy(agent), {"run"}
    with pytest.raises(OSError, match="No space"):
        lp.hand_off(faulty_store, agent, blueprint)
    assert agent == before
    faulty_store.full_disk_run_ids = set()
    assert save_agent(
        faulty_store, agent
    ).meta.status == "running" and "StatusChanged" not in read_record_kinds(faulty_store)


def test_hand_off_renumbers_stage_logs(store, blueprint):
    blueprint.write_text("[stages.work]\n[stages.plan]")
    for index, name in enumerate(["plan", "work"]):
        store.append_lines("run", index, [name])
    lp.hand_off(store, create_agent(), blueprint)
    assert [store.read_lines("run", index) for index in (0, 1)] == [["work"], ["plan"]]


@pytest.mark.parametrize(
    ("layout", "homes"),
    [
        ('query = { kind = "pinned", seed = "task" }', ["query"]),
        ('query = { kind = "pinned", seed = "task_input" }', ["query"]),
        ('query = { kind = "temporary", seed = { caller = "task" } }', ["query"]),
        ('task = { kind = "pinned", seed = "other" }\nquery = { seed = "task" }', ["query"]),
        ('task = { kind = "pinned" }\nquery = { seed = "task" }', ["task", "query"]),
        ('task = { kind = "pinned" }', ["task"]),
    ],
)
def test_hand_off_inserts_task_into_seeded_region(store, blueprint, layout, homes):
    regions = f'[context.regions]\nreport_path = {{ kind = "pinned" }}\n{layout}'
    blueprint.write_text(f"[stages.plan]\n[stages.work]\n{regions}")
    lp.hand_off(store, create_agent(), blueprint)
    assert get_entry_texts(store.load("run")) == {name: ["Help"] for name in homes}


@pytest.mark.parametrize(
    ("strategy", "most"),
    [
        ('"bulk", overflow = 3', 15),
        ('"bulk"', 22),
        ('"compact"', 22),
        ('"per_item", overflow = 3', 12),
    ],
)
def test_hand_off_allows_overflow_of_eviction_strategy(store, blueprint, strategy, most):
    window = f'conversation = {{ kind = "sliding_window", max_items = 12, strategy = {strategy} }}'
    blueprint.write_text(BLUEPRINT + window)
    agent = create_agent()
    for _ in range(most):
        agent.add_user_message("x")
    lp.hand_off(store, agent, blueprint)
    agent.add_user_message("one too many")
    with pytest.raises(lp.InvalidArgument, match=f"is {most};"):
        lp.hand_off(store, agent, blueprint)


def test_hand_off_rejects_pending_call_until_it_has_result(store, blueprint):
    agent = create_agent()
    agent.add_assistant_turn("", [lp.SerializedToolCall(id="c1", name="pay", arguments={})])
    with pytest.raises(lp.InvalidArgument, match=r"\['c1'\] have no result"):
        lp.hand_off(store, agent, blueprint)
    agent.add_tool_result("c1", "pay", "[error] It may have run.")
    lp.hand_off(store, agent, blueprint)
    assert store.load_meta("run").status == "paused"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("[stages.plan.transitions]\n[stages.work]\n[stages.plan]", None),
        ("[[stages.plan.x]]\n[stages.work.y]\n  [ stages . 'plan' ] # late", None),
        ("[stages.plan.transitions]\n[stages.plan]\n[stages.work]", 0),
        ("[stages.work]\n[stages.plan]\n[stages.work.transitions]", 1),
        ('[stages.work]\nx = """\n[stages.plan.y]\n[stages.z]\n"""\n[stages.plan]', 1),
        ("[stages.work]\n[stages.plan]\nx = '''\n[stages.work]\n'''\ny = [\n[\"stages\"]\n]", 1),
    ],
)
def test_hand_off_rejects_ambiguous_stage_order(store, blueprint, text, index, newline):
    blueprint.write_text(text, newline=newline)
    if index is None:
        with pytest.raises(lp.InvalidDocument, match=r"move \[stages.plan\] before its sub-tables"):
            lp.hand_off(store, create_agent(), blueprint)
    else:
        lp.hand_off(store, create_agent(), blueprint)
        assert store.load_meta("run").stage_index == index


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="its tomllib reads TOML 1.1")
def test_hand_off_error_names_toml_1_1(store, blueprint):
    blueprint.write_text(BLUEPRINT.replace('{ kind = "pinned" }', '{\n  kind = "pinned",\n}'))
    with pytest.raises(lp.InvalidDocument, match=r"line 9.*TOML 1\.1"):
        lp.hand_off(store, create_agent(), blueprint)
