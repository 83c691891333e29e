"""`distill`: get a teacher's answers to some inputs, then train, calibrate and evaluate a student."""

import json
import logging
import math
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from tunewright.adapters.models import find_model
from tunewright.adapters.store import RECORD
from tunewright.base.episodes import Split
from tunewright.base.errors import InputError, RunError
from tunewright.base.files import locked
from tunewright.base.journal import Journal
from tunewright.base.moves import enclosing_run
from tunewright.base.options import Options, parse_options
from tunewright.base.process import sigterm_as_ctrl_c
from tunewright.base.related import related_keys
from tunewright.base.secrets import without_secrets
from tunewright.base.settings import Settings
from tunewright.base.terminal import quietly
from tunewright.base.text import as_text, short_hash
from tunewright.chat.chat import with_system_prompt
from tunewright.chat.openai import normalize_tools
from tunewright.data.splits import SIDES
from tunewright.data.text import read_text
from tunewright.distillation.answers import SHAPE_OPTIONS, Answers, reply_for, target_of
from tunewright.distillation.inputs import (
    Answer,
    Earlier,
    Input,
    InputOptions,
    distinct,
    draw,
    of_one_prompt,
    read_inputs,
    trained_inputs,
    unrelated,
)
from tunewright.distillation.rounds import run_rounds, stored_rounds
from tunewright.distillation.teacher import Price, Teacher, journal_of, kept_answers
from tunewright.evaluate.held_out import SOME_MODEL
from tunewright.evaluate.statistics import mean_interval
from tunewright.evaluate.threshold import next_risk, rows_needed
from tunewright.host.context import Context
from tunewright.host.registry import Registry
from tunewright.operations.calibrate import calibrate_adapter
from tunewright.operations.keywords import Source, parse_keywords, passed_on
from tunewright.operations.notebook import Rows, reads_rows
from tunewright.operations.predict import load
from tunewright.operations.runs import evaluate_models, train_adapter
from tunewright.providers.client import ProviderClient
from tunewright.providers.provider import Role
from tunewright.records.adapter import AdapterRecord, ReplacedPrompt
from tunewright.records.run import RUN_FILE, kept_evaluations
from tunewright.run.folder import DISTILLED, earlier_run
from tunewright.tuned.model import TunedModel
from tunewright.tuned.replaced import is_same_prompt, prompt_of

log = logging.getLogger(__name__)

SETTINGS = {"model", "student", "backend", "seed", "trackers", "options", "system_prompt", "skip_bad_rows"}
LEAST_FITTING = 0.25  # of the first answers
NO_ANSWER = Answer({"role": "assistant", "content": ""}, whole=False)


class DistillOptions(Options):
    teacher: str | None = None
    """The model to replace, as PROVIDER:MODEL. A record of `serve` names its own."""
    teacher_url: str | None = None
    """The address of the server, for an `openai-compatible` teacher."""
    response_format: str | dict[str, Any] | None = None
    """A JSON file with the schema of the answers, or with the `response_format` that your program sends."""
    tools: str | list[dict[str, Any]] | None = None
    """A JSON file with the `tools` that your program sends."""
    tool_choice: str | None = None
    """The `tool_choice` that your program sends: `required`, or the name of a function."""
    prompt: PositiveInt | None = None
    """Where the rows have several prompts, the number of the one to replace."""
    max_calls: NonNegativeInt = 3000
    """The most inputs that the teacher is asked about, the held-out and the gold ones included."""
    max_error: float = Field(default=0.05, gt=0, lt=1)
    """The most that may differ from the teacher's among the accepted answers."""
    price: tuple[NonNegativeFloat, NonNegativeFloat] | None = None
    """The teacher's dollars for a million tokens that it reads, and for a million that it writes."""
    gold: str | None = None
    """Inputs with answers that you have checked. They give the true error, and are not trained on."""
    start: str | None = None
    """An earlier run. Its rows and answers are used again, and its adapter is a rival."""

    @field_validator("price", mode="before")
    @classmethod
    def _read_price(cls, price: Any) -> Any:
        if isinstance(price, str) and len(price := price.replace("$", "").split(",")) != 2:
            raise ValueError("give two numbers with decimal points, such as 2.50,10")
        return price


@reads_rows
def distill(
    source: Rows,
    out: str | Path,
    *,
    teacher: str | None = None,
    teacher_url: str | None = None,
    system_prompt: str | None = None,
    max_calls: int | None = None,
    max_error: float | None = None,
    price: tuple[float, float] | str | None = None,
    gold: Rows = None,
    start: Source | None = None,
    model: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
    **more: Any,
) -> dict[str, Any]:
    """Teach a small model what `teacher` answers to the inputs in `source`, and certify a threshold for it.

    `more` holds `response_format`, `tools`, `tool_choice`, `prompt`, `student`, `backend`, `seed`,
    `trackers` and `skip_bad_rows`. After an interruption the same call goes on, and pays for no answer twice.
    """
    settings, own = parse_keywords(passed_on(locals(), "source", "out"), DistillOptions, "distill", registry)
    for key in settings.model_fields_set - SETTINGS:
        raise InputError(f"distill does not take '{key}'. Leave it out.")
    with sigterm_as_ctrl_c(), Context(settings, registry) as context:
        work = Distillation(str(source), Path(out).expanduser(), own, context)
        with locked(work.journal.path):
            try:
                answers = work.collect()
                with quietly("tunewright.data.examples"):  # each stage would describe our own files
                    return work.finish(answers)
            except KeyboardInterrupt:
                log.warning("The teacher's answers are kept. To go on, run the same command again.")
                raise


class Distillation:
    """Making one reads and checks everything. It writes nothing, and calls nobody."""

    def __init__(self, source: str, out: Path, options: DistillOptions, context: Context) -> None:
        self.out, self.options, self.context, self.journal = out, options, context, journal_of(out)
        settings, stored = context.settings, _header(self.journal)
        if not stored:
            earlier_run(out, resume=False)
        reading = {key: value for key, value in settings.options.items() if key in InputOptions.model_fields}
        rows = read_inputs(source, parse_options(InputOptions, reading, "distill"), context)
        # A record grows while its server runs, and a resumed run keeps to the rows that it began with.
        if added := rows[stored.get("rows", len(rows)) :]:
            log.warning(f"{len(added):,} rows came after this run began. To learn them, start one --from it.")
            del rows[-len(added) :]

        # The prompt and the paid answers lie in the run, also where its adapter's folder is named.
        start = Path(options.start).expanduser() if options.start else None
        start = (enclosing_run(start) or start) if start else None
        self.live, before = self._open_live(start), journal_of(start) if start else None
        inputs = of_one_prompt(rows, self._given_prompt(before), options.prompt)
        self.prompt = inputs[0].prompt
        # The fallback of an adapter that was not distilled is told more than the record shows.
        was_distilled = self.live.record.replaces if self.live else self.prompt != ReplacedPrompt()
        self.replaces = self.prompt if was_distilled or inputs[0].audit is None else None
        with quietly():
            self.old = trained_inputs(self.live, self.prompt) if self.live else []
        self.gold = self._read_gold(reading)
        known = self._known_answers(before, [*self.old, *inputs])
        self.inputs = [replace(each, answer=each.answer or known.get(each.key)) for each in inputs]
        self.asked_gold = [replace(each, answer=known.get(each.key)) for each in self.gold]
        self.name = self._teacher_name()

        self.teacher = Teacher(context, self._client(), self.journal, options.max_calls)
        calls = options.max_calls - len(distinct(each for each in self.asked_gold if each.answer is None))
        if calls < 0:
            raise InputError(f"--gold alone takes {options.max_calls - calls:,} calls. Raise --max-calls.")
        self.sides = draw(self.inputs, calls, settings.seed, self._earlier(before))
        self.sides["train"] = unrelated([*self.old, *self.sides["train"]], self.gold)
        self.training = self._training_keywords()
        answers = [[each.key, each.answer and each.answer.message, each.audit] for each in self.inputs]
        self.header = {
            "rows": len(rows),
            "inputs": short_hash(json.dumps([answers, [each.key for each in self.sides["test"]]])),
            "gold": short_hash(json.dumps([each.key for each in self.gold])),
            "prompt": self.prompt.model_dump(),
            "teacher": self.name,
            "max_calls": options.max_calls,
        }

    def _open_live(self, folder: Path | None) -> TunedModel | None:
        """The adapter of `--from`. A distillation that never got to train has only its answers."""
        if not (folder and (start := self.options.start)):
            return None
        if folder.resolve() == self.out.resolve():
            raise InputError("--from and --out are the same folder. Pick another --out.")
        if journal_of(folder).path.exists() and not (folder / "adapter").exists():
            return None
        live = TunedModel.open(start, registry=self.context.registry)
        self.context.owned(live.context)
        if live.record.task != "dataset":
            raise InputError(
                f"{start} was not trained on a file of rows. Use `train --from`, or leave it out."
            )
        return live

    def _given_prompt(self, before: Journal | None) -> ReplacedPrompt:
        """The parts of the prompt that the user gave or, with `--from` and none, the earlier run's."""
        options, text = self.options, self.context.settings.system_prompt
        form, tools = _read_json(options.response_format, dict), _read_json(options.tools, list)
        if form and form.get("type") not in ("json_schema", "json_object"):
            named = form if "schema" in form else {"name": "answer", "schema": form}
            form = {"type": "json_schema", "json_schema": named}
        messages = [{"role": "system", "content": text}] if text else []
        if before and not (text or form or tools or options.prompt):
            return ReplacedPrompt(**_header(before).get("prompt", {}))
        choice: Any = options.tool_choice
        if choice in [tool["function"]["name"] for tool in normalize_tools(tools or ())]:
            choice = {"type": "function", "function": {"name": choice}}
        elif choice and not (tools and choice in ("auto", "required", "none")):
            raise InputError(f"--tool-choice {choice} needs --tools, and is `required` or the name of one.")
        return prompt_of(
            {"messages": messages, "response_format": form, "tools": tools, "tool_choice": choice}
        )

    def _read_gold(self, reading: Mapping[str, Any]) -> list[Input]:
        if not (source := self.options.gold):
            return []
        columns = {"input": reading.get("input", []), **self.context.settings.section("gold")}
        rows = read_inputs(source, parse_options(InputOptions, columns, "--gold"), self.context)
        if lacking := [each for each in rows if each.answer is None]:
            raise InputError(
                f"Row {lacking[0].example.id} of {source} has no answer. Give each row of --gold its right "
                "one, or name their column with -o gold.target=COLUMN."
            )
        return [replace(each, prompt=self.prompt) for each in rows]

    def _known_answers(self, before: Journal | None, inputs: Sequence[Input]) -> dict[str, Any]:
        """The answers that cost no call: those of other rows, and those that earlier runs paid for."""
        header = _header(before) if before else {}
        if header and not is_same_prompt(ReplacedPrompt(**header["prompt"]), self.prompt):
            raise InputError(
                f"{self.options.start} replaces another prompt, so its answers do not hold for this one. "
                "Leave out --from, or leave out the prompt."
            )
        self.earlier_answers = kept_answers(before) if before else {}
        if "teacher.max_tokens" in self.context.settings.options:  # what was cut off is asked again
            self.earlier_answers = {key: each for key, each in self.earlier_answers.items() if each.whole}
        known = self.earlier_answers | {each.key: each.answer for each in inputs if each.answer}
        named = self.options.teacher
        return {k: a for k, a in known.items() if not named or a.teacher in (None, named)}

    def _teacher_name(self) -> str | None:
        named = self.options.teacher
        teachers = Counter(each.answer.teacher for each in self.inputs if each.answer and each.answer.teacher)
        teachers.pop(SOME_MODEL, None)
        if named and teachers and named not in teachers:
            raise InputError(
                f"The rows have the answers of {' and '.join(teachers)}. To learn from those, leave out "
                f"--teacher. To ask {named} anew, add -o target=none."
            )
        return named or max(teachers, key=teachers.__getitem__, default=None)

    def _client(self) -> ProviderClient | None:
        """None where no call is needed, so that learning from a record takes no key."""
        options, values = self.options, self.context.settings.section("teacher")
        unanswered = distinct(each for each in (*self.inputs, *self.asked_gold) if each.answer is None)
        if answered := sum(each.answer is not None for each in self.inputs):
            said = f"{answered:,} of the {len(self.inputs):,} rows have an answer, and cost no call."
            log.info(f"{said} If those are not the teacher's, add -o target=none.")
        if not (unanswered and options.max_calls):
            return None
        if not options.teacher:
            raise InputError(
                f"{len(unanswered):,} inputs have no answer. Name the model to ask with --teacher "
                "PROVIDER:MODEL, or go on without them with --max-calls 0."
            )
        role = Role("teacher", options.teacher_url)
        return self.context.provider(ProviderClient, options.teacher, role, values)

    def _earlier(self, before: Journal | None) -> Earlier:
        # Until a round has chosen some of its inputs, a new draw is as fair as the earlier one.
        first: dict[str, Any] = next(before.entries(), {}) if before else {}
        has_chosen = before and (self.live or first.get("earlier") or stored_rounds(before))
        drawn = first.get("inputs", {}) if has_chosen else {}
        if self.live:
            with quietly():
                examples = {side: self.live.examples(side) for side in SIDES}
                # The answers that did not fit are disagreements, so a test without them would flatter.
                examples["test"] += self.live.job().task.counterexamples("test")
        else:
            by_key = {each.key: each.example for each in self.inputs}
            examples = {side: [by_key[k] for k in keys if k in by_key] for side, keys in drawn.items()}
        sides = {side: related_keys(rows) for side, rows in examples.items()}
        return Earlier(sides, {key for keys in drawn.values() for key in keys})

    def _training_keywords(self) -> dict[str, Any]:
        """The keywords of `train_adapter`. They are checked now, before any call is paid for."""
        settings, context = self.context.settings, self.context
        given = settings.model_dump(include=settings.model_fields_set - {"system_prompt", "skip_bad_rows"})
        if self.live:
            trained = self.live.record.settings.get("options", {})
            settings.options = {
                k: trained[k] for k in ("shape", *SHAPE_OPTIONS) if trained.get(k) not in (None, [])
            } | settings.options
            given |= {} if {"model", "student"} & given.keys() else {"model": self.live.record.base_model}
        options = {
            key: value
            for key, value in settings.options.items()
            if key not in InputOptions.model_fields and not key.startswith(("teacher.", "gold."))
        }
        ids = [each.example.group_ids for each in self.inputs]
        options["group"] = ["none"] if None in ids else sorted({name for some in ids for name in some or ()})
        context.options("task", "dataset", Settings(options=options).task_options())
        context.options("stage", "sft", settings.section("train"))
        if context.backend().local and not context.backend().hosted and settings.model:
            find_model(context.model_name())
        return given | {"options": options}

    def collect(self) -> Answers:
        """Get the teacher's answers, and write the rows that the later stages read."""
        teacher, sides, options = self.teacher, self.sides, self.options
        remedy = f"Go on with the same ones, or keep its answers with --from {self.out} and another --out."
        self.journal.begin(self.header, remedy)
        if next(self.journal.entries(), None) is None:
            earlier = {key: asdict(answer) for key, answer in self.earlier_answers.items()}
            drawn = {side: [each.key for each in distinct(inputs)] for side, inputs in sides.items()}
            self.journal.append({"inputs": drawn, "earlier": earlier})
        if (tested := len(sides["test"])) < (needed := rows_needed(options.max_error, next_risk([]))):
            log.warning(
                f"Only {tested:,} rows are held out for the test, and a bound of {options.max_error:.0%} "
                f"needs {needed:,} or more. There will be no threshold."
            )
        everything = [*self.asked_gold, *(each for side in sides.values() for each in side)]
        price = options.price and Price(*options.price)
        if is_new := not (self.out / RUN_FILE).exists():
            teacher.announce(everything, price)
            was_unasked = teacher.unasked(sides["validation"])
            teacher.ask(sides["validation"], "first answers")
            if was_unasked:
                self._read_answers(everything)
                teacher.announce(everything, price)
            teacher.ask([*sides["test"], *self.asked_gold], "held-out rows")
            run_rounds(teacher, sides["train"], sides["validation"])
        answers = self._read_answers(everything)
        self.rows, self.unfit = {}, {}
        for side, inputs in sides.items():
            answered = teacher.answered(distinct(inputs) if side == "train" else inputs)
            if side == "test":  # calls may fail on the hard inputs, so a test without those would flatter
                answered = [(each, teacher.answer_to(each) or NO_ANSWER) for each in inputs]
            rows = [self._row(each, answer, answers.target(answer)) for each, answer in answered]
            self.rows[side], self.unfit[side] = len(rows), sum(not row["score"] for row in rows)
            if is_new and self.rows[side] > self.unfit[side]:
                kept = (row for row in rows if row["score"] or side == "test")
                Journal(self._file(side), ensure_ascii=False).replace(kept)
        if unfit := sum(self.unfit.values()):
            log.warning(
                f"{unfit:,} answers do not fit the shape '{answers.shape.name}', and are not learned."
            )
        return answers

    def _read_answers(self, inputs: Sequence[Input]) -> Answers:
        """Stop before more is spent on a job whose answers cannot be used."""
        answered = self.teacher.answered(inputs)
        answers = Answers(self.context, answered)
        unfit = [answer for _, answer in answered if answers.target(answer) is None]
        if len(unfit) > (1 - LEAST_FITTING) * len(answered):
            cause = "" if unfit[0].whole else "cut off or refused: "
            raise RunError(
                f"{len(unfit):,} of the teacher's {len(answered):,} answers cannot be used. The first is "
                f"{cause}{as_text(unfit[0].message)[:200]}. Change the prompt, the teacher or "
                "-o teacher.max_tokens, and pick another --out. -o shape=NAME reads these answers otherwise."
            )
        answers.shape.check_right_answers()
        return answers

    def _row(self, each: Input, answer: Answer, target: Any) -> dict[str, Any]:
        """A row as `serve --record` writes it, without the prompt: the student need not read that."""
        asked = [m | {"weight": 0} if m["role"] == "assistant" else m for m in each.example.messages]
        own_prompt = self.live.record.system_prompt if self.live and not self.replaces else None
        said = (answer.message.get("content") or "").strip() or "(none)" if target is None else target
        teacher = self.name if answer.teacher in (None, SOME_MODEL) else answer.teacher
        # `calibrate` counts a drawn row whose answer does not fit as a disagreement.
        drawn = {"audit": True} if target is None else {}
        return {
            "messages": [*with_system_prompt(asked, own_prompt), reply_for(said)],
            **({"tools": self.prompt.tools} if self.prompt.tools else {}),
            **dict.fromkeys(set(self.training["options"]["group"]) - {"none"}),
            **(each.example.group_ids or {}),
            "score": int(target is not None),
            "label_source": "model-labelled",
            "metadata": ({"labelled_by": teacher} if teacher else {}) | drawn,
        }

    def _file(self, side: Split) -> Path:
        return self.out / DISTILLED / "rows" / f"{side}.jsonl"

    def finish(self, answers: Answers) -> dict[str, Any]:
        """Train, calibrate and evaluate, and return the summary."""
        out, options, registry = self.out, self.options, self.context.registry
        run = self._train(answers)
        machine: dict[str, Any] = {"backend": self.training.get("backend"), "registry": registry}
        given = self.training["options"].items()
        machine["options"] = {key: value for key, value in given if key.startswith("backend.")}
        calibration = calibrate_adapter(out, data=self._file("test"), max_error=options.max_error, **machine)
        machine["options"] |= {key: value for key, value in given if key.startswith("rival.")}
        adapters = ({"live": str(options.start)} if self.live else {}) | {"student": str(out)}
        evaluation = evaluate_models(adapters, data=self._file("test"), **machine)
        metrics = evaluation["models"][-1]["metrics"]
        fitting = 1 - self.unfit["test"] / self.rows["test"]
        summary = {
            "folder": str(out),
            "teacher": self.name,
            "teacher_calls": len(self.teacher.paid),
            "rounds": sum(bool(each["keys"]) for each in stored_rounds(self.journal)),
            "rows": self.rows,
            "unfit": self.unfit,
            "shape": answers.shape.name,
            "student": run.record["config"]["student"],
            "model": run.record["base_model"],
            "agreement": next(
                metrics[n] for n in ("accuracy", "exact_match", evaluation["metric"]) if n in metrics
            )
            * fitting,
            "conclusion": evaluation["conclusion"],
            "evaluation": str(kept_evaluations(out)[0]),
            **{
                key: calibration.get(key)
                for key in ("max_error", "threshold", "coverage", "error", "problem")
            },
            "serve": self._serve_command() if calibration["threshold"] is not None else None,
        }
        if options.price:
            summary |= self._savings(Price(*options.price), calibration["coverage"])
        return summary | ({"gold": self._true_errors(answers, machine)} if self.gold else {})

    def _train(self, answers: Answers) -> Any:
        shaped = {"shape": answers.shape.name} | {f"shape.{k}": v for k, v in answers.shape_options.items()}
        keywords = self.training | {"options": self.training["options"] | shaped}
        folder, had_begun = self._file("train").parent, (self.out / RUN_FILE).exists()
        if not self._file("train").exists():
            raise InputError("No answer is left to train on. Give more inputs, or raise --max-calls.")
        try:
            run = train_adapter(
                self.out, data=folder, resume=had_begun, registry=self.context.registry, **keywords
            )
        except InputError as error:
            again = f" To use the same answers there, add --from {self.out} --max-calls 0."
            raise InputError(f"{error}{again * had_begun}") from error
        for path in [self.out / "adapter" / RECORD, *self.out.glob(f"stages/*/adapter/{RECORD}")]:
            record = AdapterRecord.read(path)
            record.replaces, record.teacher = self.replaces, self.name
            record.fence = answers.fence or (self.live.record.fence if self.live else None)  # rows have none
            record.write(path)
        return run

    def _serve_command(self) -> str:
        teacher, url = self.name or "PROVIDER:MODEL", self.options.teacher_url
        words = ["tunewright", "serve", str(self.out), "--fallback", teacher]
        if url or teacher.startswith("openai-compatible:"):
            words += ["--fallback-url", without_secrets(url or "URL")]
        return shlex.join([*words, "--audit", "0.05", "--record", f"{self.out.resolve().name}.jsonl"])

    def _savings(self, price: Price, coverage: float) -> dict[str, Any]:
        """The test rows are a fair sample, so they tell what a request costs."""
        asked = [*self.asked_gold, *self.inputs]
        spent = price.of(self.teacher.spent_tokens(asked))
        saved = coverage * price.of(self.teacher.mean_tokens(self.sides["test"]))
        return {
            "spent": spent,
            "saved_per_1000": 1000 * saved,
            "break_even_requests": math.ceil(spent / saved) if saved else None,
        }

    def _true_errors(self, answers: Answers, machine: Mapping[str, Any]) -> dict[str, Any]:
        """The share of the gold rows that the teacher, the student and the cascade each get wrong."""
        shape, tools = answers.shape, {"tools": self.prompt.tools} if self.prompt.tools else {}
        with quietly(), load(self.out, **machine) as student:
            predictions = student.predict([{"messages": e.example.messages, **tools} for e in self.gold])
        wrong: dict[str, list[bool]] = {"teacher": [], "student": [], "cascade": []}
        for checked, asked, prediction in zip(self.gold, self.asked_gold, predictions, strict=True):
            answer = self.teacher.answer_to(asked)
            said = {"teacher": answer and answers.target(answer)}
            said["student"] = None if prediction.error else target_of(prediction.message or {})
            said["cascade"] = said["student" if prediction.accepted else "teacher"]
            assert checked.answer is not None
            due = shape.target_text(target_of(checked.answer.message))
            for name, target in said.items():
                wrong[name].append(target is None or not shape.agree(shape.target_text(target), due))
        errors = {f"{name}_error": sum(flags) / len(flags) for name, flags in wrong.items()}
        return {"rows": len(self.gold), **errors, "ci95": {n: mean_interval(f) for n, f in wrong.items()}}


def _header(journal: Journal) -> dict[str, Any]:
    return next(journal.stream(), {})


def _read_json(given: Any, kind: type) -> Any:
    """A value as it was given, or that of the JSON file that was named."""
    if not isinstance(given, str):
        return given
    try:
        if isinstance(value := json.loads(read_text(given)), kind):
            return value
        problem = f"it holds no {'list' if kind is list else 'object'}"
    except ValueError as error:
        problem = str(error)
    raise InputError(f"{given} is not the JSON that your program sends: {problem}. Correct it.")
