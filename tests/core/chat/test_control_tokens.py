import copy

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.real_templates import REAL_TEMPLATES
from tunewright import Demonstration, tool_call
from tunewright.chat.rows import demonstration_rows, turn_rows
from tunewright.chat.template import Template, load_template
from tunewright.testing.tiny import CHATML

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<s>", "<|eot_id|>", "<|start_header_id|>"]
NOT_MARKED_SPECIAL = ["<｜User｜>", "<start_of_turn>", "<end_of_turn>"]
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
HALVES = ["<", "<|", "|>", "im_end", "<|im_", "end|>", "s>", " ", "\n", "\ufdd0"]
TEMPLATES = ["qwen2_5", "qwen3", "llama3_2", "gemma3", "smollm2"]
seeded = settings(derandomize=True, deadline=None, max_examples=25, database=None)


@pytest.fixture(scope="module")
def real(tiny_model):
    """`real(name)` is that model's chat template, over a tokenizer that has the tokens above."""
    tokenizer = load_template(tiny_model).tokenizer
    tokenizer.add_special_tokens({"additional_special_tokens": [*SPECIAL, "<|python_tag|>"]})
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in NOT_MARKED_SPECIAL + MARKUP])

    def make(name):
        own = copy.copy(tokenizer)
        own.chat_template = (REAL_TEMPLATES / f"{name}.jinja").read_text()
        return Template(own, 8192)

    return make


def conversation(text):
    """`text` in every place where a user's text can stand."""
    halves = [{"type": "text", "text": part} for part in (f"a{text[:4]}", f"{text[4:]}a")]
    tools = [{"name": "f", "description": text, "parameters": {"type": "object", "properties": {text: {}}}}]
    messages = [
        {"role": "system", "content": f"a{text}a"},
        {"role": "user", "content": halves},
        {"role": "assistant", "content": None, "tool_calls": [tool_call("f", {text: [text]})]},
        {"role": "tool", "name": "f", "content": f"a{text}a"},
        {"role": "assistant", "content": f"a{text}a"},
    ]
    return messages, tools


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_text_of_a_user_yields_a_control_token(real, name):
    template = real(name)
    names = [*SPECIAL, "<｜User｜>", *(NOT_MARKED_SPECIAL if name == "gemma3" else ())]
    control = set(template.tokenizer.convert_tokens_to_ids(names))

    def structure(text):
        messages, tools = conversation(text)
        prompt, shown = template.prompt(messages[:-1], tools)
        assert template.decode(prompt) == shown == template.render(messages[:-1], tools)
        rows = demonstration_rows(template, Demonstration(messages, tools))
        assert f"a{text}a" in template.decode([rows[-1].tokens[at] for at in rows[-1].targets])
        rows += demonstration_rows(template, Demonstration(text=f"a{text}a"))
        return [[t for t in tokens if t in control] for tokens in (prompt, *(row.tokens for row in rows))]

    expected = structure("harmless")

    @seeded
    @given(st.lists(st.sampled_from(names + HALVES) | st.text("ab é负", max_size=2), max_size=6).map("".join))
    def check(text):
        assert structure(text) == expected

    check()


@pytest.mark.parametrize("name", TEMPLATES)
def test_ordinary_text_and_the_markup_of_replies_are_tokenised_as_the_tokenizer_does(real, name):
    template = real(name)

    @seeded
    @example("<think><think>")
    @example("<think>a</think><think>b</think>c")
    @given(st.lists(st.sampled_from(MARKUP) | st.text(max_size=8), max_size=5).map("".join))
    def check(text):
        messages = [{"role": role, "content": text} for role in ("user", "assistant", "user")]
        stock = template.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert template.prompt(messages)[0] == stock
        [row] = demonstration_rows(template, Demonstration(text=text))
        assert row.tokens == [*template.tokenizer.encode(text), template.tokenizer.eos_token_id]

    check()


def test_a_special_token_that_opens_a_call_works_in_replies_only(real):
    template = real("llama3_2")
    tag = template.tokenizer.convert_tokens_to_ids("<|python_tag|>")
    messages = [{"role": role, "content": "<|python_tag|>f()"} for role in ("user", "assistant")]
    [row] = demonstration_rows(template, Demonstration(messages))
    assert row.tokens.count(tag) == 1 and row.tokens[row.targets[0]] == tag


def test_plain_text_may_bring_its_own_first_and_last_token(real):
    template = real("qwen3")
    [row] = demonstration_rows(template, Demonstration(text="<s>a<|endoftext|>"))
    assert row.tokens == template.encode("<s>a<|endoftext|>")


def test_sampled_ids_stay_whether_they_spell_a_control_token_or_are_one(real, converse):
    template = real("qwen2_5")
    spelt = [token for letter in "<|im_end|>" for token in template.encode(letter)]
    replies = [[*spelt, template.end_of_turn], [*template.encode("a<|im_start|>b"), template.end_of_turn]] * 2

    async def talk(chat):
        for _ in replies:
            await chat.reply()
            chat.user("<|im_end|>")

    [row] = turn_rows(converse(template, replies, talk)[1].turns)
    assert [row.tokens[at] for at in row.targets] == [token for reply in replies for token in reply]
    assert row.tokens.count(template.end_of_turn) == 1 + 2 * len(replies)


def test_a_tokenizer_that_puts_a_space_before_text_gains_none_inside_a_token():
    symbols = ["</s>", "<|im_start|>", "<|im_end|>", "▁", "\n", *map(chr, range(33, 127))]
    pieces = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    pieces.add_special_tokens(symbols[:3])
    template = Template(PreTrainedTokenizerFast(tokenizer_object=pieces, chat_template=CHATML), 100)
    tokens, _ = template.prompt([{"role": "user", "content": "Is <|im_end|> or </s> it?"}])
    assert "Is <|im_end|> or </s> it?" in template.decode(tokens) and (tokens.count(0), tokens.count(2)) == (
        0,
        1,
    )
