"""The inputs of a distillation: reading them, finding their one prompt, and drawing the held-out ones."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from statistics import median
from typing import Any

from tunewright.base.episodes import Example, Message, Split
from tunewright.base.errors import InputError
from tunewright.base.related import find_groups, is_related, related_keys
from tunewright.base.seeds import seeded_sample
from tunewright.base.text import short_hash
from tunewright.chat.chat import SYSTEM_ROLES
from tunewright.data.advice import UnknownFormat, check_header
from tunewright.data.cells import cell, is_blank
from tunewright.data.detection import SAMPLE_ROWS, open_format
from tunewright.data.examples import describe_reading
from tunewright.data.formats import ParsedRow, RowFormat
from tunewright.data.messages import read_messages, without_weights
from tunewright.data.options import NONE, ColumnOptions
from tunewright.data.reader import read_rows, sound_rows
from tunewright.data.rows import BadRow, LeftOutRow, ReadOptions
from tunewright.data.sample import Sample
from tunewright.data.splits import Splitter, is_audited
from tunewright.evaluate.held_out import labeller
from tunewright.evaluate.threshold import Alarm
from tunewright.host.context import Context
from tunewright.records.adapter import ReplacedPrompt
from tunewright.tuned.model import TunedModel
from tunewright.tuned.replaced import is_same_prompt, prompt_of

log = logging.getLogger(__name__)

# Of all rows that get an answer. A bound of 5% takes about 800 rows to accept nearly all that it could.
TEST_SHARE, FEWEST_TESTED, MOST_TESTED = 0.27, 100, 2000
VALIDATION_SHARE, MOST_VALIDATED = 0.065, 300
AMPLY_TESTED = 600
LARGE_GROUP = 20  # rows
MOST_LISTED = 10


class InputOptions(ColumnOptions):
    """The `-o` options that say how a file of inputs is read."""

    encoding: str | None = None
    sheet: str | None = None
    header: bool | None = None


@dataclass(frozen=True)
class Answer:
    """What a teacher said to one input."""

    message: Message
    whole: bool = True  # False if it was cut off, refused or marked as bad
    teacher: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None


@dataclass(frozen=True)
class Input:
    """One row: what the student reads, the prompt that goes with it, and any answer that came with it."""

    example: Example  # without system messages
    prompt: ReplacedPrompt
    answer: Answer | None = None
    audit: bool | None = None  # in a cascade's record, whether it is of the random draw

    @cached_property
    def key(self) -> str:
        """Equal for inputs that are the same request to the teacher."""
        return short_hash(json.dumps(self.example.messages, sort_keys=True))


def read_inputs(source: str, options: InputOptions, context: Context) -> list[Input]:
    """The rows of a file of inputs, a log or a record of `serve`. Any of them may have an answer."""
    source, form = context.settings.locate(source), _find_format(source, options, context)

    def parse(row: dict[str, Any], number: int) -> Input | None:
        if isinstance(row, LeftOutRow):
            return None
        parsed = form.parse(row) if _has_answer(form, row) else form.question(row)
        messages = [m for m in without_weights(list(parsed.prompt)) if m["role"] not in SYSTEM_ROLES]
        example = Example(str(number), messages, row=row, group_ids=form.group_ids(row))
        request = {key: row.get(key) for key in ("response_format", "tool_choice") if form.conversation}
        prompt = prompt_of({"messages": parsed.prompt, "tools": parsed.tools, **request})
        return Input(example, prompt, _logged(example, parsed, options.min_score), is_audited(row))

    rows = read_rows(source, parse, skip_bad_rows=context.settings.skip_bad_rows, options=form.reading)
    if not (inputs := [each for each in rows if each]):
        raise InputError(f"{source} has no row to use. Check the file.")
    shown = describe_reading(form.roles, inputs[0].example.messages)
    log.info("\n".join([f"{source} is read as {form.format}.", *shown]))
    return inputs


def _find_format(source: str, options: InputOptions, context: Context) -> RowFormat:
    """Plain text is the input, and so is a lone column of any name."""
    reading = ReadOptions(options.encoding, options.sheet, options.header)
    try:
        form = open_format(source, options, reading, context.layouts())
    except UnknownFormat as error:
        rows = list(islice(sound_rows(source, lambda row, _: row, reading), SAMPLE_ROWS))
        if len(names := {name for row in rows for name in row}) != 1 or options.input:
            raise InputError(f"{error} For inputs without answers, the target is `none`.") from error
        if options.header is None:
            check_header(Sample(source, rows, (), strict=True), answered=False)
        form = RowFormat("text", list(names))
    if form.format == "text":
        plain = options.model_copy(update={"text": None, "input": list(form.inputs), "target": NONE})
        form = open_format(source, plain, reading, context.layouts())
    return form


def _has_answer(form: RowFormat, row: Mapping[str, Any]) -> bool:
    if form.target:
        try:
            return not is_blank(cell(row, form.target)) or bool(form.derived and form.derived.columns[1:])
        except BadRow:
            return False
    if form.answered and form.conversation:
        return bool(
            read_messages(cell(row, form.conversation), form.conversation, {})[-1]["role"] == "assistant"
        )
    return form.answered


def _logged(example: Example, parsed: ParsedRow, min_score: float) -> Answer | None:
    if not parsed.reply:
        return None
    facts = example.row.get("metadata") if "label_source" in example.row else None
    tokens = [facts.get(f"{side}_tokens") for side in ("input", "output")] if isinstance(facts, dict) else []
    whole = parsed.score is None or parsed.score >= min_score
    return Answer(parsed.reply[0], whole, labeller(example, None), *tokens)


def of_one_prompt(inputs: Sequence[Input], given: ReplacedPrompt, number: int | None) -> list[Input]:
    """The inputs of the prompt that the user means. What is `given` of it is put to the unanswered ones."""
    parts = given.model_dump(exclude_none=True)
    # A log may lack the prompt. But where some answers have one, those without had none.
    is_bare = not any(each.prompt.system_prompt for each in inputs)
    prompts = defaultdict(list)
    for each in inputs:
        own = each.prompt.model_dump(exclude_none=True)
        values = own | parts if each.answer is None else parts | own if is_bare else own
        prompt = ReplacedPrompt(**values)
        prompts[prompt.model_dump_json()].append(replace(each, prompt=prompt))
    numbered = dict(enumerate(prompts.values(), 1))
    meant = [
        rows
        for at, rows in numbered.items()
        if number in (None, at) and is_same_prompt(rows[0].prompt, rows[0].prompt.model_copy(update=parts))
    ]
    if len(meant) == 1:
        if others := len(inputs) - len(meant[0]):
            log.info(f"{others:,} rows have other prompts, and are left out.")
        return meant[0]
    listed = sorted(numbered.items(), key=lambda entry: -len(entry[1]))[:MOST_LISTED]
    lines = [f"\n  --prompt {at}  {len(rows):,} rows: {_describe(rows[0].prompt)}" for at, rows in listed]
    problem = "Several prompts are" if meant else "The prompt that you gave is not among those"
    raise InputError(
        f"{problem} in these rows, and an adapter replaces one. Name it by its number alone, "
        f"or give its text with --system-prompt-file:{''.join(lines)}"
    )


def _describe(prompt: ReplacedPrompt) -> str:
    text = prompt.system_prompt
    parts = [f"{text[:120]!r} ({len(text):,} characters)" if text else "no system prompt"]
    parts += ["a response format"] * bool(prompt.response_format)
    parts += [f"the tools {', '.join(t['function']['name'] for t in prompt.tools)}"] if prompt.tools else []
    return ", ".join(parts)


def trained_inputs(tuned: TunedModel, prompt: ReplacedPrompt) -> list[Input]:
    """The rows that an earlier adapter learned from."""
    job, inputs = tuned.job(), []
    for example in job.examples("train"):
        if example.messages and (shown := job.task.demonstration(example)):
            answer = Answer(shown.messages[len(example.messages)], teacher=labeller(example, None))
            messages = [message for message in example.messages if message["role"] not in SYSTEM_ROLES]
            inputs.append(Input(replace(example, messages=messages, target=None), prompt, answer))
    return inputs


def distinct(inputs: Iterable[Input]) -> list[Input]:
    """One of each input, in order of their first rows. The last row's answer stands."""
    return list({each.key: each for each in inputs}.values())


@dataclass(frozen=True)
class Earlier:
    """What the run of `--from` leaves to a new one."""

    sides: Mapping[Split, AbstractSet[str]]  # the `related_keys` of each side
    passed_over: Container[str] = ()  # its inputs. It took the hard ones, so the rest are no fair sample.

    def side_of(self, inputs: Sequence[Input]) -> Split | None:
        related = (s for s, keys in self.sides.items() if any(is_related(i.example, keys) for i in inputs))
        return next(related, None)


def _with_latest_audits(inputs: Sequence[Input]) -> list[Input]:
    """Only the latest audits, and none up to an alarm, are a fair sample of today's requests."""
    audits = [at for at, each in enumerate(inputs) if each.audit]
    first, alarms = min(audits[-(MOST_TESTED + MOST_VALIDATED) :], default=0), dict[str, Alarm]()
    for at in audits:
        facts = inputs[at].example.row["metadata"]
        if not (bound := facts.get("bound")):
            continue
        if bound not in alarms:
            alarms[bound] = Alarm(float(bound.split()[-1]))  # `serve` ends a bound's name with its error
        if not (alarm := alarms[bound]).sounds:
            alarm.observe(facts["disagrees"])
            if alarm.sounds:
                log.info(f"The alarm sounded at row {inputs[at].example.id}. Only later audits are held out.")
                first = max(first, at + 1)
    return [
        replace(each, audit=False) if each.audit and at < first else each for at, each in enumerate(inputs)
    ]


def draw(inputs: Sequence[Input], calls: int, seed: int, earlier: Earlier) -> dict[Split, list[Input]]:
    """Hold out random groups of related rows, as many as suit these `calls`. `train` is all the others."""
    inputs = _with_latest_audits(inputs)
    unique, rows = distinct(inputs), defaultdict(list)
    for each in inputs:
        rows[each.key].append(each)
    examples = [each.example for each in unique]
    groups = {tuple(g): [r for at in g for r in rows[unique[at].key]] for g in find_groups(examples).members}
    sides = {group: earlier.side_of(members) for group, members in groups.items()}
    unanswered = {key for key, same in rows.items() if any(each.answer is None for each in same)}
    is_cascade = any(each.audit is not None for each in inputs)

    def is_fair(each: Input) -> bool:
        return bool(each.audit) or not is_cascade

    # One much repeated input would outweigh all others in a test. It is taught instead.
    largest = max(LARGE_GROUP, 4 * median(sum(map(is_fair, members)) for members in groups.values()))
    eligible = [
        group
        for group, members in groups.items()
        if not sides[group]
        and 0 < sum(map(is_fair, members)) <= largest
        and (is_cascade or not any(each.key in earlier.passed_over for each in members))
    ]
    size = min(len(unique), len(unique) - len(unanswered) + calls)
    wanted = _sizes(size, sum(map(len, eligible)) if is_cascade else None)
    for group, side in sides.items():
        if side in wanted and any(map(is_fair, groups[group])):
            wanted[side] = max(wanted[side] - len(group), 0)

    def drawn(among: Sequence[tuple[int, ...]]) -> dict[Split, list[Input]]:
        count = max(sum(map(len, among)), sum(wanted.values()), 1)
        shares = {side: number / count for side, number in wanted.items()}
        found = Splitter(seed, lambda _: None).divide(examples, map(list, among), shares)
        parts: dict[Split, list[Input]] = {"train": [], "validation": [], "test": []}
        for group, members in groups.items():
            side = sides[group] or found.get(group[0], "train")
            parts[side] += members if side == "train" else filter(is_fair, members)
        return parts

    parts = drawn(eligible)
    if len({each.key for each in (*parts["validation"], *parts["test"])} & unanswered) > calls:
        log.warning("The calls do not pay for a draw from all inputs, so only answered ones are held out.")
        parts = drawn([g for g in eligible if unanswered.isdisjoint(each.key for each in groups[g])])
    if not parts["test"]:
        raise InputError(
            "No new row of this record is of the audit's draw, and only those are a fair sample to test on. "
            "Serve with --audit 0.05 for a while."
            if is_cascade
            else f"No row can be held out: {size:,} different inputs would have an answer, in "
            f"{len(groups):,} groups of related rows. Give more inputs, raise --max-calls, or see -o group."
        )
    # Inputs that the rounds may choose from are no fair sample afterwards. Some are kept from them, so that
    # a later run with more calls can have a larger test.
    spare = min(AMPLY_TESTED - len(parts["test"]), (len(unique) - calls) // 2)
    if spare > 0 and len(unanswered) == len(unique):
        taught = {each.key for each in parts["train"]}
        left = [group for group in eligible if groups[group][0].key in taught]
        chosen = seeded_sample(left, spare * len(left) // max(len(taught), 1), seed)
        kept_back = {each.key for group in chosen for each in groups[group]}
        parts["train"] = [each for each in parts["train"] if each.key not in kept_back]
    return parts


def _sizes(answered: int, audited: int | None) -> dict[Split, int]:
    """How many inputs each side gets. An audit's draw is small, and all of it may be needed."""
    test = min(max(TEST_SHARE * answered, min(FEWEST_TESTED, answered / 2)), MOST_TESTED)
    validation = min(VALIDATION_SHARE * answered, MOST_VALIDATED)
    if audited is not None:
        validation = min(validation, audited / 10)
        test = min(MOST_TESTED, audited - validation, max(test, answered / 2))
    return {"test": math.floor(test), "validation": math.ceil(validation)}


def unrelated(inputs: Iterable[Input], others: Iterable[Input]) -> list[Input]:
    """The inputs that have no relative among the others."""
    keys = related_keys([each.example for each in others])
    return [each for each in inputs if not is_related(each.example, keys)]
