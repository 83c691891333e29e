"""The docs work as written.

Each page is followed from top to bottom in a folder of its own: every `tunewright` line of a shell block is
run, and so is every Python block. The folder holds tests/doc_files/ and examples/, and a page that uses
runs/quickstart or runs/tickets without making it is given one. A loopback server stands in for the
hosted judges. A comment above a block changes this:

    <!-- file: mine.py -->            the block is saved under that name
    <!-- not run: needs a GPU -->     its commands are only parsed, and its Python is only compiled
"""

import ast
import copy
import re
import tomllib
from contextlib import closing
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import tunewright
from tests.doc_pages import BLOCK, PAGES, ROOT, anchors, blocks
from tests.doc_reader import Reader, content_judge
from tests.judge_server import every_provider_on
from tests.programs import SANDBOX, need
from tools.reference import reference_pages
from tools.reference.__main__ import main as write_reference
from tools.reference.page import notes
from tunewright import Registry
from tunewright.run.recipe import load_recipe

# Those that every command has, and those of the benchmarks, torchrun, vLLM and mlx-lm.
OTHER_FLAGS = """--debug --help --only --device --node-rank --master-addr --master-port --rdzv --max-lora-rank
--enable-auto-tool-choice --export-gguf --iters --learning-rate --mask-prompt --grad-checkpoint
--resume-adapter-file --num-layers --fine-tune-type --noise --random"""
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


@pytest.fixture(scope="module")
def installed():
    return Registry.discover()


@pytest.fixture(scope="module")
def reader_for(tiny_model, tmp_path_factory):
    prepared = tmp_path_factory.mktemp("prepared")
    return lambda monkeypatch, capsys: closing(Reader(tiny_model, prepared, monkeypatch, capsys))


@pytest.fixture
def reader(reader_for, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with every_provider_on(monkeypatch) as judge, reader_for(monkeypatch, capsys) as reader:
        judge.script = content_judge
        yield reader


def parse(command, registry):
    """Have click check a command's flags and values, without the callbacks that read files or launch."""
    if command[0].startswith("-"):
        assert command in (["--help"], ["--version"])
        return
    words = 2 if " ".join(command[:2]) in registry.names("command") else 1
    found = copy.copy(registry.get("command", " ".join(command[:words])).load())
    found.params = [copy.copy(parameter) for parameter in found.params]
    for parameter in found.params:
        parameter.callback = None
    if "--help" not in command:
        found.make_context(command[0], [word for word in command[words:] if word != "--debug"])


@each_page
def test_a_reader_can_follow_the_page(page, reader):
    for block in blocks(page.read_text(encoding="utf-8")):
        if block.runs and any("euler" in " ".join(command) for command in block.commands()):
            need(SANDBOX)
        reader.follow(block)


@each_page
def test_commands_and_examples_parse(page, installed, tmp_path):
    for block in blocks(page.read_text(encoding="utf-8")):
        for command in block.commands():
            parse(command, installed)
        if block.language == "python":
            compile(block.text, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if block.language == "toml" and "stages" in tomllib.loads(block.text):
            (tmp_path / "recipe.toml").write_text(block.text, encoding="utf-8")
            for stage in load_recipe(tmp_path / "recipe.toml").stages:
                fields = installed.get("stage", stage.kind).options_model().model_fields
                assert set(stage.options) <= {field.alias or name for name, field in fields.items()}


@each_page
def test_the_flags_in_the_text_exist(page, installed):
    commands = [installed.get("command", name).load() for name in installed.names("command")]
    known = {flag for command in commands for one in command.params for flag in one.opts + one.secondary_opts}
    named = re.findall(r"`(--[a-z-]+)", BLOCK.sub("", page.read_text(encoding="utf-8")))
    assert set(named) - known - set(OTHER_FLAGS.split()) == set()


@each_page
def test_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text(encoding="utf-8"))
    dead = []
    for path, anchor in re.findall(r'(?:\]\(|src=")(?!http)([\w./-]*)#?([\w-]*)', text):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text(encoding="utf-8"))):
            dead.append(f"{path}#{anchor}")
    assert not dead


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme] == []


def test_the_manual_stays_short():
    pages = [page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md")]
    assert len(pages) <= 18 and sum(len(page.split()) for page in pages) <= 20_000


def test_the_top_level_stays_small():
    assert len(tunewright.__all__) <= 80


def test_every_note_of_the_reference_is_on_one_of_its_pages():
    reference = "".join(page.text() for page in reference_pages())
    assert [heading for heading, note in notes().items() if note not in reference] == []


def test_a_wrong_command_is_noticed(reader, installed):
    [run] = blocks("```sh\ntunewright data check absent.csv\n```")
    [parsed] = blocks("<!-- not run: why -->\n```sh\ntunewright eval --limit many\n```")
    with pytest.raises(AssertionError, match="absent.csv"):
        reader.follow(run)
    reader.follow(parsed)
    with pytest.raises(click.UsageError, match="many"):
        parse(*parsed.commands(), installed)


def test_every_public_name_option_and_flag_is_described():
    assert sorted({thing for page in reference_pages() for thing in page.undocumented}) == []


def test_the_reference_names_nothing_of_this_machine():
    for page in reference_pages():
        assert not any(f"{place}/" in page.text() for place in (ROOT, Path.home())), page.name
        assert " at 0x" not in page.text(), page.name


def test_a_stale_reference_is_noticed_and_mended(tmp_path):
    def exit_code(*flags):
        return CliRunner().invoke(write_reference, ["--folder", str(tmp_path), *flags]).exit_code

    (tmp_path / "commands.md").write_text("old")
    (tmp_path / "gone.md").write_text("old")
    assert [exit_code("--check"), exit_code(), exit_code("--check")] == [1, 0, 0]
    assert "`--batch-size" in (tmp_path / "commands.md").read_text(encoding="utf-8")
    assert not (tmp_path / "gone.md").exists()
