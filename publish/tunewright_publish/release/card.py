"""The model card."""

import json
import logging
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData, hf_hub_download
from huggingface_hub.repocard import metadata_load
from jinja2 import Environment, PackageLoader, StrictUndefined

from tunewright import Choices, InputError, JsonSchema, Message, Regex, RunError
from tunewright.adapters.adapter import Adapter
from tunewright.chat.calls import Tools
from tunewright.chat.constraints import read_constraint
from tunewright.evaluate import (
    CALIBRATION_ASSUMPTIONS,
    calibration_sentence,
    conclusion_sentence,
    coverage_table,
    metric_name,
)
from tunewright.tuned.calibration import read_calibration
from tunewright_publish.privacy import public_base, public_name, scrub
from tunewright_publish.release.evidence import Evidence

log = logging.getLogger(__name__)

PROMPT_TEMPLATE = "prompt_template.jinja"  # the chat template with the arguments of the training
WEAK_SCORE, MOST_WEAK = 0.8, 10
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
LICENCE_ID = re.compile(r"[a-z0-9][a-z0-9.+-]*")
HUB_DATASET = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(/(?P<config>[\w.-]+))?(:(?P<split>[\w.-]+))?")

GAP = "…"  # stands for the user's own text
REPLY_TOKENS = 256  # of the card's code, unless the evaluation allowed more

VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # all that --max-lora-rank accepts
# vLLM's parser for the tool calls of each family, by a pattern for the base model's name.
TOOL_PARSERS = {
    r"qwen3-coder|qwen3\.[5-9]": "qwen3_coder",
    r"qwen|smollm|hermes": "hermes",
    r"llama-?3": "llama3_json",
    r"m[ia]\w*tral": "mistral",
    r"gpt-oss": "openai",
}


@dataclass(frozen=True)
class BaseModelInfo:
    name: str | None  # a Hub id, or the last part of a path
    on_hub: bool
    licence: dict[str, str]  # the card's keys: license, and perhaps license_name and license_link


def base_of(adapter: Adapter, hub_id: str | None, licence: str | None) -> BaseModelInfo:
    trained_on = adapter.full_precision_base
    name = hub_id or public_base(trained_on)
    on_hub = name is not None and bool(HUB_ID.fullmatch(name)) and ("/" in name or name == trained_on)
    if not on_hub:
        name = name and Path(name).name
        log.warning("The base model has no Hub id, so others cannot find it. Give one with --base-model.")
    if licence is not None and not LICENCE_ID.fullmatch(licence):
        raise InputError(f"'{licence}' is not a licence id. Use the Hub's, such as apache-2.0, mit or other.")
    terms = {"license": licence} if licence else _licence(trained_on, name if on_hub else None)
    if not terms:
        log.warning("The base model's licence was not found, so the card names none. Give it with --license.")
    return BaseModelInfo(name, on_hub, terms)


def _licence(trained_on: str | None, hub_id: str | None) -> dict[str, str]:
    card = Path(trained_on or "", "README.md")
    try:
        if not (trained_on and card.is_file()):
            if hub_id is None:
                return {}
            card = Path(hf_hub_download(hub_id, "README.md"))
        metadata = metadata_load(card) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    terms = {key: metadata[key] for key in ("license", "license_name", "license_link") if metadata.get(key)}
    if "://" not in terms.get("license_link", "://"):  # a file of the base model's repository
        file = terms.pop("license_link")
        terms |= {"license_link": f"https://huggingface.co/{hub_id}/blob/main/{file}"} if hub_id else {}
    return terms if "license" in terms else {}


@dataclass(frozen=True)
class Card:
    repo: str
    adapter: Adapter
    base: BaseModelInfo
    evidence: Evidence
    messages: Sequence[Message]  # a prompt of the adapter, with a gap for what varies
    values_withheld: bool = False  # whether its constraint has lost lists of the rows' values
    offers_tools: bool = False
    tools: Tools = ()  # those that the template is given. Others stand in the system message.
    examples: Sequence[tuple[Any, Any]] = ()  # inputs and answers of the user's rows, only on request

    def render(self, files: Collection[str]) -> str:
        """The card of a bundle with these files. It is read back, so that broken metadata stops here."""
        environment = Environment(
            loader=PackageLoader(__package__, "."),
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        environment.filters |= {"code": code, "cell": cell, "fence": fence, "number": _number}
        environment.filters |= {"py": repr, "sh": shlex.quote}
        metadata, result = self._metadata(), scrub(self.evidence.result)
        template_file = PROMPT_TEMPLATE if PROMPT_TEMPLATE in files else None
        text = environment.get_template("card.md.jinja").render(
            **vars(self),
            metadata=metadata.to_yaml(),
            files=files,
            conclusion=result and conclusion_sentence(result, "This adapter", code),
            metric=result and metric_name(result, code),
            scores=self.evidence.stock_scores,
            reply_tokens=max(REPLY_TOKENS, result.get("sampling", {}).get("max_tokens", 0)),
            weakest=self._weakest(),
            answers=self._answers(),
            calibration=self._calibration(),
            record=self.adapter.record,
            result=result,
            chat="".join(["messages = [\n", *(f"    {message!r},\n" for message in self.messages), "]"])
            + (f"\ntools = {list(self.tools)!r}" if self.tools else ""),
            vllm_command=vllm_command(
                self.base.name, self.repo, self.adapter.rank, self.offers_tools, template_file
            ),
            template_file=template_file,
        )
        if yaml.safe_load(ModelCard(text).data.to_yaml()) != yaml.safe_load(metadata.to_yaml()):
            raise RunError("The model card's metadata does not read back as it was written.")
        return text

    def _weakest(self) -> list[tuple[str, float]]:
        """The labels with the lowest recall, or the fields with the lowest F1, as far as they are weak."""
        entry = self.evidence.entry
        metrics = entry.get("metrics", {})
        recalls = {k.removeprefix("recall_"): v for k, v in metrics.items() if k.startswith("recall_")}
        scores = {name: figures["f1"] for name, figures in entry.get("fields", {}).items()} or recalls
        weak = [(name, score) for name, score in scores.items() if score < WEAK_SCORE]
        return sorted(weak, key=lambda pair: pair[1])[:MOST_WEAK]

    def _answers(self) -> dict[str, Any]:
        """What the adapter may answer: `labels`, a `schema` or a `pattern`, as far as it recorded that."""
        if head := self.adapter.record.head:
            return {} if head.shape == "score" else {"labels": head.labels}
        match read_constraint(self.adapter.record.constraint):
            case Choices(labels):
                return {"labels": labels}
            case JsonSchema() as schema:
                return {"schema": json.dumps(schema.standard(), indent=2, ensure_ascii=False)}
            case Regex(pattern):
                return {"pattern": pattern}
        return {}

    def _calibration(self) -> dict[str, Any] | None:
        if (found := read_calibration(self.adapter)) is None:
            return None
        table = coverage_table(found.curve, found.threshold)
        return dict(found) | {
            "sentence": calibration_sentence(found),
            "table": table,
            "assumptions": CALIBRATION_ASSUMPTIONS,
        }

    def _metadata(self) -> ModelCardData:
        agreement = scrub(self.evidence.result.get("agreement"))
        task = "text-classification" if (head := self.adapter.record.head) else "text-generation"
        results = [
            EvalResult(
                task_type=task,
                **_dataset(self.evidence),
                metric_type=metric,
                metric_name=f"{metric} (agreement with {agreement['with']})" if agreement else None,
                metric_value=round(value, 4),
            )
            for metric, value in self.evidence.stock_scores.items()
            if not metric.startswith("recall_")  # one for each label, which would bury the rest
        ]
        about_base: dict[str, Any] = dict(self.base.licence)
        if self.base.on_hub:
            about_base |= {"base_model": self.base.name, "base_model_relation": "adapter"}
        return ModelCardData(
            library_name="peft",
            pipeline_tag=task,
            tags=["lora", *["mlx"] * (not head), "tunewright", *(["unproven"] if self.evidence.flaw else [])],
            model_name=self.repo.rpartition("/")[2] if results else None,
            eval_results=results or None,
            **about_base,
        )


def _dataset(evidence: Evidence) -> dict[str, Any]:
    """The evaluation's rows, as `model-index` names them. The Hub takes the type for a dataset's id."""
    source, split = evidence.data, evidence.result.get("split")
    if source and (hub := HUB_DATASET.fullmatch(source)):
        split = hub["split"] or split
        fields = {"type": hub["id"], "name": hub["id"], "config": hub["config"], "split": split}
    else:
        name = public_name(source) if source else f"Examples of the task {evidence.result['task']}"
        fields = {"type": "custom", "name": name, "split": split}
    return {f"dataset_{key}": value for key, value in fields.items()}


def _number(value: float | None, sign: str = "") -> str:
    return "–" if value is None else format(value, f"{sign}.3f")


def vllm_command(
    base: str | None, adapter: str, rank: int, offers_tools: bool, template: str | None = None
) -> str:
    """A shell command under which vLLM answers to the model `tuned` as the adapter did in its evaluation."""
    words = ["vllm", "serve", base or "BASE_MODEL", "--enable-lora", "--lora-modules", f"tuned={adapter}"]
    words += ["--max-lora-rank", str(next((allowed for allowed in VLLM_RANKS if allowed >= rank), rank))]
    # Otherwise vLLM applies the repetition penalty and the top-k of the base model's generation config.
    words += ["--generation-config", "vllm"]
    words += ["--chat-template", template] if template else []
    if offers_tools:
        parsers = (parser for name, parser in TOOL_PARSERS.items() if re.search(name, base or "", re.I))
        words += ["--enable-auto-tool-choice", "--tool-call-parser", next(parsers, "PARSER_FOR_THIS_MODEL")]
    return shlex.join(words)


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def code(value: Any) -> str:
    """Users' text goes into code spans and fences, where Markdown and HTML mean nothing."""
    text = " ".join(str(value).split())
    ticks, pad = _ticks(text, 1), " " if "`" in text else ""
    return f"{ticks}{pad}{text}{pad}{ticks}"


def cell(value: Any) -> str:
    return code(value).replace("|", r"\|")


def fence(text: str, language: str = "text") -> str:
    ticks = _ticks(text, 3)
    return f"{ticks}{language}\n{text.rstrip()}\n{ticks}"
