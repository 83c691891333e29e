from tunewright import Example
from tunewright.testing import check_reward, check_task, play_task, registry_with

import tunewright_sums

REGISTRY = registry_with(tunewright_sums)


def test_the_task_conforms():
    check_task("sums", registry=REGISTRY)


def test_the_reward_conforms():
    example = Example("2+3", [{"role": "user", "content": "2 + 3 = ?"}], target="5")
    check_reward("sums", example, good="5", bad="6", registry=REGISTRY)


def test_a_model_that_can_add_is_always_right():
    def add(request):
        a, _, b, *_ = request.messages[-1]["content"].split()
        return str(int(a) + int(b))

    episodes = play_task("sums", add, limit=5, registry=REGISTRY)
    assert [episode.score.metrics["accuracy"] for episode in episodes] == [1] * 5
