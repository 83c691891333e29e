"""The one way from a function's keywords, or a command's flags, to `Settings`."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tunewright.adapters.store import find_adapter, read_adapter_record
from tunewright.base.errors import InputError, suggest
from tunewright.base.options import Options, OptionsT, parse_options
from tunewright.base.settings import Settings
from tunewright.base.text import as_text
from tunewright.base.user_code import is_in_file
from tunewright.host.context import Context
from tunewright.host.registry import Registry, task_from_file
from tunewright.records.trust import distrusted
from tunewright.tuned.settings import trained_settings

log = logging.getLogger(__name__)
Source = str | os.PathLike[str]
Sources = Mapping[str, Source] | Sequence[Source] | Source
JUDGE_REWARDS = ("judge-rank", "judge")


def passed_on(arguments: Mapping[str, Any], *own: str) -> dict[str, Any]:
    """Of a function's `locals()` as it starts, the keywords that are not its `own`, with those in `more`."""
    named = {key: value for key, value in arguments.items() if key not in (*own, "more", "registry")}
    return {key: value for key, value in (named | arguments["more"]).items() if value is not None}


def read_keywords(
    values: Mapping[str, Any],
    registry: Registry | None = None,
    adapter: str | Path | None = None,
    *,
    keep_prompt: bool = True,
    judge_grades: bool = False,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords that were given, as settings and as the operation's own options.

    Settings that were not given come from the record of `adapter`, unless that is a name on a server.
    """
    given = {
        k: str(v) if isinstance(v, os.PathLike) else v
        for k, v in values.items()
        if v not in (None, (), [], {})
    }
    if isinstance(files := given.get("data"), list | tuple):
        given["data"], *given["more_data"] = map(str, [*files, *given.get("more_data", ())])
    settings = typed = {key: given.pop(key) for key in list(given) if key in Settings.model_fields}
    if not (adapter or judge_grades):
        return settings, given
    registry = registry or Registry.discover()
    if adapter and ("backend" not in typed or registry.get("backend", typed["backend"]).load().local):
        settings = trained_settings(adapter, typed, keep_prompt)
        _say_what_is_distrusted(adapter, typed)
    return graded_by_judge(settings, typed, registry) if judge_grades else settings, given


def _say_what_is_distrusted(adapter: str | Path, typed: Mapping[str, Any]) -> None:
    refused = distrusted(folder := find_adapter(adapter), read_adapter_record(folder))
    replaced = {*typed, *(f"-o {key}" for key in typed.get("options", ()))}
    flags = {"task": "--task", "rewards": "--reward", "judge": "--judge", "judge_url": "--judge-url"}
    if left := [f"{flags.get(key, key)} {as_text(refused[key])}" for key in refused if key not in replaced]:
        log.warning(
            f"You did not train {adapter} here, so the code and addresses that it names are not used. "
            f"If you trust them, give them yourself: {', '.join(left)}."
        )


def parse_keywords(
    values: Mapping[str, Any],
    own: type[OptionsT],
    where: str,
    registry: Registry | None = None,
    adapter: str | Path | None = None,
) -> tuple[Settings, OptionsT]:
    """As `read_keywords`, and validated. `own` is the class of the operation's own options."""
    settings, rest = read_keywords(values, registry, adapter)
    for key in rest.keys() - own.model_fields.keys():
        known = [*own.model_fields, *Settings.model_fields]
        raise InputError(f"{where}: unknown key '{key}'. {suggest(key, known)}")
    return parse_options(Settings, settings, where), parse_options(own, rest, where)


def whole_file(values: dict[str, Any], where: str) -> str | Path | None:
    """Take `data` out of the keywords of an operation that uses every row of one file."""
    data: str | Path | list[Any] | None = values.pop("data", None)
    if isinstance(data, list | tuple):
        if len(data) > 1:
            raise InputError(f"{where} takes one --data. Join the rows in one file.")
        data = next(iter(data), None)
    return data


def open_context(values: Mapping[str, Any], where: str, registry: Registry | None) -> Context:
    """The context of an operation whose keywords are all settings."""
    return Context(parse_keywords(values, Options, where, registry)[0], registry)


def judge_settings(values: Mapping[str, Any], own: type[OptionsT], where: str) -> tuple[Settings, OptionsT]:
    """As `parse_keywords`, for operations that need a judge and no task."""
    settings, options = parse_keywords(values, own, where)
    if settings.task is None and (stray := next(iter(settings.task_options()), None)):
        raise InputError(f"-o {stray}: {where} has no such option. Did you mean judge.{stray}?")
    return settings, options


def graded_by_judge(settings: dict[str, Any], given: Mapping[str, Any], registry: Registry) -> dict[str, Any]:
    """`settings`, with the judge as their reward if the user named a judge that nothing else would ask.

    `given` is what the user typed, and `settings` also holds what was inherited from an adapter.
    """
    if "judge" not in given or "rewards" in given:
        return settings
    if any(spec.partition("@")[0] in JUDGE_REWARDS for spec in settings.get("rewards", ())):
        return settings
    if task := settings.get("task"):
        plugin = task_from_file(task) if is_in_file(task) else registry.get("task", task)
        if getattr(plugin.load(), "uses_judge", False):
            return settings
    log.info(f"The judge grades the episodes, as the reward {JUDGE_REWARDS[0]}.")
    options = {k: v for k, v in settings.get("options", {}).items() if not k.startswith("reward.")}
    return settings | {"rewards": [JUDGE_REWARDS[0]], "options": options | given.get("options", {})}


def name_sources(sources: Sources) -> dict[str, str]:
    """Read [NAME=]SOURCE arguments. Without a name, a source is called after its folder."""
    if isinstance(sources, Mapping):
        return {name: str(source) for name, source in sources.items()}
    named: dict[str, str] = {}
    for argument in map(str, [sources] if isinstance(sources, str | os.PathLike) else sources):
        name, equals, source = argument.partition("=")
        if not equals or Path(argument).exists():
            path = Path(argument).resolve()
            name, source = (path.parent if path.name == "adapter" else path).name, argument
        if name in named:
            raise InputError(f"Two models are called '{name}'. Name them apart, as NAME=PATH.")
        named[name] = source
    return named
