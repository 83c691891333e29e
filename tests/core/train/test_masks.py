"""What the model is shown, and which of its tokens are trained."""

import pytest

from tunewright import Demonstration, Example, evaluate_models, train_adapter
from tunewright.chat.rows import demonstration_rows
from tunewright.chat.template import load_template
from tunewright.testing.tiny import CHATML
from tunewright_backends.torch.policy import TorchPolicy

# The generation prompt holds an empty thought, which no past turn has.
NOT_A_PREFIX = CHATML.replace("assistant\\n' }}{% endif", "assistant\\n<think></think>' }}{% endif")
TALK = [
    {"role": role, "content": content}
    for role, content in [
        ("system", "s"),
        ("user", "a"),
        ("assistant", "one"),
        ("user", "b"),
        ("assistant", "two"),
    ]
]


@pytest.mark.parametrize("chat_template", [CHATML, NOT_A_PREFIX])
def test_only_replies_and_their_end_of_turn_token_are_trained(tiny_models, chat_template):
    template = load_template(tiny_models(chat_template=chat_template))
    rows = demonstration_rows(template, Demonstration(TALK))
    assert (
        template.decode([row.tokens[at] for row in rows for at in row.targets])
        == "one<|im_end|>two<|im_end|>"
    )
    assert rows[-1].tokens[: -len("two") - 1] == template.prompt(TALK[:-1])[0]
    assert len(rows) == (1 if chat_template == CHATML else 2)


def test_sft_grpo_and_evaluation_build_the_same_prompt_with_one_bos(
    tiny_models, registry, tmp_path, monkeypatch
):
    from tokenizers import Tokenizer, processors

    model = tiny_models(chat_template="{{ bos_token }}" + CHATML)
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 3)])
    tokenizer.save(f"{model}/tokenizer.json")
    assert load_template(model).tokenizer.encode("a")[0] == 3

    seen, submit, backward = [], TorchPolicy.submit, TorchPolicy.forward_backward

    def spy_on_sampling(self, request):
        seen.append(tuple(request.prompt))
        return submit(self, request)

    def spy_on_training(self, groups, loss):
        seen.extend(tuple(row.tokens[: row.targets[0]]) for group in groups for row in group)
        return backward(self, groups, loss)

    monkeypatch.setattr(TorchPolicy, "submit", spy_on_sampling)
    monkeypatch.setattr(TorchPolicy, "forward_backward", spy_on_training)
    monkeypatch.setattr(
        "tunewright.testing.EchoTask.examples", lambda self, split: [Example("1", TALK[:2], "a")]
    )
    settings = {"task": "echo", "model": model, "backend": "torch", "registry": registry}
    counts = []
    for method in ("sft", "grpo"):
        train_adapter(tmp_path / method, method=method, steps=1, **settings)
        counts.append(len(seen))
    evaluate_models(**settings)
    assert 0 < counts[0] < counts[1] < len(seen)
    [prompt] = set(seen)
    assert (prompt[0], prompt.count(3)) == (3, 1)
