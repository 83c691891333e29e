"""What a plugin's factory receives: the settings, and the way to every other plugin."""

import asyncio
import gc
import importlib.util
import inspect
import logging
import platform
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

from tunewright.adapters.models import find_model
from tunewright.base.errors import InputError
from tunewright.base.options import Options, parse_options
from tunewright.base.secrets import check_not_hidden
from tunewright.base.settings import Settings
from tunewright.base.user_code import is_in_file, load_from_file
from tunewright.chat.encoder import EncoderModel
from tunewright.chat.local import LocalModel
from tunewright.chat.model import ChatModel
from tunewright.chat.template import Template, TemplateDefaults, load_template
from tunewright.compute.policy import Policy
from tunewright.data.layouts import Layout
from tunewright.host.backend import Backend
from tunewright.host.plugin import Plugin
from tunewright.host.registry import Registry, task_from_file
from tunewright.judging.client import JudgeClient
from tunewright.play.function_reward import FunctionOptions, FunctionReward
from tunewright.play.rewards import Reward, Weighted, split_weight
from tunewright.play.sandbox import Sandbox, default_sandbox
from tunewright.providers.client import ProviderClient
from tunewright.providers.provider import JudgeOptions, Role

log = logging.getLogger(__name__)
T = TypeVar("T")
ClientT = TypeVar("ClientT", bound=ProviderClient)


def default_backend() -> str:
    """Return the backend to use when the user names none: mlx on Apple Silicon, otherwise torch."""
    apple_silicon = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    return "mlx" if apple_silicon and importlib.util.find_spec("mlx_lm") else "torch"


class Context:
    """Builds plugins and models from the settings, once each, and closes them. Use it in a `with` block."""

    def __init__(self, settings: Settings | None = None, registry: Registry | None = None) -> None:
        self.settings = settings or Settings()
        self.registry = registry or Registry.discover()
        self.template_defaults = TemplateDefaults()
        self.revisions: dict[str, str] = {}  # the commits of Hub models that adapters were trained on
        self._shared: dict[tuple[str, ...], Any] = {}
        self._closers: list[Callable[[], Any]] = []
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def with_settings(self, **changes: Any) -> "Context":
        """Another context, with these settings changed. It is closed with this one."""
        return self.owned(Context(self.settings.model_copy(update=changes), self.registry))

    def plugin(self, kind: str, name: str) -> Plugin:
        """The plugin of that name. A task may also be named as FILE.py:CLASS."""
        if kind == "task" and is_in_file(name):
            return self.shared(
                ("task file", name), lambda: task_from_file(self.settings.locate_in_file(name))
            )
        return self.registry.get(kind, name)

    def options(self, kind: str, name: str, values: Mapping[str, Any]) -> Options:
        """Validate `values` as the options of a plugin, or raise InputError."""
        model = self.plugin(kind, name).options_model()
        check_not_hidden({f"the {kind}'s option {key}": value for key, value in values.items()})
        return parse_options(model, values, f"Options of the {kind} '{name}'", self.settings.folder)

    def build(self, kind: str, name: str, values: Mapping[str, Any]) -> Any:
        """Make a plugin's object. If that has a `close` method, it is closed with this context."""
        return self.owned(self.plugin(kind, name).load()(self.options(kind, name, values), self))

    def owned(self, made: T) -> T:
        """Return `made`, and call its `close` method, if it has one, when this context closes."""
        if callable(close := getattr(made, "close", None)):
            self.on_close(close)
        return made

    def shared(self, key: tuple[str, ...], make: Callable[[], T]) -> T:
        """Return the object cached under `key`, calling `make` on first use."""
        if key not in self._shared:
            self._shared[key] = make()
        kept: T = self._shared[key]
        return kept

    def layouts(self) -> dict[str, type[Layout]]:
        """Return the installed layouts by name. A broken one is named in a warning and left out."""

        def load() -> dict[str, type[Layout]]:
            found = {}
            for name in self.registry.names("layout"):
                try:
                    found[name] = self.registry.get("layout", name).load()
                except InputError as error:
                    log.warning(error)
            return found

        return self.shared(("layouts",), load)

    def backend(self, name: str | None = None) -> Backend:
        """Return the named backend, by default the one that the user chose."""
        chosen = self.settings.backend or default_backend()
        name = name or chosen
        values = self.settings.section("backend") if name == chosen else {}
        backend: Backend = self.shared(("backend", name), lambda: self.build("backend", name, values))
        return backend

    def model_name(self) -> str:
        """Return the base model's Hub id or folder. If the user named none, the backend picks one."""
        model = self.settings.model
        return self.settings.locate(model) if model else self.backend().default_model()

    def is_encoder(self, model: str | None = None) -> bool:
        """Whether a model, by default the base model, is a sentence encoder."""
        named, backend = model or self.settings.model, self.backend()
        is_here = named and backend.local and not backend.hosted
        return bool(is_here and find_model(self.pinned_model(model)).is_encoder)

    def pinned_model(self, model: str | None = None) -> str:
        """The model's name, with the revision that an adapter was trained on, if the Hub still has that."""
        name = model or self.model_name()
        if revision := self.revisions.get(name):
            try:
                return find_model(f"{name}@{revision}").pinned
            except InputError:
                del self.revisions[name]  # the check of its weights decides whether the newest will do
        return name

    def template(self, model: str | None = None) -> Template:
        """The model's tokenizer and chat template. Loads no weights."""
        name = model or self.model_name()
        if self.is_encoder(model):
            raise InputError(
                f"'{name}' is an encoder, and this needs a language model. Name one with --model."
            )
        is_base = self.settings.model is None or name == self.model_name()
        defaults, settings, name = self.template_defaults, self.settings, self.pinned_model(name)
        return self.shared(("template", name), lambda: defaults.apply(load_template(name), settings, is_base))

    def load_model(self, model: str | None = None, backend: str | None = None) -> ChatModel:
        """A model to talk to: by default the run's base model on the run's backend."""
        name = model or self.model_name()
        source = self.backend(backend)

        def load() -> ChatModel:
            if (
                source.local
                and not source.hosted
                and find_model(pinned := self.pinned_model(name)).is_encoder
            ):
                return EncoderModel(pinned, source.load_encoder(pinned))
            template = self.template(name) if source.local else None
            pinned = self.pinned_model(name) if source.local and not source.hosted else name
            loaded = source.load(pinned)
            if isinstance(loaded, Policy):
                return LocalModel(
                    pinned, loaded, template or self.template(name), self.settings.template_overrides()
                )
            return loaded

        return self.shared(("model", name, str(id(source))), load)

    def unload_model(self, model: str) -> None:
        """Release a loaded model, so that its memory can be reused."""
        self._shared = {key: kept for key, kept in self._shared.items() if key[:2] != ("model", model)}
        gc.collect()

    def judge(self, spec: str | None = None) -> JudgeClient:
        """The judge named PROVIDER:MODEL, by default the one that the user chose."""
        name = spec or self.settings.judge
        if name is None:
            raise InputError("This needs a judge. Name one with --judge PROVIDER:MODEL.")
        role, values = Role("judge", self.settings.judge_url), self.settings.section("judge")
        return self.shared(("judge", name), lambda: self.provider(JudgeClient, name, role, values))

    def provider(self, kind: type[ClientT], spec: str, role: Role, values: Mapping[str, Any]) -> ClientT:
        """A client of the model PROVIDER:MODEL, with the options `values`. Its key is checked now."""
        provider, _, model = spec.partition(":")
        plugin = self.registry.get("judge", provider)
        if not model.strip():
            raise InputError(f"The {role.name} '{spec}' names no model. Write it as {provider}:MODEL.")
        check_not_hidden({f"--{role.name}-url": role.url})
        declared: Any = plugin.options_model()
        if not issubclass(declared, JudgeOptions):
            bases = (JudgeOptions,) if issubclass(JudgeOptions, declared) else (declared, JudgeOptions)
            declared = type(declared.__name__, bases, {"__module__": declared.__module__})
        values, where = {**values, "model": model, "role": role}, f"Options of the {role.name} '{provider}'"
        options = parse_options(declared, values, where, self.settings.folder)
        client = kind(spec, self.owned(plugin.load()(options, self)), options)
        self.on_close(client.report)
        return client

    def sandbox(self, name: str | None = None) -> Sandbox:
        """The named sandbox, by default this platform's own."""
        chosen, values = name or default_sandbox(), self.settings.section("sandbox")
        sandbox: Sandbox = self.shared(("sandbox", chosen), lambda: self.build("sandbox", chosen, values))
        return sandbox

    def reward(self, spec: str, defaults: Callable[[str], Mapping[str, Any]] | None = None) -> Weighted:
        """Build the reward that NAME[@WEIGHT] or FILE.py:FUNCTION[@WEIGHT] describes.

        `defaults` gives the options of a named reward that hold unless the user sets them.
        """
        name, weight = split_weight(spec)
        if is_in_file(name):
            return Weighted(name.rpartition(":")[2], self._function_reward(name), weight)
        values = {**(defaults(name) if defaults else {}), **self.settings.section(f"reward.{name}")}
        reward: Reward = self.build("reward", name, values)
        return Weighted(name, reward, weight)

    def _function_reward(self, spec: str) -> FunctionReward:
        file, _, name = spec.rpartition(":")
        function = self.registry.functions.get(spec) or load_from_file(
            Path(self.settings.locate(file)), name, "reward", "function"
        )
        values = self.settings.section(f"reward.{name}")
        options = parse_options(FunctionOptions, values, f"Options of the reward '{name}'")
        return FunctionReward(
            function.function if isinstance(function, FunctionReward) else function, options
        )

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine and return its result. All calls share one event loop, as HTTP clients need."""
        return _outside_running_loop(lambda: self._runner.run(work))

    def on_close(self, close: Callable[[], Any]) -> None:
        """Call `close`, plain or async, when this context closes."""
        self._closers.append(close)

    def close(self) -> None:
        """Close everything that this context has built, newest first."""
        while self._closers:
            try:
                if inspect.iscoroutine(result := self._closers.pop()()):
                    self.wait(result)
            except Exception as error:
                log.warning(f"A plugin failed to close: {type(error).__name__}: {error}")
        self._shared.clear()
        _outside_running_loop(self._runner.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _outside_running_loop(call: Callable[[], T]) -> T:
    """Call a function in a thread that has no running event loop.

    A notebook's thread already runs a loop, and a thread can run only one.
    """
    try:
        asyncio.get_running_loop()
        busy = True
    except RuntimeError:
        busy = False
    if not busy:
        return call()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()
