"""Each kind of tokenizer that GGUF exports accept, trained here and compared with llama.cpp's reading."""

import json
import subprocess

import gguf
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as split
from transformers import PreTrainedTokenizerFast

from tunewright import InputError
from tunewright.chat.template import Template
from tunewright_publish.export.gguf_file import SPLITTERS, Vocabulary

TEXT = "It's 12345 o'clock, I'LL pay 12345 €!\n\n  def naïve(x):\treturn x**2  # the other theme"
CHAT = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
SPECIAL = ["<unk>", "<s>", "</s>"]
PATTERNS = {name: steps[0] for steps, name in SPLITTERS.items()}


def byte_level(*steps, use_regex=True):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = split.Sequence([*steps, split.ByteLevel(False, use_regex=use_regex)])
    return tokenizer, {"special_tokens": SPECIAL, "initial_alphabet": split.ByteLevel.alphabet()}


def by_pattern(name):
    return byte_level(split.Split(Regex(PATTERNS[name]), "isolated"), use_regex=False)


def sentencepiece():
    tokenizer = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer, {"special_tokens": SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]}


def template_of(tokenizer, training):
    tokenizer.train_from_iterator(
        [TEXT], trainers.BpeTrainer(vocab_size=320, show_progress=False, **training)
    )
    spec = json.loads(tokenizer.to_str())
    del spec["added_tokens"][len(SPECIAL) :]
    names = dict(zip(["unk_token", "bos_token", "eos_token"], SPECIAL, strict=True))
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    return Template(PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT, **names), 512)


def write_vocabulary(template, path):
    writer = gguf.GGUFWriter(path, "llama")
    Vocabulary(template).write(writer, len(template.tokenizer) + 3)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


@pytest.mark.needs("llama-tokenize")
@pytest.mark.parametrize(
    "kind",
    [
        byte_level,
        lambda: byte_level(split.Digits(individual_digits=True)),
        lambda: by_pattern("qwen2"),
        lambda: by_pattern("llama-bpe"),
        sentencepiece,
    ],
    ids=["gpt-2", "smollm", "qwen2", "llama-bpe", "sentencepiece"],
)
def test_llama_cpp_splits_text_as_transformers_does(kind, tmp_path):
    template, path, text = template_of(*kind()), tmp_path / "vocabulary.gguf", TEXT[5:] + " 🙂 then"
    write_vocabulary(template, path)
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--log-disable", "--no-escape"]
    tokens = json.loads(subprocess.check_output(command, input=f"{text}</s>", encoding="utf-8"))
    assert tokens == template.prompt([{"role": "user", "content": text}])[0]


def test_added_tokens_that_look_special_are_control_tokens_as_in_llama_cpp(tmp_path):
    template, path = template_of(*byte_level()), tmp_path / "vocabulary.gguf"
    control, ordinary = ["<|fim_prefix|>", "<\uff5cUser\uff5c>", "<unused7>"], ["<tool_call>", "<think>"]
    template.tokenizer.add_tokens(control + ordinary)
    write_vocabulary(template, path)
    kinds = gguf.GGUFReader(path).get_field("tokenizer.ggml.token_type").contents()
    written = [kinds[index] for index in template.tokenizer.convert_tokens_to_ids(control + ordinary)]
    assert written == [gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.USER_DEFINED] * 2


def test_an_unknown_way_of_splitting_is_refused():
    with pytest.raises(InputError, match="--format merged"):
        Vocabulary(template_of(*byte_level(split.Punctuation())))
