"""On the same rollouts and rewards, our gradient is the one that TRL's GRPOTrainer takes."""

import random

import numpy as np
import pytest

from tunewright import Context, Episode, Example, Score, Settings, load_adapter
from tunewright.base.episodes import Turn
from tunewright.chat.template import load_template
from tunewright.compute.policy import State
from tunewright.train.grpo import weighted_groups
from tunewright.train.losses import PolicyGradient
from tunewright.train.microbatch import accumulate
from tunewright.train.options import GrpoOptions

PROMPTS = {"first prompt": [0.1, 0.9, 0.4, 0.4], "the second one": [1, 0, 0, 0], "tied": [0.5] * 4}
LONGEST, TEMPERATURE = 12, 0.7


def replies(prompt):
    draw = random.Random(prompt)
    return [draw.choices(range(4, 260), k=draw.randrange(1, LONGEST)) + [0] for _ in range(4)]


def trl_gradient(model, adapter, loss, folder):
    from datasets import Dataset
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    network = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(model), adapter, is_trainable=True
    )
    encode, gradient = load_template(model).encode, {}

    def rollouts(prompts, trainer):
        completions = [replies(prompt)[index % 4] for index, prompt in enumerate(prompts)]
        return {"prompt_ids": [*map(encode, prompts)], "completion_ids": completions, "logprobs": None}

    def reward(prompts, **_):
        return [PROMPTS[prompt][index % 4] for index, prompt in enumerate(prompts)]

    class Catch(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            named = [(name, weight) for name, weight in network.named_parameters() if weight.grad is not None]
            gradient.update(
                {name.replace(".default", ""): weight.grad.numpy().copy() for name, weight in named}
            )

    config = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        max_steps=1,
        per_device_train_batch_size=12,
        num_generations=4,
        max_completion_length=LONGEST,
        temperature=TEMPERATURE,
        loss_type=loss,
        max_grad_norm=0,
        save_strategy="no",
        report_to="none",
    )
    rows = Dataset.from_dict({"prompt": list(PROMPTS)})
    GRPOTrainer(network, reward, config, rows, rollout_func=rollouts, callbacks=[Catch()]).train()
    return gradient


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loss", ["dapo", "dr_grpo", "grpo"])
def test_the_gradient_equals_trls(echo_run, tiny_model, tmp_path, loss):
    encode = load_template(tiny_model).encode
    played = [
        [
            Episode(Example(prompt), [], turns=[Turn(encode(prompt), reply, [], "")], score=Score(reward))
            for reply, reward in zip(replies(prompt), rewards, strict=True)
        ]
        for prompt, rewards in PROMPTS.items()
    ]
    policy = Context(Settings(backend="torch")).backend().load(tiny_model)
    policy.set_state(State(load_adapter(echo_run)))
    groups = weighted_groups(played, GrpoOptions(loss=loss), LONGEST)
    accumulate(policy, groups, PolicyGradient(TEMPERATURE), 30)

    expected = trl_gradient(tiny_model, echo_run / "adapter", loss, tmp_path)
    assert policy.shares_prefix and expected.keys() == policy.parameters.keys()
    for key, gradient in expected.items():
        assert np.abs(gradient).max() > 1e-3
        np.testing.assert_allclose(policy.parameters[key].grad, gradient, atol=1e-5, rtol=1e-3, err_msg=key)
