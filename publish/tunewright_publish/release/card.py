"""The model card."""

import json
import logging
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCard, ModelCardData, hf_hub_download
from huggingface_hub.repocard import metadata_load
from jinja2 import Environment, PackageLoader, StrictUndefined

from tunewright import Choices, Example, InputError, JsonSchema, Regex, Registry, RunError
from tunewright.adapters.adapter import Adapter
from tunewright.chat.constraints import read_constraint
from tunewright.evaluate import (
    CALIBRATION_ASSUMPTIONS,
    calibration_sentence,
    conclusion_sentence,
    coverage_table,
)
from tunewright.tuned.calibration import read_calibration
from tunewright_publish.release.evidence import Evidence
from tunewright_publish.release.privacy import public_name, scrub
from tunewright_publish.trained import system_prompt, task_examples

log = logging.getLogger(__name__)

PROMPT_TEMPLATE = "prompt_template.jinja"  # the chat template with the arguments of the training
WEAK_SCORE, MOST_WEAK = 0.8, 10
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
LICENCE_ID = re.compile(r"[a-z0-9][a-z0-9.+-]*")
HUB_DATASET = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(/(?P<config>[\w.-]+))?(:(?P<split>[\w.-]+))?")

EXAMPLES = 40
FEWEST_DISTINCT = 5  # what fewer prompts share may be their content, not their frame
GAP = "…"
PIECES = re.compile(r"\w+|\s+|[^\w\s]")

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
    name = hub_id
    if name is None and trained_on:
        name = public_name(str(Path(trained_on).resolve()) if Path(trained_on).exists() else trained_on)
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
class Prompt:
    system: str | None
    user: str | None
    offers_tools: bool = False


def expected_prompt(adapter: Adapter, source: str, evidence: Evidence, registry: Registry) -> Prompt:
    texts: dict[str, list[str]] = {"system": [], "user": []}
    examples = task_examples(source, EXAMPLES, registry)
    for example in examples:
        for role, found in texts.items():
            content = next((m.get("content") for m in example.messages if m["role"] == role), None)
            found += [content] if isinstance(content, str) else []
    fixed = evidence.entry.get("system_prompt") or system_prompt(adapter)
    if len(texts["system"]) >= FEWEST_DISTINCT and len(set(texts["system"])) == 1:
        fixed = fixed or texts["system"][0]
    offers_tools = any(example.tools for example in examples)
    return Prompt(fixed or shared_frame(texts["system"]), shared_frame(texts["user"]), offers_tools)


def shared_frame(texts: Sequence[str]) -> str | None:
    """What all the texts have in common, with a gap wherever they differ."""
    distinct = sorted(set(texts))
    if len(distinct) < FEWEST_DISTINCT:
        return None
    frame = PIECES.findall(distinct[0])
    for text in distinct[1:]:
        matcher = SequenceMatcher(None, frame, PIECES.findall(text), autojunk=False)
        kept = (frame[i:j] if tag == "equal" else [GAP] for tag, i, j, _, _ in matcher.get_opcodes())
        frame = [piece for pieces in kept for piece in pieces]
    joined = re.sub(f"{GAP}[ {GAP}]*{GAP}", GAP, "".join(frame))
    return joined if re.search(r"\w", joined) else None


@dataclass(frozen=True)
class Card:
    repo: str
    adapter: Adapter
    base: BaseModelInfo
    evidence: Evidence
    prompt: Prompt
    examples: Sequence[Example] = ()  # the user's own rows, shown only on request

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
        metadata, prompt = self._metadata(), self.prompt
        messages = [{"role": "system", "content": prompt.system}] if prompt.system else []
        messages.append({"role": "user", "content": prompt.user or GAP})
        template_file = PROMPT_TEMPLATE if PROMPT_TEMPLATE in files else None
        text = environment.get_template("card.md.jinja").render(
            **vars(self),
            metadata=metadata.to_yaml(),
            files=files,
            conclusion=self._conclusion(),
            weakest=self._weakest(),
            answers=self._answers(),
            calibration=self._calibration(),
            record=scrub(self.adapter.record.model_dump(mode="json")),
            result=scrub(self.evidence.result),
            messages="".join(["messages = [\n", *(f"    {message!r},\n" for message in messages), "]"]),
            vllm_command=vllm_command(
                self.base.name, self.repo, self.adapter.rank, prompt.offers_tools, template_file
            ),
            template_file=template_file,
        )
        if yaml.safe_load(ModelCard(text).data.to_yaml()) != yaml.safe_load(metadata.to_yaml()):
            raise RunError("The model card's metadata does not read back as it was written.")
        return text

    def _conclusion(self) -> str | None:
        """The evaluation's conclusion. Only its last model is compared with the rivals."""
        result = self.evidence.result
        if not result or result["models"][-1]["name"] != self.evidence.entry["name"]:
            return None
        return conclusion_sentence(result, "This adapter", code)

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
        match read_constraint(self.adapter.record.constraint):
            case Choices(labels):
                return {"labels": labels}
            case JsonSchema(schema):
                shown = {key: value for key, value in schema.items() if key != "x-guidance"}
                return {"schema": json.dumps(shown, indent=2, ensure_ascii=False)}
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
        entry = self.evidence.entry
        results = [
            EvalResult(
                task_type="text-generation",
                **_dataset(self.evidence),
                metric_type=metric,
                metric_value=round(value, 4),
            )
            for metric, value in entry.get("metrics", {}).items()
            if not metric.startswith("recall_")  # one for each label, which would bury the rest
        ]
        about_base: dict[str, Any] = dict(self.base.licence)
        if self.base.on_hub:
            about_base |= {"base_model": self.base.name, "base_model_relation": "adapter"}
        return ModelCardData(
            library_name="peft",
            pipeline_tag="text-generation",
            tags=["lora", "mlx", "tunewright", *(["unproven"] if self.evidence.flaw else [])],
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
