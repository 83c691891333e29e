"""The options of the remote tasks."""

from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from tunewright import InputError, Options

ANY_REWARD = 1e-9  # runs that were stored without solved_at counted any reward above 0 as solved


class ServerOptions(Options):
    url: str
    """The server's address, such as http://localhost:8000."""

    @field_validator("url")
    @classmethod
    def _server_root(cls, url: str) -> str:
        # An InputError, since pydantic's own would repeat the URL and any password in it.
        parts = urlsplit(url.strip())
        scheme = {"ws": "http", "wss": "https"}.get(parts.scheme, parts.scheme)
        if scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise InputError("The option url is not a URL. Write it as http://localhost:8000.")
        if parts.username or parts.password or parts.query:
            raise InputError("The option url is saved with results, so it may hold no password or query.")
        return f"{scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/ws')}"


class OpenEnvOptions(ServerOptions):
    api_key_env: str | None = None
    """The environment variable that holds the server's key. No key is sent unless one is named."""
    train_seeds: PositiveInt = 1000
    """Training examples. An example is a seed for `reset`, and no two splits share one."""
    validation_seeds: PositiveInt = 100
    """The number of validation examples."""
    test_seeds: PositiveInt = 100
    """The number of test examples."""
    reset: dict[str, Any] = {}
    """Further arguments of every `reset`."""
    slices: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """Arguments of `reset` whose values the examples take in turn. Results are also given for each value."""
    instructions: str | None = None
    """The system prompt. By default the server's own, else one made from its description and schema."""
    action_field: str | None = None
    """Send each reply as this field. By default the action's only field; with several, replies are JSON."""
    action_pattern: str | None = None
    """A regular expression that finds the action in a reply. Its named groups are the action's fields."""
    observation_fields: list[str] = []
    """Show the model only these fields. By default all but the metadata."""
    max_turns: PositiveInt = 20
    """The most replies in one episode."""
    reward: Literal["sum", "last"] = "sum"
    """An episode earns the sum of its steps' rewards, or the last one."""
    invalid_action: float = -0.1
    """Added for each reply that is not a valid action."""
    observation_metrics: dict[str, str] | list[str] = {}
    """Fields of the last observation to report, or {"NAME": "FIELD"}. A condition may replace a field."""
    metric: str = "reward"
    """The headline: `reward`, one of observation_metrics, or a metric that the server reports."""
    sessions: PositiveInt = 32
    """Connections at once. It shrinks to what the server allows."""
    timeout: PositiveFloat = 60
    """Seconds to wait for a step, or for a free session."""


class HarborOptions(ServerOptions):
    split: str = ""
    """One of the server's datasets. By default its first."""
    tasks: list[NonNegativeInt] = []
    """The indexes of the tasks to run. By default all."""
    harness: str = "opencode"
    """The agent that drives the model."""
    sandbox: str = "e2b"
    """The sandbox in which the server runs the agent."""
    reward_key: str = ""
    """Which reward counts, for tasks that have several."""
    solved_at: float = 1.0
    """The lowest reward at which a task counts as solved."""
    step_limit: NonNegativeInt = 0
    """Model calls in one rollout. 0 sets no limit."""
    agent_timeout: NonNegativeFloat = 0
    """Seconds for the agent. 0 leaves each task its own limit."""
    top_k: PositiveInt | None = None
    """Sample from this many of the likeliest tokens. Temperature and top-p come from the evaluation."""
    llm_url: str | None = None
    """The model's address as the Harbor server reaches it. By default backend.url."""
    sessions: PositiveInt = 4
    """Rollouts at once. A Harbor server allows four unless MAX_CONCURRENT_ENVS says otherwise."""
    timeout: PositiveFloat = 1800
    """Seconds to wait for one rollout, sandbox set-up included."""
