"""An adapter's record, `tunewright.json`: how it was trained, how it is spoken to, and its calibration."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from tunewright.records import migrate
from tunewright.records.record import Record

ADAPTER_FILE = "tunewright.json"

USUAL = "usual"  # a request of one message, without tools, and with the adapter's own system prompt or none


class Calibration(BaseModel):
    """The threshold that `calibrate` found, and what it was measured on."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    threshold: float
    """A reply is accepted if its confidence is at least this."""
    max_error: float
    """The bound on the share of accepted replies that are wrong."""
    coverage: float
    """The share of the calibration rows that were accepted."""
    error: float
    """The share of the accepted calibration rows that were wrong."""
    rows: int
    """The number of calibration rows."""
    groups: int | None = None
    """The number of groups of related rows among them."""
    out_of_scope: int = 0
    """How many of those rows fit no label."""
    shape_options: dict[str, Any] = {}
    """What made an answer right, such as a score's `tolerance`."""
    curve: list[tuple[float, float, float]] = []
    """The threshold, the coverage and the error at several thresholds, from strict to loose."""
    fingerprint: str
    """A hash of the weights, the system prompt and the constraint that it was measured with."""
    backend: str
    """The backend that it was measured on."""
    precision: str
    """The base model's precision when it was measured."""
    base_revision: str | None = None
    """The commit of the base model that it was measured on."""
    base_fingerprint: str | None = None
    """A hash of that model's weights."""
    forms: dict[str, list[str]] = {part: [USUAL] for part in ("system", "tools", "turns")}
    """Hashes of the system prompts and tools of the calibration rows, and whether any had earlier turns."""
    teacher: str | None = None
    """The model that labelled all those rows, as PROVIDER:MODEL. The bound is then on agreement with it."""
    without_vectors: "Calibration | None" = None
    """For a copy that lacks the training rows' vectors, whose confidences do not take in the distance."""


class ReplacedPrompt(BaseModel):
    """What a program sends to a large model with each input, in the form of OpenAI's chat API."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    system_prompt: str | None = None
    """The system prompt, word for word."""
    response_format: dict[str, Any] | None = None
    """The schema of the answers."""
    tools: list[dict[str, Any]] | None = None
    """The tools that the model may call."""
    tool_choice: str | dict[str, Any] | None = None
    """Whether it must call one, and which."""


class CalibrationTry(BaseModel):
    """One search for a threshold, whether it found one or not."""

    adapter: str  # the calibration's fingerprint
    sample: str  # a hash of all its rows, with their answers and repeats
    rows: list[str]  # a hash of each distinct prompt
    risk: float


class CalibrationTries(Record):
    """The searches so far. Those that share rows divide the risk, so that trying again earns nothing."""

    remedy: ClassVar[str] = "Delete it, and calibrate on rows that no earlier try has used."

    tries: list[CalibrationTry] = []


class Head(BaseModel):
    """What the outputs of an encoder's head mean."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    shape: Literal["label", "labels", "score"] = "label"
    """Whether the answer is one of the labels, several of them, or a number."""
    labels: list[str]
    """The name of each output. For a score they are points on its scale, in rising order."""
    scale: float = 20
    """For a label or a score, a logit is this times the cosine of the text's vector and the label's."""
    window: int = 512
    """The most tokens that the encoder reads at once. A longer text is read in several windows."""
    interpolates: bool = False
    """Whether a score is the mean under the points' probabilities. Otherwise it is their median point."""
    usual_distance: float | None = None
    """Most inputs are within this cosine distance of a training row. Beyond it, the confidence falls."""


class AdapterRecord(Record):
    """What is known of an adapter besides its weights. One that was trained elsewhere has the defaults."""

    remedy: ClassVar[str] = "Copy or download it again."

    student: Literal["encoder", "decoder"] = "decoder"
    """The kind of its base model: a sentence encoder, or a language model."""
    head: Head | None = None
    """An encoder's head, whose weights are in head.safetensors."""

    system_prompt: str | None = None
    """The system prompt that all of its training examples had."""
    fixed_system_prompt: bool | None = None
    """Whether its rows had no other system message, or none at all. It then never gets another."""
    tools: list[dict[str, Any]] | None = None
    """The tools that all of its training examples had. `predict` offers them where a row lists none."""
    posed_by_task: bool = False
    """Whether its task words or rewrites a request, so that it cannot be asked without that task."""
    max_tokens: int | None = None
    """The longest reply that its task allows."""
    constraint: str | dict[str, Any] = "auto"
    """Which replies are possible, as the setting `constraint` takes it."""
    temperature: float = 1.0
    """It calibrates a decoder's probabilities of the labels. An encoder has it in its head's `scale`."""
    chat_template: str | dict[str, str] | None = None
    """The chat template that it was trained with, before `template_arguments` are applied."""
    template_arguments: dict[str, Any] = {}
    """The arguments of the chat template, such as `enable_thinking`."""
    inputs: dict[str, Any] | None = None
    """How the columns of the training file make a prompt."""
    shape: dict[str, Any] | None = None
    """The `name` of its answers' shape, and what that `learned` of how they are written."""
    replaces: ReplacedPrompt | None = None
    """The prompt that it was distilled from. It answers requests with that prompt, without reading it."""
    teacher: str | None = None
    """The model that it was distilled from, as PROVIDER:MODEL."""
    fence: str | None = None
    """The first line of the code fence around the teacher's JSON. `serve` fences the adapter's so."""

    settings: dict[str, Any] = {}
    """The task, its options and the other settings of the training, as resolved."""
    method: str | None = None
    """The training method of the last stage."""
    train: dict[str, Any] = {}
    """The options of that stage, as resolved."""
    selected: bool = False
    """Whether the validation rows changed the weights: they picked an earlier step, or lowered the rate."""
    has_unlisted_rows: bool = False
    """Whether it goes back to an adapter that lists no rows, so that its own list is not whole."""
    data_hashes: dict[str, str] = {}
    """The SHA-256 of each file that the training read."""
    hosted: dict[str, str] | None = None
    """The `path` of a training service's copy, and the hash of the `adapter` that it is a copy of."""

    base_model: str | None = Field(default=None, exclude=True)
    """The base model's name. It is stored in adapter_config.json, where PEFT looks for it."""
    base_revision: str | None = None
    """The base model's commit on the Hub."""
    base_fingerprint: str | None = None
    """A hash of the base model's weights."""
    base_quantization: str | None = None
    """How the base model was quantised in training, such as "4-bit"."""
    base_quantized: str | None = None
    """The name of the base model, if its files are quantised."""
    base_full_precision: str | None = None
    """The model that a quantised base was made from."""

    calibration: Calibration | None = None
    """The confidence threshold, once `calibrate` has found one."""

    @classmethod
    def from_version_1(cls, values: dict[str, Any]) -> dict[str, Any]:
        return migrate.adapter(values)

    @property
    def task(self) -> str | None:
        """The name of the task that it learned, or FILE.py:CLASS."""
        return self.settings.get("task")

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to store."""
        return not self.model_dump(exclude_defaults=True)
