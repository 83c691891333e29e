"""Telling a file's format and columns from its first rows. What is ambiguous is asked, never guessed."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from tunewright.base.errors import InputError, suggest
from tunewright.data import columns
from tunewright.data.advice import UnknownFormat, check_header, check_repeated, likely_targets, unclear
from tunewright.data.cells import Row, column_of, nested
from tunewright.data.choices import Choices, fit_choices, option_columns
from tunewright.data.formats import RowFormat
from tunewright.data.ids import has_two_ids, id_paths
from tunewright.data.layouts import Layout, find_layout
from tunewright.data.marks import MARKS, is_true_or_false, marks_some_bad
from tunewright.data.markup import END_ONLY, MARKUPS, calls_in, has_end
from tunewright.data.messages import REPLY_PATHS, is_message, read_messages
from tunewright.data.options import NONE, ColumnOptions
from tunewright.data.reader import sound_rows
from tunewright.data.roles import with_roles
from tunewright.data.rows import DETECT, BadRow, ReadOptions, fold_name
from tunewright.data.sample import Sample
from tunewright.data.sources import SPLIT_WORDS
from tunewright.data.targets import derive_target, one_hot_columns
from tunewright.data.trajectories import are_trajectories

SAMPLE_ROWS = 500
USUAL_PAIRS = (("prompt", "completion"), ("instruction", "output"), ("instruction", "response"))
TALKS = (
    *columns.CONVERSATIONS,
    "contents",
    *(f"{r}.{t}" for r in columns.REQUESTS for t in ("messages", "contents")),
)
NESTED_EXTRAS = (
    "example.tools",
    *(f"{r}.{e}" for r in columns.REQUESTS for e in (*columns.SYSTEM, *columns.TOOLS)),
)


class UnknownColumn(InputError):
    pass


def open_format(
    source: str,
    given: ColumnOptions,
    reading: ReadOptions,
    layouts: Mapping[str, type[Layout]],
    like: RowFormat | None = None,
    one_label: bool = False,
) -> RowFormat:
    """As `find_format`, through the layout that the file has, if any. `like` is of the job's first file."""
    found = find_layout(source, reading, layouts, given.layout or (given.text and NONE))
    if found is None:
        return find_format(source, given, reading)
    through, laid = found.for_training(given, like.reading.layout if like else None, one_label)
    try:
        form = find_format(source, through, replace(reading, layout=laid))
    except UnknownColumn as error:
        # The user may have named paths into the tool's own fields. Unnamed, the wrong one would be learned.
        if (given.input and given.target) or not laid.targets:
            with suppress(UnknownColumn):
                return find_format(source, given, reading)
        remedy = f"It is read as {laid.name}. For its own fields, name both -o input and -o target."
        raise UnknownColumn(f"{error} {remedy}") from None
    form.notes.update(dict.fromkeys(laid.layout.notes))
    return form


def find_format(
    source: str, given: ColumnOptions, reading: ReadOptions = DETECT, rows: Sequence[Row] | None = None
) -> RowFormat:
    """Find the format of a file and the role of each column, or stop where two readings are plausible.

    `rows` are the file's first rows, for a caller that has read them already.
    """

    def every_row() -> Iterable[Row]:
        return sound_rows(source, lambda row, _: row, reading) if rows is None else rows

    sample = _Detector(source, list(islice(every_row(), SAMPLE_ROWS)), given.unused, given.strict)
    sample.is_export = reading.layout is not None
    if not sample.rows:
        return RowFormat("unknown", reading=reading)  # every row is bad or left out, which reading reports
    if given.strict and given.layout != NONE and reading.header is None and not (given.input or given.text):
        check_header(sample)
    _check_names(sample, given)
    text, reasoning, system = given.text, given.reasoning, given.system_column
    split = _split_column(sample, given)
    sample.set_aside(given.rejected, reasoning, system, given.score, *given.choices, split)
    derived = derive_target(sample, given.target) if given.target not in (None, NONE) else None
    sample.set_aside(*(derived.columns if derived and derived.columns[1:] else ()))
    form = RowFormat("text", [text]) if text else sample.row_format(given)
    if reasoning and (form.format in ("text", "prompts", "preference", "trajectory")):
        raise InputError(f"-o reasoning needs one reply to go before, and {source} is read as {form.format}.")
    system = system and fold_name(system)
    used = {column_of(n) for n in (*form.inputs, form.conversation, form.target, form.rejected) if n}
    # Only the sample has been seen, so a column that it lacks may still come.
    extras = {name for name in columns.EXTRAS if column_of(name) not in used | sample.aside}
    extras |= {*filter(sample.values, NESTED_EXTRAS), *filter(None, [system])}
    extras -= {"history"} if form.conversation or "history" not in sample.names else set()
    form = replace(form, extras=frozenset(extras), reasoning=reasoning, system=system, strict=given.strict)
    form = form if text else sample.with_contents(form)
    derived = derived or derive_target(sample, form.target)
    if derived and not form.rejected and given.layout != NONE:
        form = replace(form, derived=derived, structured=derived.structured)
    demanded = "min_score" in given.model_fields_set
    score = given.score or (None if "score" in used else sample.score_column(form, demanded))
    ids = given.group or [path for path in id_paths(sample, form.target) if has_two_ids(every_row(), path)]
    form = replace(form, score=score, groups=None if NONE in ids else ids, split=split, reading=reading)
    return with_roles(form, sample.every_name, given.unused)


def _check_names(sample: Sample, given: ColumnOptions) -> None:
    targets = [given.target] if given.target and sample.has(given.target) else given.targets
    single = [
        given.text,
        given.rejected,
        given.reasoning,
        given.system_column,
        given.score,
        given.split_column,
    ]
    named = [n for n in (*given.input, *single, *given.choices, *given.group) if n and n != NONE]
    check_repeated(sample, named, settled=bool(given.text or (given.input and given.target)))
    for name in (*named, *targets, *given.unused):
        if not (sample.has(name) or fold_name(name) in sample.repeated):
            raise UnknownColumn(
                f"{sample.source} has no column '{name}'. {suggest(fold_name(name), sample.every_name)}"
            )


def _split_column(sample: Sample, given: ColumnOptions) -> str | None:
    if given.split_column:
        return None if given.split_column == NONE else given.split_column
    taken = set(map(fold_name, (*given.input, *given.targets)))
    names = (name for name in sample.names if name in columns.SPLITS and name not in taken)
    return next((n for n in names if sample.mostly(n, lambda v: fold_name(str(v)) in SPLIT_WORDS)), None)


class _Detector(Sample):
    """Chooses a format, and the columns of its input and target."""

    is_export = False  # whether the rows come from a labelling tool

    def row_format(self, given: ColumnOptions) -> RowFormat:
        names, inputs, target, rejected = self.common, given.input, given.target, given.rejected
        talks = [*inputs] if len(inputs) == 1 else [] if inputs else [t for t in TALKS if t not in self.aside]
        conversation = next((name for name in talks if self._holds_messages(name)), None)
        chosen = next((key for key, other in columns.PAIRS.items() if {key, other} <= set(names)), None)
        if chosen and target is None and not rejected:
            target, rejected = chosen, columns.PAIRS[chosen]
        elif self.strict and not rejected and target is None:
            rejected = next(filter(self._holds_replies, columns.REJECTED), None)
        if rejected:
            target = target or next((n for n in ("chosen", "chosen_response") if n in names), None)
            target = target or (
                self._chat(conversation, None).target if conversation else self._target(inputs)
            )
            if not (target or conversation):
                raise unclear(
                    self,
                    f"no column holds the reply that is better than '{rejected}'",
                    [],
                    self.others(rejected)[-1:],
                )
            asked = [] if conversation else inputs or self._inputs(target, optional=True)
            return RowFormat("preference", asked, conversation, target, rejected)
        if conversation:
            return self._chat(conversation, target)
        if not inputs and target is None and are_trajectories(names):
            return RowFormat("trajectory")
        form = self._table(inputs, target or self._target(inputs), given.choices)
        if form.target and self.strict and given.layout != NONE and not inputs:
            self._check_rated(form.inputs, form.target)
        return form

    def with_contents(self, form: RowFormat) -> RowFormat:
        """The format, with what its cells hold: a chat template, whole responses, tool calls or JSON."""
        first = next(iter(form.inputs), form.target) if self.strict and not form.conversation else None
        if first and (markup := next((m for m in MARKUPS if self.mostly(first, m.opens)), None)):
            form = replace(form, markup=markup)
            if form.format in ("text", "prompts") and self.mostly(
                first,
                lambda text: (
                    markup.opens(text) and [t["role"] for t in markup.turns(text)[-1:]] == ["assistant"]
                ),
            ):
                form = replace(form, format="chat", answered=True)
            elif form.format == "text":
                form = replace(form, format="prompts", answered=False)
        if not (target := form.target):
            return form
        if self.strict and not form.markup and self.mostly(target, has_end):
            return replace(form, markup=END_ONLY)
        for path in (f"{body}{path}" for body in ("", "body.") for path in REPLY_PATHS if self.strict):
            if (form.conversation or self.values(f"{target}.model")) and 2 * len(
                self.values(f"{target}.{path}")
            ) > len(self.rows):
                return replace(form, reply_path=path)
        if self.strict and self._has_tools() and any(map(calls_in, self.values(target))):
            return replace(form, calls=True, structured=True)
        values = self.values(target)
        talk = any(is_message(value[0] if isinstance(value, list) else value) for value in values)
        return replace(
            form, structured=not talk and self.mostly(target, lambda v: isinstance(v, dict | list))
        )

    def score_column(self, form: RowFormat, demanded: bool) -> str | None:
        if "kto_tag" in self.names:
            return "kto_tag"
        chat = form.format in ("chat", "sharegpt")
        replies = fold_name(form.target) in columns.REPLIES and not form.rejected if form.target else chat
        if replies and (chat or form.target == "completion") and is_true_or_false(self, "label"):
            return "label"
        customary = form.format in ("trajectory", "episodes") or "isscored" in self.names
        if "score" not in self.aside and (demanded or customary or (chat and "score" in self.common)):
            return "score"
        for name in columns.MARKS if replies and self.strict else ():
            if marks_some_bad(self, name) and name not in form.inputs and not self._is_answer(name, form):
                raise UnknownFormat(
                    f"{self.source} has the column '{name}', which may mark some replies as bad. "
                    f"To learn from the good ones alone, add -o score={name}; "
                    f"to learn from all, add -o unused={name}"
                    + ("." if chat else f"; to learn the mark itself, add -o target={name}.")
                )
        return None

    def _is_answer(self, name: str, form: RowFormat) -> bool:
        """Whether the column only repeats the reply, as where a labelled table was made into chats."""
        pairs = []
        for row in self.rows:
            with suppress(BadRow):
                pairs.append((str(row.get(name)), str(form.parse(row).target).casefold()))
        return len(set(pairs)) == len(dict(pairs)) and (
            len(pairs) > len(set(pairs)) or all(len(r.split()) == 1 for _, r in pairs)
        )

    def _holds_replies(self, name: str) -> bool:
        """Whether every row has one. A column such as `rejected` may as well hold yes and no."""
        values = self.values(name) if name in self.common else []
        return len(values) == len(self.rows) and any(str(v).lower() not in (*MARKS, "0", "1") for v in values)

    def _has_tools(self) -> bool:
        return bool({"tools", "functions"} & set(self.names))

    def _holds_messages(self, name: str) -> bool:
        if name in ("messages", "conversations"):
            return name in self.common
        return self.mostly(
            name, lambda value: isinstance(v := nested(value, name), list) and v and is_message(v[0])
        )

    def _chat(self, name: str, target: str | None) -> RowFormat:
        talks = []
        for value in self.values(name):
            with suppress(BadRow):
                talks.append([message["role"] for message in read_messages(value, name, {})])
        if talks and all(roles == ["assistant"] for roles in talks):
            return RowFormat("text", conversation=name)
        endings = {roles[-1] for roles in talks}
        # A chat may end on a tool's result. A request does too, and then its reply is in another column.
        replied = "assistant" in endings or (
            "tool" in endings and not set(columns.REPLIES) & set(self.common)
        )
        answered = target != NONE and (replied or not talks)
        if target is None and not answered:
            target = self._target([name])
        if target == NONE or (target is None and not answered):
            return RowFormat("prompts", conversation=name, answered=False)
        form = "sharegpt" if name == "conversations" else "chat"
        episodes = {"example", "format_version"} <= set(self.names)
        return RowFormat("episodes" if episodes else form, conversation=name, target=target)

    def _table(self, inputs: Sequence[str], target: str | None, options: Sequence[str]) -> RowFormat:
        answered = target not in (None, NONE)
        found = (
            option_columns([n for n in self.common if n != target])
            if answered and self.strict and not inputs
            else []
        )
        choices = fit_choices(options or found, self.rows, target) if target and (options or found) else None
        if options:
            choices = choices or Choices(options)
        elif choices and self._shows(choices):
            choices, found = None, []
        if choices:
            self.set_aside(*choices.columns)
        asked = inputs or self._inputs(target, options=choices.columns if choices else ())
        if found and not choices and not {"prompt", "instruction"} & set(asked):
            raise unclear(
                self,
                "it is unclear whether the answers name options",
                [*asked, *found],
                [str(target)],
                alone=asked[0],
            )
        if target is None and list(asked) == ["text"]:
            if (self.others("text") or self._lone_companion()) and "isscored" not in self.common:
                targets = self._lone_companion() or likely_targets(self, asked)
                raise unclear(self, "it is unclear whether `text` is an input", asked, targets, text="text")
            return RowFormat("text", asked)
        if target is None and self.strict and "prompt" not in asked and one_hot_columns(self, self.others()):
            why = "it is unclear whether those of 0 and 1 are labels"
            raise unclear(self, why, asked, [*likely_targets(self, asked), NONE])
        if not answered:
            return RowFormat("prompts", asked, answered=False, choices=choices)
        named = {"instruction": "alpaca", "prompt": "prompt-completion"}
        return RowFormat(named.get(asked[0], "columns"), asked, target=target, choices=choices)

    def _check_rated(self, asked: Sequence[str], target: str) -> None:
        """Stop if the target may be a verdict on a reply that the model would not read."""
        is_verdict = fold_name(target) in {*columns.RATINGS, *columns.MARKS} - {"label"} or self.is_export
        replies = [n for n in self.others(target, *asked) if n in columns.RATED and self.is_prose(n)]
        if is_verdict and replies and not self.is_prose(target):
            why = f"it is unclear whether the model should read '{replies[0]}' too"
            raise unclear(self, why, [*asked, *replies], [target], alone=",".join(asked))

    def _shows(self, choices: Choices) -> bool:
        """Whether a ready-made prompt lists the options already."""
        with suppress(BadRow):
            prompt = " ".join(str(self.rows[0].get(name)) for name in ("prompt", "instruction", "input"))
            return all(option in prompt for option in choices.options(self.rows[0]).values())
        return False

    def _lone_companion(self) -> list[str]:
        """A column that would be metadata among others, but may be the label if `text` has no other."""
        others = [name for name in self.common if name not in ("text", *columns.ROW_NUMBERS)]
        lone = self.strict and others in (["language"], ["lang"], ["source"], ["title"], ["license"])
        return others if lone and len(set(map(str, self.values(others[0])))) > 1 else []

    def _inputs(self, besides: str | None, optional: bool = False, options: Sequence[str] = ()) -> list[str]:
        names = [name for name in self.common if name != fold_name(besides or "")]
        if "instruction" in names:
            return [
                "instruction",
                *(n for n in ("input", "context") if n not in self.aside and n in ("input", *self.names)),
            ]
        found = [name for name in names if name in columns.INPUTS or name in columns.CONTEXTS]
        if "prompt" in found and "completion" in self.common:
            return ["prompt"]
        if besides and not optional:
            if (
                not found
                and self.strict
                and fold_name(besides) in ("target", "translation", *columns.TRANSLATIONS)
            ):
                found = [name for name in names if name in columns.SOURCES and self.is_prose(name)][:1]
            found = found or self.others(besides) or [name for name in names if name in columns.SOURCES]
            titles = [
                name for name in names if name not in found and self.strict and self._is_title(name, found)
            ]
            if titles and len(found) == 1 and found != ["prompt"]:
                both = [name for name in names if name in (*titles, *found)]
                why = f"it is unclear whether the model should read '{titles[0]}' too"
                raise unclear(self, why, both, [besides], alone=found[0], options=options)
        if len(found) == 1 or (optional and not found):
            return found
        if not set(found) & {*columns.INPUTS, *columns.CONTEXTS}:
            found = list(filter(self.is_prose, found))
        elif not besides and not self.others(*found):
            found, besides = found[:-1], found[-1]
        why = "it is unclear which column is the input"
        raise unclear(self, why, found, [besides] if besides else [], options=options)

    def _is_title(self, name: str, found: Sequence[str]) -> bool:
        """A subject may also be a category, and beside a familiar input a source says where it is from."""
        if name == "subject" or (name == "source" and not set(found) & set(columns.INPUTS)):
            return self.is_prose(name)
        return name in columns.TITLES and self.varies(name)

    def _target(self, inputs: Sequence[str]) -> str | None:
        taken = set(map(fold_name, inputs))
        for first, second in USUAL_PAIRS:
            if first in self.names and second in self.names and second not in taken:
                return second
        found = [name for name in self.common if name in columns.TARGETS and name not in taken]
        if self.strict and set(found) & set(columns.REPLIES) and marks_some_bad(self, "label"):
            found = [name for name in found if name != "label"]  # it is asked about later, as a mark
        found = found or [name for name in self.names if name in columns.TARGETS and name not in inputs][:1]
        if len(found) > 1:
            asked = list(inputs) or [name for name in self.common if name in columns.INPUTS]
            raise unclear(self, f"the target could be {' or '.join(found)}", asked, found)
        rarer = [
            *columns.TRANSLATIONS,
            *columns.SHAPES,
            *columns.CALLS * self._has_tools(),
            *columns.KEYS * bool(option_columns(self.every_name)),
        ]
        return next(
            iter(found or [n for n in rarer if n in self.common and n not in taken and self.strict]), None
        )
