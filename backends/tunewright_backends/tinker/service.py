"""The connection to Tinker. The SDK retries some failures for ever, so every wait here has a deadline."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, Literal, TypeVar

import tinker

from tunewright import InputError, RunError
from tunewright.base.errors import suggest
from tunewright_backends.tinker import KEY_VARIABLE
from tunewright_backends.tinker.billing import Meter

T = TypeVar("T")

CONNECT_SECONDS = 60
CLOSE_SECONDS = 5


class Service:
    """One session on Tinker, opened on first use."""

    def __init__(self, timeout: float, meter: Meter) -> None:
        self.timeout = timeout
        self.meter = meter
        self._key = os.environ[KEY_VARIABLE].strip()
        # Passed on, as the SDK would otherwise keep to the first address that this process used.
        self._url = os.environ.get("TINKER_BASE_URL") or None
        self._silence: RunError | None = None
        # An HTTP library would quote a malformed key in its error.
        if not (self._key.isascii() and self._key.isprintable()) or " " in self._key:
            raise InputError(f"{KEY_VARIABLE} holds a space or a character that no key has. Copy it again.")
        if not self._key.startswith(("tml-", "eyJ")):
            raise InputError(f"{KEY_VARIABLE} is not a Tinker key, which begins with 'tml-'. Copy it again.")
        os.environ.setdefault("TINKER_TELEMETRY", "0")

    @cached_property
    def client(self) -> Any:
        """The SDK's client for training and sampling."""
        return tinker.ServiceClient(base_url=self._url, api_key=self._key)

    @cached_property
    def rest(self) -> Any:
        """The SDK's client for the list of models and for stored weights."""
        seconds = min(self.timeout, CONNECT_SECONDS)
        return self.call("connect", lambda: tinker.RestClient(base_url=self._url, api_key=self._key), seconds)

    @cached_property
    def _models(self) -> dict[str, Any]:
        offer = self.ask("list its models", self.rest.get_server_capabilities)
        return {model.model_name: model for model in offer.supported_models}

    def model(self, name: str, *needs: Literal["trainable", "sampleable"]) -> Any:
        """What Tinker says of a base model. One that it does not offer, or not for those uses, is refused."""
        if name not in self._models:
            raise InputError(
                f"Tinker has no model '{name}'. Name one with --model. {suggest(name, self._models)}"
            )
        for need in needs:
            fitting = [key for key, model in self._models.items() if getattr(model, need) is not False]
            if name not in fitting:
                raise InputError(
                    f"On Tinker, '{name}' is not {need}. Pick another --model. {suggest(name, fitting)}"
                )
        return self._models[name]

    def ask(self, purpose: str, send: Callable[[], Any]) -> Any:
        """The result of the SDK's future that `send` returns. `purpose` completes "Tinker could not"."""
        return self.call(purpose, lambda: send().result())

    def call(self, purpose: str, work: Callable[[], T], seconds: float | None = None) -> T:
        """Run blocking work under a deadline, on a thread that cannot keep the process alive."""
        if self._silence:
            raise self._silence
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        if not wait([outcome], seconds or self.timeout).done:
            raise self.give_up(purpose, seconds)
        with explained(purpose):
            return outcome.result()

    def give_up(self, purpose: str, seconds: float | None = None) -> RunError:
        """The error for a missed deadline. Later calls raise it at once, rather than wait again."""
        self._silence = RunError(
            f"Tinker did not {purpose} within {seconds or self.timeout:g} seconds. Check your connection, "
            "your Tinker balance and TINKER_BASE_URL if you set it, or raise -o backend.timeout. "
            "A run goes on from its last checkpoint with --resume."
        )
        return self._silence

    def close(self) -> None:
        """End the session. Tinker ends it by itself if this fails."""
        if client := self.__dict__.pop("client", None):
            self._silence = None
            with suppress(RunError, InputError):
                self.call("close", lambda: client.close("success").result(), CLOSE_SECONDS)


@contextmanager
def explained(purpose: str) -> Iterator[None]:
    """Turns the SDK's errors, which are of many types, into one message."""
    try:
        yield
    except tinker.AuthenticationError as error:
        raise InputError(f"Tinker refused {KEY_VARIABLE}. Make a new key in Tinker's console.") from error
    except Exception as error:
        cause = str(error).partition(" for self.request_id")[0].rstrip(".") or type(error).__name__
        raise RunError(f"Tinker could not {purpose}: {cause}.") from error
