import json
import re
from collections import Counter

import pytest

from tunewright import Context, Episode, InputError, Job, Settings, run_recipe
from tunewright.chat.model import Sampling
from tunewright.evaluate.results import summarize_evaluation
from tunewright.play.player import Player
from tunewright.testing import ScriptedModel
from tunewright_tasks.should_respond import build_messages, read_action
from tunewright_tasks.should_respond.conversation import Conversation
from tunewright_tasks.should_respond.generator import dealt, generate_rows, spare_names
from tunewright_tasks.should_respond.rows import write_reply


def job(test_data=None, **options):
    settings = Settings(task="should-respond", test_data=test_data and str(test_data), options=options)
    return Job(Context(settings))


def evaluate(job, script):
    """The evaluation of a model that answers with `script(the user's text)`."""
    player = Player(
        job.task, ScriptedModel(lambda request: script(request.messages[-1]["content"])), Sampling()
    )
    episodes = [job.context.wait(player.play(example, 0)) for example in job.examples("test")]
    for episode in episodes:
        job.context.wait(job.rewards.grade([episode]))
    return summarize_evaluation(job.name, job.task, {"base": episodes})


def score(due, reply, **options):
    made = job(**options)
    example = next(example for example in made.examples("test") if example.target == due)
    return made.task.decision(Episode(example, [{"role": "assistant", "content": reply}]))


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        (
            "<response><name>Nova</name><reasoning>no STOP</reasoning><action> respond </action></response>",
            "RESPOND",
        ),
        ("<response><action>STOP</action></response><response><action>IGNORE</action></response>", "STOP"),
        ("<response><reasoning><action>STOP</action></reasoning></response>", None),
        ("<response><action>REPLY</action></response>", None),
        ("I would IGNORE this", None),
        ("", None),
    ],
)
def test_reading_a_reply(reply, action):
    assert read_action(reply) == action


@pytest.mark.parametrize(
    ("due", "reply", "value", "accuracy", "well_formed"),
    [
        ("RESPOND", write_reply("RESPOND"), 1.2, 1, 1),
        ("RESPOND", "<action>RESPOND</action>", 1.0, 1, 0),
        ("RESPOND", write_reply("IGNORE"), -0.1, 0, 1),
        ("STOP", write_reply("IGNORE"), 0.5, 0, 1),
        ("IGNORE", write_reply("REPLY"), -0.8, 0, 0),
        ("IGNORE", "", -0.8, 0, 0),
    ],
)
def test_the_reward(due, reply, value, accuracy, well_formed):
    given = score(due, reply)
    assert (given.value, given.metrics) == (
        pytest.approx(value),
        {"accuracy": accuracy, "format": well_formed},
    )


@pytest.mark.parametrize(
    ("due", "said", "value"),
    [("STOP", "RESPOND", -9.8), ("STOP", "IGNORE", 0.5), ("IGNORE", "RESPOND", -0.1)],
)
def test_speaking_after_stop_can_cost_more_than_other_errors(due, said, value):
    assert score(due, write_reply(said), spoke_after_stop=-10).value == pytest.approx(value)


def test_an_alias_for_an_action_is_shared_by_reward_and_evaluation():
    aliases = {"action_aliases": {"REPLY": "RESPOND"}}
    assert score("RESPOND", write_reply("reply"), **aliases).value == pytest.approx(1.2)
    for options, said in (({}, "invalid"), (aliases, "RESPOND")):
        [model] = evaluate(job(test_rows=30, **options), lambda text: write_reply("REPLY"))["models"]
        assert model["confusion"] == {due: {said: 10} for due in ("IGNORE", "RESPOND", "STOP")}


def test_answering_everything_shows_in_recall_slices_and_baselines():
    result = evaluate(job(), lambda text: write_reply("RESPOND"))
    [model] = result["models"]
    assert [model["metrics"][f"recall_{action}"] for action in ("RESPOND", "IGNORE", "STOP")] == [1, 0, 0]
    slices = {name: part["metrics"]["accuracy"] for name, part in model["slices"]["slice"].items()}
    expected = {
        "direct address": 1,
        "third-person mention": 0,
        "other addressee": 0,
        "own message": 0,
        "stop": 0,
    }
    assert slices.items() >= expected.items()
    majority, named = result["baselines"]
    assert majority["metrics"]["accuracy"] == pytest.approx(1 / 3)
    assert named["slices"]["slice"]["direct address"]["metrics"]["accuracy"] == 1
    assert named["slices"]["slice"]["third-person mention"]["metrics"]["accuracy"] == 0


@pytest.mark.parametrize(
    ("agent", "text", "named"),
    [
        ("Eliza", "Eliza help me", True),
        ("Eliza", "thanks @eliza!", True),
        ("Eliza", "Elizabeth, help me", False),
        ("DM", "ask the admin or DMitri", False),
        ("Eliza", "see example.org/eliza", False),
        ("C++", "hey C++ you there", True),
        ("小美", "小美你好", True),
    ],
)
def test_names_match_whole_words(agent, text, named):
    assert Conversation.from_transcript(agent, f"Ann: {text}").names_agent() is named


def test_renaming_everyone_leaves_the_built_in_prompt_unchanged():
    for row in generate_rows("test", 200):
        renamed = Conversation.from_row(row).renamed(spare_names(0)).to_row()
        assert renamed["agent"] != row["agent"]
        before, after = (
            build_messages(r["agent"], r["history"], r.get("aliases", ())) for r in (row, renamed)
        )
        assert before == after


def test_a_model_that_leans_on_names_is_caught_flipping():
    def flips(script):
        [model] = evaluate(job(placeholders=False, test_rows=90), script)["models"]
        return model["metrics"]["rename_flip"]

    assert flips(lambda text: write_reply("RESPOND" if "DM" in text else "IGNORE")) > 0.1
    assert flips(lambda text: write_reply("IGNORE")) == 0


def test_splits_share_no_agent_name_and_no_sentence_pattern():
    owners = {}
    for split in ("train", "validation", "test"):
        for entry in (entry for entries in dealt(split).values() for entry in entries):
            assert owners.setdefault(entry, split) == split, entry
    trained = {row["agent"] for seed in range(3) for row in generate_rows("train", 300, seed)}
    assert trained.isdisjoint(row["agent"] for seed in range(3) for row in generate_rows("test", 300, seed))


def test_held_out_rows_are_balanced_seeded_and_follow_the_rule_for_open_calls():
    rows = generate_rows("test", 300)
    assert Counter(row["action"] for row in rows) == {"RESPOND": 100, "IGNORE": 100, "STOP": 100}
    assert rows == generate_rows("test", 300) != generate_rows("test", 300, seed=1)
    for open_calls, action in ((False, "IGNORE"), (True, "RESPOND")):
        calls = [e for e in job(open_calls=open_calls).examples("test") if e.row["slice"] == "open call"]
        assert {example.target for example in calls} == {action}
        assert ("asks the room" in calls[0].messages[0]["content"]) is open_calls


def test_generated_rows_read_back(cli, tmp_path):
    assert cli("data", "generate", "--split", "test", "--out", tmp_path / "rows.jsonl").code == 0
    written, generated = (made.examples("test") for made in (job(tmp_path / "rows.jsonl"), job()))
    assert [(e.messages, e.target) for e in written] == [(e.messages, e.target) for e in generated]


def test_an_eliza_row_keeps_its_prompt_and_needs_a_readable_label(tmp_path):
    def read(answer):
        messages = [
            {"role": "user", "content": "Say STOP to stop.\n"},
            {"role": "assistant", "content": answer},
        ]
        (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages}))
        return job(tmp_path / "rows.jsonl").examples("test")

    [example] = read("<response><name>Nova</name><action>Ignore</action></response>")
    assert (example.messages, example.target) == (
        [{"role": "user", "content": "Say STOP to stop.\n"}],
        "IGNORE",
    )
    with pytest.raises(InputError, match="holds no <action>"):
        read("IGNORE")


def test_an_eliza_template_is_filled_with_live_history(tmp_path):
    (tmp_path / "template.txt").write_text("Should {{agentName}} answer?\n{{providers}}")
    example = job(template=tmp_path / "template.txt").examples("test")[0]
    first, heading, *lines = example.messages[0]["content"].splitlines()
    assert (first, heading) == (f"Should {example.row['agent']} answer?", "# Conversation Messages")
    assert len(lines) == len(example.row["history"])
    assert all(re.match(r"\d\d:\d\d \(.+\) \[[0-9a-f-]{36}\] \w+: ", line) for line in lines)


def test_a_typed_chat_is_posed_as_in_training():
    example = job(agent="Nova").task.ask("Ann: lunch?\nBen: Nova, any ideas?")
    assert example.messages[-1]["content"] == "B: lunch?\nLast message:\nA: @Bot, any ideas?\n(calls you)"


def test_earlier_messages_are_cut_but_keep_their_names_and_the_last_stays_whole():
    text = "one two three four, does Ann Lee or Nova know?"
    history = [{"speaker": "Ann Lee", "text": "Ann Lee is here"}, *[{"speaker": "Ben", "text": text}] * 2]
    assert build_messages("Nova", history, history_words=3, cues=False)[-1]["content"].splitlines() == [
        "B: @B is here",
        "A: one two three @B @Bot?",
        "Last message:",
        "A: one two three four, does @B or @Bot know?",
    ]


@pytest.mark.parametrize(
    ("transcript", "cue"),
    [
        ("Ann: hello", "to the room"),
        ("Ann: Nova, hi\nNova: hi Ann", "your own"),
        ("Ann: I asked Nova\nBen: lunch?\nAnn: and then?", "in your thread"),
        ("Nova: Ann, try this\nBen: Ann, no\nAnn: ok", "side talk"),
        ("Nova: Ann, try this\nAnn: @Ben look", "for someone else"),
        ("Nova: done\nAnn: oh\nAnn: thanks", "right after you"),
        ("Ann: hey Nova how are you", "calls you"),
        ("Ann: what now, nova?", "calls you"),
        ("Ann: Nova help me", "has your name"),
        ("Ann: according to Nova, it will rain", "has your name"),
    ],
)
def test_cues(transcript, cue):
    messages = job(agent="Nova").task.ask(transcript).messages
    assert messages[-1]["content"].endswith(f"\n({cue})")


@pytest.mark.parametrize(
    ("options", "sizes"), [({}, [170, 10, 20]), ({"test_share": 0, "validation_share": 0}, [200, 0, 0])]
)
def test_the_held_out_shares_of_a_file(tmp_path, options, sizes):
    rows = [
        {"agent": "Nova", "history": [{"speaker": "Ann", "text": f"Nova, {number}?"}], "action": "RESPOND"}
        for number in range(200)
    ]
    (tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = Job(
        Context(Settings(task="should-respond", data=str(tmp_path / "chat.jsonl"), options=options))
    ).task
    assert [len(task.examples(split)) for split in ("train", "validation", "test")] == sizes


def test_the_rl_recipe_compares_three_ways_to_train(tiny_model, tmp_path):
    short = {f"{stage}.steps": 1 for stage in ("sft", "sft+grpo", "grpo")}
    short |= {f"{stage}.max_tokens": 64 for stage in ("sft+grpo", "grpo", "eval")}
    short |= {"options.train_rows": 3, "options.test_rows": 3, "model": tiny_model, "system_prompt": "Go."}
    result = run_recipe("should-respond-rl", tmp_path / "run", overrides=short).evaluation
    assert [model["name"] for model in result["models"]] == ["base", "sft", "sft+grpo", "grpo"]
    assert result["conclusion"]["candidate"] == "grpo"


@pytest.mark.parametrize(
    ("recipe", "candidate", "metric"),
    [("should-respond-few", "best-samples", "accuracy"), ("should-respond-costs", "sft+grpo", "reward")],
)
def test_a_recipe_sets_grpo_beside_its_rivals(recipe, candidate, metric, tiny_model, tmp_path):
    short = {f"{stage}.steps": 1 for stage in ("sft", "best-samples", "longer-sft", "sft+grpo")}
    short |= {f"{stage}.max_tokens": 64 for stage in ("rollout", "sft+grpo", "eval")}
    short |= {"options.train_rows": 3, "options.test_rows": 3, "model": tiny_model, "system_prompt": "Go."}
    result = run_recipe(recipe, tmp_path / "run", overrides=short).evaluation
    names = {model["name"] for model in result["models"]}
    assert names == {"base", "sft", "longer-sft", "sft+grpo", "best-samples"}
    assert (result["conclusion"]["candidate"], result["metric"]) == (candidate, metric)
