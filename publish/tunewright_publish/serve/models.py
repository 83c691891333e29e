"""What is served: one base model, and adapters that share its batch."""

import itertools
import shlex
import weakref
from collections.abc import Mapping

from tunewright import Context, InputError
from tunewright.adapters.store import read_adapter_record
from tunewright.base.errors import suggest
from tunewright.chat.encoder import EncoderModel
from tunewright.chat.local import LocalModel
from tunewright.tuned.calibration import read_calibration
from tunewright.tuned.model import TunedModel
from tunewright_publish.serve.errors import Refusal

BASE = "base"


def base_model(sources: Mapping[str, str], model: str | None) -> str | None:
    """The model that the user named, or else the base model of the first adapter."""
    for source in sources.values():
        if (model := model or read_adapter_record(source).base_model) is None:
            raise InputError(f"The adapter {source} does not name its base model. Give it with --model.")
    return model


class Models:
    """Make it, and call `put`, in the thread that runs the model.

    A request keeps the model that it began with, whatever is swapped in.
    """

    def __init__(self, context: Context, sources: Mapping[str, str], need_thresholds: bool) -> None:
        self.context, self.need_thresholds = context, need_thresholds
        self._served: dict[str, TunedModel] = {}
        if need_thresholds and not sources:  # a recording proxy runs no model
            return
        opened = {name: self._open(name, source) for name, source in sources.items()}
        model = context.load_model() if context.backend().local else None
        if not isinstance(model, LocalModel | EncoderModel):
            raise InputError("This backend does not run models here. Serve with --backend torch or mlx.")
        self.is_encoder = isinstance(model, EncoderModel)
        self.batcher = model if isinstance(model, EncoderModel) else model.batcher
        # An encoder reads a long text in several windows.
        self.context_length = None if isinstance(model, EncoderModel) else model.template.context_length
        self._served[BASE] = TunedModel.open(None, context)
        self._served[BASE].load()
        self._free_slots: list[str] = []
        self._numbers = itertools.count()
        for name, tuned in opened.items():
            self._serve(name, tuned)

    @property
    def names(self) -> list[str]:
        return list(self._served)

    @property
    def in_flight(self) -> int:
        return self.batcher.in_flight if self._served else 0

    @property
    def distilled(self) -> list[str]:
        """The adapters that replace a prompt. A program reaches them under its large model's name too."""
        return [name for name, tuned in self._served.items() if tuned.record.replaces]

    def get(self, name: str) -> TunedModel:
        if name not in self._served:
            message = f"The model '{name}' is not served here. {suggest(name, self.names)}"
            raise Refusal(404, "model_not_found", message, "model")
        return self._served[name]

    def put(self, name: str, source: str) -> None:
        """Serve the adapter at `source` as `name` from now on. If that fails, nothing changes."""
        self._serve(name, self._open(name, source))

    def _open(self, name: str, source: str) -> TunedModel:
        """Bad adapters stop here, before weights load. The files are read anew, as they may have changed."""
        if name in (BASE, ""):
            raise InputError(f"An adapter cannot be called '{name}'. Give it a name, as NAME={source}.")
        tuned = TunedModel(source, self.context).checked()
        if tuned.adapter and not read_calibration(tuned.adapter):
            self._check_threshold(tuned, None)
        return tuned

    def _serve(self, name: str, tuned: TunedModel) -> None:
        slot = self._free_slots.pop() if self._free_slots else f"adapter {next(self._numbers)}"
        # Once it has been replaced and its last request has ended, the next adapter takes its memory.
        weakref.finalize(tuned, self._free_slots.append, slot)
        tuned.load(slot)
        self._check_threshold(tuned, tuned.threshold)
        _ = (
            tuned.reply_constraint,
            tuned.shape,
            tuned.record.posed_by_task and tuned.task,
        )  # no request waits for these
        self._served[name] = tuned

    def _check_threshold(self, tuned: TunedModel, threshold: float | None) -> None:
        if self.need_thresholds and threshold is None:
            source = str(tuned.source)
            raise InputError(
                f"{source} has no threshold for these weights, so nothing says when the fallback "
                f"should answer. Run first: tunewright calibrate {shlex.quote(source)} --max-error 0.05"
            )
