"""`load` and `predict`: an adapter's answers to new texts and rows."""

import json
import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import PositiveInt

from tunewright.base.episodes import Example
from tunewright.base.errors import InputError, RunError
from tunewright.base.options import Options, OptionsT, parse_options
from tunewright.base.settings import Settings
from tunewright.base.text import short_hash
from tunewright.chat.constraints import write_constraint
from tunewright.data.rows import BadRow, Fields, ReadOptions, check_characters
from tunewright.host.context import Context
from tunewright.host.registry import Registry
from tunewright.operations.keywords import read_keywords
from tunewright.operations.notebook import table_rows
from tunewright.predict.answerer import Answerer, Prediction
from tunewright.predict.inputs import RowReader
from tunewright.predict.output import open_output, output_format
from tunewright.predict.rows import BATCH_ROWS, FileRows

log = logging.getLogger(__name__)


class AnswerOptions(Options):
    max_tokens: PositiveInt | None = None
    """The longest reply. By default 512 tokens."""


class PredictOptions(AnswerOptions):
    format: Literal["jsonl", "csv"] | None = None


class FileOptions(Options):
    """The `-o` options that are about the new file. Those of the training file do not carry over."""

    input: list[str] = []
    encoding: str | None = None
    sheet: str | None = None


def adapter_context(
    adapter: str | Path, values: Mapping[str, Any], own: type[OptionsT], where: str, registry: Registry | None
) -> tuple[Context, OptionsT]:
    """The context in which an adapter answers as it was trained to, and the operation's own options."""
    settings, rest = read_keywords(values, registry, adapter, keep_prompt=False)
    return Context(parse_options(Settings, settings, where), registry), parse_options(own, rest, where)


class Predictor:
    """An adapter that is loaded and ready to answer. `load` makes one. Any thread may call it."""

    def __init__(self, adapter: str | Path, registry: Registry | None = None, **values: Any) -> None:
        self._context, options = adapter_context(adapter, values, AnswerOptions, "load", registry)
        # One thread does all the work, as MLX ties its arrays to the thread that made them.
        self._thread = ThreadPoolExecutor(1, "predictor")
        self._readers: dict[frozenset[str], RowReader] = {}
        try:
            self._answerer = self._thread.submit(self._load, str(adapter), options).result()
        except BaseException:
            self.close()
            raise

    @property
    def threshold(self) -> float | None:
        """The confidence from which an answer is accepted, or None if the adapter is not calibrated."""
        return self._answerer.threshold

    def predict(self, texts: Iterable[Any]) -> list[Prediction]:
        """One prediction for each text, in order. One that fails has an `error`, and stops no other.

        In place of a text you may give a list of chat messages, or a row with the columns of the training
        file. A DataFrame or a `datasets.Dataset` is read as rows.
        """
        items = [texts] if isinstance(texts, str | Mapping) else table_rows(texts) or list(texts)
        batches = (items[start : start + BATCH_ROWS] for start in range(0, len(items), BATCH_ROWS))
        return [each for batch in batches for each in self._thread.submit(self._answer, batch).result()]

    def close(self) -> None:
        """Release the model. A `with` block does this as it ends."""
        self._thread.shutdown()
        self._context.close()
        self.__dict__.pop("_answerer", None)
        self._readers.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, source: str, options: AnswerOptions) -> Answerer:
        answerer = Answerer(self._context, source, options.max_tokens)
        answerer.load()
        answerer.use_threshold()
        return answerer

    def _answer(self, items: list[Any]) -> list[Prediction]:
        posed = list(map(self._pose, items))
        answers = iter(self._answerer.answer([each for each in posed if isinstance(each, Example)]))
        return [next(answers) if isinstance(each, Example) else each for each in posed]

    def _pose(self, item: Any) -> Example | Prediction:
        answerer = self._answerer
        try:
            if isinstance(item, str) and item.strip():
                check_characters(item)
                return answerer.ask(item)
            if not (isinstance(item, Mapping | list) and item):
                return answerer.failure(f"there is no text to answer, but {item!r}")
            row = Fields(item if isinstance(item, Mapping) else {"messages": item})
            if (columns := frozenset(row)) not in self._readers:
                self._readers[columns] = RowReader(answerer, "The row", [row], ())
            return self._readers[columns](row)
        except (BadRow, InputError) as error:
            return answerer.failure(str(error).strip())


def load(adapter: str | Path, *, registry: Registry | None = None, **values: Any) -> Predictor:
    """Load an adapter with its base model, prompt, constraint and threshold, to predict with.

    Keywords are `max_tokens` and the fields of `Settings`, such as `backend` and `options`.
    """
    return Predictor(adapter, registry, **values)


def predict_file(
    adapter: str | Path,
    file: str | Path,
    out: str | Path | None = None,
    *,
    registry: Registry | None = None,
    **values: Any,
) -> dict[str, Any]:
    """Write every row of `file` with the adapter's answer to `out`, or else to standard output.

    Keywords are `max_tokens`, `format` and the fields of `Settings`. Returns the counts of the rows.
    After an interruption, the same call goes on where it stopped.
    """
    given = dict(values.get("options") or {})
    about_file = {key: given.pop(key) for key in FileOptions.model_fields if key in given}
    reading = parse_options(FileOptions, about_file, "predict")
    context, options = adapter_context(
        adapter, values | {"options": given}, PredictOptions, "predict", registry
    )
    path = Path(out).expanduser() if out else None
    format = output_format(path, options.format)
    with context:
        answerer = Answerer(context, str(adapter), options.max_tokens)
        rows = FileRows(answerer, str(file), ReadOptions(reading.encoding, reading.sheet), reading.input)
        interface = [answerer.system_prompt, write_constraint(answerer.constraint), reading.input]
        method = [
            answerer.adapter.digest(),
            interface,
            options.max_tokens,
            (stored := answerer.adapter.record.calibration) and stored.model_dump(mode="json"),
        ]
        with open_output(path, format, short_hash(json.dumps(method))) as output:
            rows.skip_answered(output)
            answerer.load()
            answerer.use_threshold()
            rows.answer(output)
    counts = rows.counts
    if counts["errors"]:
        said = f"{counts['errors']:,} of {counts['rows']:,} rows have an error. The first: {rows.first_error}"
        if counts["errors"] == counts["rows"]:
            raise RunError(said)
        log.warning(said)
    accepted = None if answerer.threshold is None else counts["accepted"]
    return {
        "out": path and str(path),
        "rows": counts["rows"],
        "accepted": accepted,
        "errors": counts["errors"],
    }
