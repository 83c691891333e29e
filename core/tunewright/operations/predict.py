"""`load` and `predict`: an adapter's answers to new texts and rows."""

import json
import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import PositiveInt

from tunewright.base.errors import InputError, RunError
from tunewright.base.options import Options, OptionsT, parse_options
from tunewright.base.settings import Settings
from tunewright.base.text import short_hash
from tunewright.chat.constraints import write_constraint
from tunewright.data.layouts import find_layout
from tunewright.data.rows import ReadOptions
from tunewright.host.context import Context
from tunewright.host.registry import Registry
from tunewright.operations.keywords import Source, passed_on, read_keywords
from tunewright.operations.notebook import Rows, reads_rows, table_rows
from tunewright.predict.output import open_output, output_format
from tunewright.predict.rows import BATCH_ROWS, FileRows
from tunewright.tuned.model import Prediction, TunedModel
from tunewright.tuned.settings import in_calibrated_precision

log = logging.getLogger(__name__)

# The other fields imply them.
NOT_OF_THE_METHOD = {
    "groups",
    "forms",
    "base_revision",
    "base_fingerprint",
    "teacher",
    "without_vectors",
    "shape_options",
}


class AnswerOptions(Options):
    max_tokens: PositiveInt | None = None
    """The longest reply. By default 512 tokens, or its task's limit if that is higher."""


class PredictOptions(AnswerOptions):
    format: Literal["jsonl", "csv"] | None = None
    """The format, where the name of the output does not tell it."""


class FileOptions(Options):
    """The `-o` options that are about the new file. Those of the training file do not carry over."""

    input: list[str] = []
    encoding: str | None = None
    sheet: str | None = None
    header: bool | None = None
    layout: str | None = None


def adapter_context(
    adapter: str | Path | None,
    values: Mapping[str, Any],
    own: type[OptionsT],
    where: str,
    registry: Registry | None,
) -> tuple[Context, OptionsT]:
    """The context in which an adapter answers as it was trained to, and the operation's own options."""
    settings, rest = read_keywords(values, registry, adapter, keep_prompt=False)
    settings = in_calibrated_precision(settings, adapter)
    return Context(parse_options(Settings, settings, where), registry), parse_options(own, rest, where)


def open_to_predict(adapter: str | Path, context: Context) -> TunedModel:
    """The adapter, on a backend that gives confidences."""
    if not context.backend().local:
        raise InputError("This backend gives no confidence. Use --backend torch or mlx.")
    return TunedModel.open(adapter, context)


class Predictor:
    """An adapter that is loaded and ready to answer. `load` makes one. Any thread may call it."""

    def __init__(self, adapter: str | Path, registry: Registry | None = None, **values: Any) -> None:
        self._context, options = adapter_context(adapter, values, AnswerOptions, "load", registry)
        # One thread does all the work, as MLX ties its arrays to the thread that made them.
        self._thread = ThreadPoolExecutor(1, "predictor")
        self._max_tokens = options.max_tokens
        try:
            self._tuned = self._thread.submit(self._load, adapter).result()
        except BaseException:
            self.close()
            raise

    @property
    def threshold(self) -> float | None:
        """The confidence from which an answer is accepted, or None if the adapter is not calibrated."""
        return self._tuned.threshold

    def predict(self, texts: Iterable[Any]) -> list[Prediction]:
        """One prediction for each text, in order. One that fails has an `error`, and stops no other.

        In place of a text you may give a list of chat messages, or a row with the columns of the training
        file. A DataFrame or a `datasets.Dataset` is read as rows.
        """
        items = [texts] if isinstance(texts, str | Mapping) else table_rows(texts) or list(texts)
        batches = (items[start : start + BATCH_ROWS] for start in range(0, len(items), BATCH_ROWS))
        answered = (self._thread.submit(self._tuned.predict, batch, self._max_tokens) for batch in batches)
        return [each for batch in answered for each in batch.result()]

    def close(self) -> None:
        """Release the model. A `with` block does this as it ends."""
        self._thread.shutdown()
        self._context.close()
        self.__dict__.pop("_tuned", None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, source: str | Path) -> TunedModel:
        tuned = open_to_predict(source, self._context)
        tuned.load()
        _ = tuned.threshold  # it asks the backend, so it is settled in this thread
        return tuned


def load(
    adapter: Source,
    *,
    max_tokens: int | None = None,
    backend: str | None = None,
    options: Mapping[str, Any] | None = None,
    registry: Registry | None = None,
    **more: Any,
) -> Predictor:
    """Load an adapter with its base model, prompt, constraint and threshold, to predict with.

    `adapter` is a folder, a Hub id or the result of a run. `more` holds further fields of `Settings`.
    """
    return Predictor(str(adapter), registry, **passed_on(locals(), "adapter"))


@reads_rows
def predict_file(
    adapter: Source,
    file: Rows,
    out: str | Path | None = None,
    *,
    format: Literal["jsonl", "csv"] | None = None,
    max_tokens: int | None = None,
    registry: Registry | None = None,
    **more: Any,
) -> dict[str, Any]:
    """Write every row of `file` with the adapter's answer to `out`, or else to standard output.

    `more` holds fields of `Settings`. Returns the counts of the rows.
    After an interruption, the same call goes on where it stopped.
    """
    values, adapter = passed_on(locals(), "adapter", "file", "out"), str(adapter)
    given = dict(values.get("options") or {})
    about_file = {key: given.pop(key) for key in FileOptions.model_fields if key in given}
    reading = parse_options(FileOptions, about_file, "predict")
    context, options = adapter_context(
        adapter, values | {"options": given}, PredictOptions, "predict", registry
    )
    path = Path(out).expanduser() if out else None
    written = output_format(path, options.format)
    with context:
        tuned = open_to_predict(adapter, context)
        how = ReadOptions(reading.encoding, reading.sheet, reading.header)
        how = replace(how, layout=find_layout(str(file), how, context.layouts(), reading.layout))
        rows = FileRows(tuned, str(file), how, reading.input)
        interface = [tuned.system_prompt, write_constraint(tuned.reply_constraint), reading.input]
        method = [
            tuned.adapter and tuned.adapter.digest(),
            interface,
            options.max_tokens,
            (stored := tuned.record.calibration)
            and stored.model_dump(mode="json", exclude=NOT_OF_THE_METHOD),
        ]
        with open_output(path, written, short_hash(json.dumps(method))) as output:
            rows.skip_answered(output)
            tuned.load()
            rows.answer(output, options.max_tokens, written)
    counts = rows.counts
    if counts["errors"]:
        said = f"{counts['errors']:,} of {counts['rows']:,} rows have an error. The first: {rows.first_error}"
        if counts["errors"] == counts["rows"]:
            raise RunError(said)
        log.warning(said)
    accepted = None if tuned.threshold is None else counts["accepted"]
    return {
        "out": path and str(path),
        "rows": counts["rows"],
        "accepted": accepted,
        "errors": counts["errors"],
    }
