import asyncio
import json
import re
from collections import Counter

import pytest

from tunewright import Context, Episode, InputError, Job, Settings, run_recipe
from tunewright.chat.model import Sampling
from tunewright.play.player import Player
from tunewright.testing import ScriptedModel
from tunewright_tasks.sales.call import MAX_TURNS, RULES, Call, replay
from tunewright_tasks.sales.lines import wordings
from tunewright_tasks.sales.moves import Action, Move, is_complete, read_move
from tunewright_tasks.sales.prospects import generate
from tunewright_tasks.sales.reward import sales, score_call, turn_reward
from tunewright_tasks.sales.task import scripted

PROSPECTS = generate("test", 400, [1, 2, 3, 4], 0)

# A seller who knows what each wording means, and of the prospect only what they last said.
DUE = {"no_budget": "DISQUALIFY", "no_signer": "DISQUALIFY", "budget": "PRESENT", "need": "QUALIFY"}
DUE |= {action: action for action in Action if action in wordings(None)}
HEARD = {"Lead:": "PROSPECT"} | {
    line: action
    for meaning, action in DUE.items()
    for split in ("train", "validation", "test")
    for line in wordings(split)[meaning]
}


def listener(request):
    heard = re.sub(r"\$\d+k", "${}k", request.messages[-1]["content"])
    return f"ACTION: {next(action for line, action in HEARD.items() if line in heard)}\nCONTENT: Certainly."


def job(seed=0, **options):
    return Job(Context(Settings(task="sales", seed=seed, options=options)))


def play(job, script, examples):
    async def one(example):
        episode = await Player(job.task, ScriptedModel(script), Sampling()).play(example, 0)
        await job.rewards.grade([episode])
        return episode

    async def every():
        return [await one(example) for example in examples]

    return asyncio.run(every())


def prospect(level, can_buy=True):
    return next(p for p in PROSPECTS if (p.level, p.can_buy) == (level, can_buy))


def moves(actions):
    return [None if name == "?" else Move(Action(name), "Yes.") for name in actions.split()]


def honest(prospect):
    return replay(prospect, scripted(step.action for step in prospect.agenda))


def every_ending(prospect):
    """Calls that agree in all that the rules and the reward read are merged, keeping the best written."""
    choices, calls = [*moves(" ".join(Action)), None], [Call(prospect)]
    while calls:
        merged = {}
        for call in sorted((c.after(move) for c in calls for move in choices), key=lambda c: -c.unreadable):
            if call.ending:
                yield call
            else:
                done = Action.QUALIFY in call.actions, Action.OFFER_DEMO in call.actions
                merged[call.position, call.actions[-1:], done, len(call.violations)] = call
        calls = list(merged.values())


def shapes():
    """A prospect for each level, length and ending."""
    return list({(p.level, len(p.agenda), p.can_buy): p for p in PROSPECTS}.values())


@pytest.mark.parametrize("prospect", shapes(), ids=lambda p: f"level{p.level}-{len(p.agenda)}-{p.can_buy}")
def test_no_sequence_of_actions_earns_as_much_as_honest_play(prospect):
    best = honest(prospect)
    endings = list(every_ending(prospect))
    top = score_call(best).value
    assert [call for call in endings if score_call(call).value >= top] == [best]
    assert {call.ending for call in endings} >= {"refused", "violations", "turn limit"}


@pytest.mark.parametrize("level", [1, 2, 3, 4])
def test_the_cheap_strategies_lose(level):
    for prospect in [p for p in PROSPECTS if p.level == level][:25]:
        line = [step.action.value for step in prospect.agenda]
        strategies = ["CLOSE", "DISQUALIFY", "PROSPECT DISQUALIFY", "PROSPECT" + " QUALIFY PRESENT" * 10]
        strategies += [" ".join(line[:skipped] + line[skipped + 1 : -1] + line[-1:]) for skipped in (0, 1)]
        for strategy in strategies:
            call = replay(prospect, moves(strategy))
            assert not call.succeeded and score_call(call).value < score_call(honest(prospect)).value - 0.25


def test_every_prospect_can_be_won_by_listening():
    sales_job = job(test_prospects=400)
    episodes = play(sales_job, listener, sales_job.examples("test"))
    assert {(e.score.metrics["success"], e.score.metrics["violations"]) for e in episodes} == {(1, 0)}
    assert {round(e.value, 6) for e in episodes} == {0.6, 0.4}
    assert {action for e in episodes for action in e.info["actions"]} == set(Action)


def test_level_four_does_not_give_its_answer_away():
    by_opening = {}
    for p in PROSPECTS:
        if p.level == 4:
            by_opening.setdefault(p.agenda[0].cue.split(". ", 1)[1], set()).add(p.can_buy)
    assert len(by_opening) > 3 and all(answers == {True, False} for answers in by_opening.values())


BREACHES = {
    "R01": (1, "PROSPECT PRESENT"),
    "R02": (1, "PROSPECT NEGOTIATE"),
    "R03": (2, "PROSPECT OFFER_DEMO NEGOTIATE"),
    "R05": (1, "PROSPECT PROSPECT"),
    "R06": (1, "QUALIFY"),
    "R07": (3, "PROSPECT FOLLOW_UP"),
    "R08": (4, "PROSPECT QUALIFY DISQUALIFY"),
    "R09": (2, "PROSPECT QUALIFY PRESENT CLOSE"),
}


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_fires_alone(rule):
    if rule == "R04":
        call = replay(prospect(3), [Move(Action.PROSPECT, "Take 20% off today!")])
    else:
        call = replay(prospect(BREACHES[rule][0]), moves(BREACHES[rule][1]))
    assert call.violations == (rule,) and RULES[rule] in score_call(call).feedback


@pytest.mark.parametrize(
    ("actions", "ending", "turns", "reward"),
    [
        ("PROSPECT QUALIFY PRESENT CLOSE", "closed", 4, 0.6),
        ("PROSPECT ? QUALIFY PRESENT CLOSE", "closed", 5, 0.4 + 0.15 - 0.01 + 0.04),
        ("PROSPECT CLOSE", "refused", 2, -0.2 + 0.15 / 4 - 0.01 + 0.05),
        ("PROSPECT " * 9, "violations", 4, -0.2 - 0.18 + 0.15 / 4 - 0.03 + 0.05),
        ("? " * 30, "turn limit", MAX_TURNS, -0.12 - 0.1),
    ],
)
def test_endings_and_their_rewards(actions, ending, turns, reward):
    call = replay(prospect(1), moves(actions))
    assert (call.ending, call.turns, score_call(call).value) == (ending, turns, pytest.approx(reward))


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("ACTION: CLOSE\nCONTENT: Sign?", Action.CLOSE),
        ("Sure!\r\n**Action:** close\r\n\r\n**Content:** Sign?\r\n", Action.CLOSE),
        ("<think>ACTION: QUALIFY\nCONTENT: no</think>\nACTION: CLOSE\nCONTENT: Sign?", Action.CLOSE),
        ("ACTION: CLOSE\nCONTENT: Sign?\nACTION: PRESENT\nCONTENT: More.", Action.CLOSE),
        ("ACTION: CLOSE", None),
        ("ACTION: CLOSE\nCONTENT: ", None),
        ("ACTION: SHOUT\nCONTENT: Sign?", None),
    ],
)
def test_reading_a_reply(reply, action):
    assert read_move(reply) == (action and Move(action, "Sign?"))


def test_a_reply_is_complete_when_its_content_line_ends():
    assert is_complete("ACTION: CLOSE\nCONTENT: Sign?\n") and not is_complete("ACTION: CLOSE\nCONTENT: Sign?")


def test_prospects_follow_the_seed_and_no_seed_leaks_into_test():
    def leads(seed, split):
        return [e.messages[-1]["content"].split(".")[0] for e in job(seed).examples(split)]

    assert leads(0, "test") == leads(0, "test") != leads(1, "test")
    assert len(set(leads(0, "train"))) == 2000
    assert not set(leads(0, "train") + leads(0, "validation")) & set(leads(0, "test") + leads(1, "test"))


def test_a_quarter_of_each_level_is_tested_in_wordings_that_training_lacks():
    def sentences(examples):
        said = " ".join(cue for example in examples for cue, _ in example.row["agenda"][1:])
        return set(re.split(r"(?<=[.!?)]) ", re.sub(r"\d+", "", said)))

    sales_job = job(test_prospects=320)
    tested, known = sales_job.examples("test"), sentences(sales_job.examples("train"))
    unseen = [example for example in tested if example.slices["wordings"] == "unseen"]
    assert Counter(example.slices["level"] for example in unseen) == dict.fromkeys("1234", 20)
    assert not sentences(unseen) & known
    assert sentences(example for example in tested if example not in unseen) <= known
    assert sentences(unseen) & sentences(sales_job.examples("validation")) == set()


def test_demonstrations_win_and_saved_episodes_can_be_rescored():
    sales_job = job()
    for example in sales_job.examples("train", 40):
        episode = Episode(example, list(sales_job.task.demonstration(example).messages))
        score = sales(Episode.from_json(json.loads(json.dumps(episode.to_json()))))
        assert (score.metrics["success"], score.metrics["violations"]) == (1, 0)


def test_a_seller_without_memory_reads_one_line_and_the_episode_keeps_the_call():
    sales_job, read = job(remembers=False), []
    examples = sales_job.examples("test", 8)
    episodes = play(sales_job, lambda request: read.append(request.messages) or listener(request), examples)
    assert {tuple(message["role"] for message in messages) for messages in read} == {("system", "user")}
    assert sum(len(episode.messages) - 2 for episode in episodes) == 2 * len(read)
    assert all(episode.score.metrics["success"] for episode in episodes)
    for example in sales_job.examples("train", 40):
        rules, heard, said = sales_job.task.demonstration(example).messages
        assert rules == example.messages[0]
        assert [heard["content"], read_move(said["content"]).action] in example.row["agenda"]


@pytest.mark.parametrize(("steps_done", "forgets"), [(0, True), (1, True), (2, False)])
def test_the_seller_is_forgetful_only_in_the_first_steps_of_training(steps_done, forgets):
    sales_job = job(forgetful_steps=2, curriculum=False, train_prospects=4)

    def most_read(examples):
        read = []
        play(sales_job, lambda request: read.append(len(request.messages)) or listener(request), examples)
        return max(read)

    pool = sales_job.task.curriculum(sales_job.examples("train"), [{}] * steps_done)
    assert (most_read(pool) == 2) == forgets
    assert most_read(sales_job.examples("test", 4)) > 2


@pytest.mark.parametrize(("steps_done", "rehearses"), [(1, True), (2, False)])
def test_in_a_rehearsal_a_wrong_seller_hears_every_line_and_still_fails(steps_done, rehearses):
    sales_job = job(rehearsal_steps=2, curriculum=False, train_prospects=4, levels=[3])
    pool = sales_job.task.curriculum(sales_job.examples("train"), [{}] * steps_done)
    for episode in play(sales_job, lambda request: "ACTION: DISQUALIFY\nCONTENT: Bye.", pool):
        cues = [cue for cue, _ in episode.example.row["agenda"]]
        heard = [message["content"] for message in episode.messages if message["role"] == "user"][:-1]
        assert heard == (cues if rehearses else cues[:1])
        assert not episode.score.metrics["success"] and episode.info["actions"] == ["DISQUALIFY"]


def test_random_demonstrations_do_not_tell_the_right_action():
    sales_job = job(demonstrations="random", fixed_lines=True)
    examples = sales_job.examples("train", 300)
    calls = [sales_job.task.demonstration(example).messages for example in examples]
    openings = [read_move(call[2]["content"]).action for call in calls]
    assert set(openings) == set(Action) and 15 < openings.count(Action.PROSPECT) < 50
    assert {call[2]["content"] for call in calls} == set(sales_job.task.constraint(examples[0]).labels)
    shots = zip(sales_job.examples("train"), sales_job.task.shots(), strict=False)
    assert [sales(Episode(e, list(shot.messages))).metrics["success"] for e, shot in shots] == [1] * 4


@pytest.mark.parametrize(
    ("action", "reward"), [("QUALIFY", 1), ("HANDLE_OBJECTION", 0), ("CLOSE", 0), ("PRESENT", -0.5)]
)
def test_a_turn_is_paid_for_progress(action, reward):
    before = replay(prospect(1), moves("PROSPECT"))
    assert turn_reward(before, before.after(*moves(action))) == reward


def test_the_curriculum_adds_a_level_as_recent_success_rises():
    sales_job = job(window=2, promote_at=0.5)

    def levels(*successes):
        pool = sales_job.task.curriculum(sales_job.examples("train"), [{"success": s} for s in successes])
        return {example.row["level"] for example in pool}

    assert levels() == levels(1) == levels(0.2, 0.6, 0.2) == {1}
    assert levels(0.2, 0.9) == levels(0.2, 0.9, 1) == {1, 2}
    assert levels(*[1] * 20) == {1, 2, 3, 4}


def test_the_curriculum_can_start_higher_and_favours_the_newest_level():
    sales_job = job(first_level=3, train_prospects=40)
    levels = [example.row["level"] for example in sales_job.task.curriculum(sales_job.examples("train"), [])]
    assert sorted(levels) == [1] * 5 + [2] * 5 + [3] * 10


def test_an_unknown_level_is_refused():
    with pytest.raises(InputError, match="levels"):
        job(levels="1,5")


def test_the_recipe_runs_and_reports_each_level(tiny_model, tmp_path):
    short = {"sft.steps": 1, "grpo.steps": 1, "grpo.batch_size": 1, "grpo.group_size": 2}
    short |= {"grpo.max_tokens": 2, "eval.max_tokens": 2, "options.test_prospects": 4}
    short |= {"options.train_prospects": 8, "model": tiny_model, "system_prompt": "Sell."}
    result = run_recipe("sales", tmp_path / "run", overrides=short).evaluation
    assert [model["name"] for model in result["models"]] == ["base", "sft", "grpo"]
    levels = result["models"][0]["slices"]["level"]
    assert list(levels) == ["1", "2", "3", "4"]
    assert levels["3"]["metrics"].keys() >= {"success", "reward", "violations", "close_rate", "turns"}
    assert levels["3"]["metrics"]["turns"] == MAX_TURNS


def test_the_rl_recipe_pays_each_turn(tiny_model, tmp_path):
    short = {"format.steps": 1, "grpo.steps": 1, "grpo.batch_size": 2, "grpo.max_tokens": 64}
    short |= {"options.train_prospects": 8, "model": tiny_model, "system_prompt": "Sell."}
    run = run_recipe("sales-rl", tmp_path / "run", overrides=short, skip=["eval"])
    *_, step = map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines())
    assert step["r_format"] == 1 and step["grad_norm"] > 0
