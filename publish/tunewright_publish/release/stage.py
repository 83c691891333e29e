"""The `publish` stage, which is also what the command runs."""

import logging
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt

from tunewright import Context, InputError, Message, Options, Publisher, StageResult, load_adapter
from tunewright.base.files import private_outputs
from tunewright.base.terminal import quietly
from tunewright.chat.calls import Tools
from tunewright.chat.chat import with_system_prompt
from tunewright.chat.openai import normalize_tools
from tunewright.data.rows import BadRow
from tunewright.run.run import Run
from tunewright.tuned.model import TunedModel
from tunewright_publish.privacy import shareable
from tunewright_publish.release.bundle import CARD, write_bundle
from tunewright_publish.release.card import GAP, Card, base_of
from tunewright_publish.release.evidence import find_evidence
from tunewright_publish.release.publishers import check_repo_id

log = logging.getLogger(__name__)

TOOLS_SOUGHT = 40  # examples that are searched for tools, which vLLM must be told of


class PublishOptions(Options):
    repo: str = Field(min_length=1)
    """USER/NAME on the Hub, or a path for the `folder` publisher."""
    publisher: str = "hub"
    """The publisher that sends the files: `hub`, `folder` or one from a plugin."""
    public: bool = False
    """Make the repository public."""
    dry_run: bool = False
    """Build and check the files, and send nothing."""
    allow_unproven: bool = False
    """Publish with no evaluation, a stale one or the conclusion `worse`. The card says so."""
    evidence: Path | None = None
    """A folder from `eval --out`. By default the newest full evaluation that the run holds."""
    examples: NonNegativeInt = 0
    """Show this many training rows on the card. By default none of your rows is published."""
    include_values: bool = False
    """Also publish values from your rows: those that the schema lists, and the names of slices."""
    include_vectors: bool = False
    """Also publish an encoder's vectors of your rows. Much of a row's text can be recovered from them."""
    allow_personal_data: bool = False
    """Publish a prompt, a label or a value that looks like personal data, such as an email address."""
    base_model: str | None = None
    """The Hub id of a base model that was used from a folder."""
    license: str | None = None
    """The licence that the model card names. By default the base model's."""


class PublishStage:
    def __init__(self, options: PublishOptions, context: Context) -> None:
        self.options = options
        self.context = context
        values = context.settings.section("publisher")
        self.publisher: Publisher = context.build("publisher", options.publisher, values)
        for name in (options.repo if options.publisher == "hub" else None, options.base_model):
            if name is not None:
                check_repo_id(name)

    def check(self, run: Run, name: str) -> None:
        stages = [stage for stage in run.record.stages if stage.status != "skipped"]
        earlier = stages[: [stage.name for stage in stages].index(name)]
        trained = [i for i, stage in enumerate(earlier) if stage.name in run.planned_adapters()]
        if not trained:
            raise InputError(f"No stage before '{name}' trains an adapter, so there is nothing to publish.")
        evaluated = any(stage.kind == "eval" for stage in earlier[trained[-1] :])
        if not (evaluated or self.options.allow_unproven):
            raise InputError(
                f"Nothing evaluates the adapter that '{name}' would publish. "
                "Put an `eval` stage before it, or set allow_unproven = true."
            )
        if not self.options.dry_run:
            self.publisher.check(self.options.repo, public=self.options.public)

    def run(self, run: Run, name: str) -> StageResult:
        result = self.publish(str(run.folder))
        log.info(f"Published at {result['url']}" if result["url"] else "Dry run: nothing was published.")
        return StageResult(details={key: result[key] for key in ("url", "dry_run", "evidence")})

    @private_outputs(False)
    def publish(self, source: str) -> dict[str, Any]:
        options = self.options
        adapter = load_adapter(source)
        evidence = find_evidence(adapter, source, options.evidence, options.include_values)
        if evidence.flaw and not options.allow_unproven:
            raise InputError(
                f"The adapter is unproven: {evidence.flaw}. {evidence.remedy}, or publish it with "
                "--allow-unproven, and its card will say so."
            )
        if caveat := evidence.without_constraint:
            log.warning(caveat)
        name = options.repo if options.publisher == "hub" else Path(options.repo).resolve().name
        base = base_of(adapter, options.base_model, options.license)
        with TunedModel.open(source, registry=self.context.registry) as tuned, quietly():
            rows = tuned.examples("train", options.examples or TOOLS_SOUGHT)
            messages = with_system_prompt(_frame(tuned), evidence.entry.get("system_prompt"))
            # Where each row has its own tools, a gap stands for them.
            given = adapter.record.tools or [{"name": GAP}] * any(row.tools for row in rows)
            tools: Tools = normalize_tools(given)
            if offers_tools := bool(tools):
                messages, tools = tuned.context.template().dialect.fit_tools(messages, tools)
        shown = [row for row in rows[: options.examples] if row.messages and row.target is not None]
        shared = shareable(adapter, base.name, options.include_values, options.include_vectors)
        card = Card(
            name,
            shared,
            base,
            evidence,
            messages,
            shared.record.constraint != adapter.record.constraint,
            offers_tools,
            tools,
            [(row.messages[-1]["content"], row.target) for row in shown],
        )
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "bundle")
            write_bundle(folder, source, adapter, card, options.allow_personal_data)
            files = sorted(path for path in folder.rglob("*") if path.is_file())
            listed = [{"path": p.relative_to(folder).as_posix(), "bytes": p.stat().st_size} for p in files]
            text = (folder / CARD).read_text(encoding="utf-8")
            if not options.dry_run:
                url = self.publisher.publish(folder, options.repo, public=options.public)
        return {
            "url": None if options.dry_run else url,
            "dry_run": options.dry_run,
            "public": options.public,
            "evidence": evidence.status,
            "adapter_hash": adapter.digest(),
            "files": listed,
            "card": text,
        }


def _frame(tuned: TunedModel) -> list[Message]:
    """The adapter's prompt with a gap for each input. It comes from the task, and from no row."""
    columns = (tuned.record.inputs or {}).get("inputs", ())
    for item in [*[dict.fromkeys(columns, GAP)] * (len(columns) > 1), GAP]:
        with suppress(BadRow, InputError):
            return tuned.messages(tuned.pose(item))
    return with_system_prompt([{"role": "user", "content": GAP}], tuned.system_prompt)
