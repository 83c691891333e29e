"""The `harbor` task: a Harbor server runs a whole agent against a served model, and grades the result."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from openenv.core.env_server.mcp_types import CallToolAction
from openenv.core.mcp_client import MCPToolClient
from openenv.harbor.client import HarborEnv

from tunewright import (
    Chat,
    Context,
    Episode,
    Example,
    InputError,
    Reward,
    RunError,
    Score,
    Split,
    Task,
    Ungraded,
    per_episode,
)
from tunewright.base.errors import suggest
from tunewright_tasks.remote.options import ANY_REWARD, HarborOptions

log = logging.getLogger(__name__)

# Harbor still grades an agent that ran out of time. That is the model's failure, and must count.
OUT_OF_TIME = "AgentTimeoutError"
SECONDS_BETWEEN_TRIES = 1
KEPT = {"task_name", "trial_name", "reward", "rewards", "n_turns", "wall_s", "param_fixes", "exception_type"}


class RolloutClient(HarborEnv):  # type: ignore[misc]
    # HarborEnv's own `close` cannot be awaited, so every failure to connect would surface as a TypeError.
    close = MCPToolClient.close


class HarborTask(Task):
    """The tasks of one of a Harbor server's datasets, for evaluation only."""

    metric = "solved"

    def __init__(self, options: HarborOptions, context: Context) -> None:
        if context.settings.system_prompt is not None:
            raise InputError("A Harbor agent brings its own system prompt. Leave out --system-prompt-file.")
        if options.solved_at == ANY_REWARD:
            log.warning(
                "This run counts any reward above 0 as solved, as when it began. A new one needs 1.0."
            )
        self.options = options
        self.context = context
        self._slots = asyncio.Semaphore(options.sessions)
        self._threads = ThreadPoolExecutor(options.sessions)

    def examples(self, split: Split) -> Sequence[Example]:
        if split != "test":
            raise InputError("The task 'harbor' has test examples only. Use it with `eval`.")
        return self._tasks

    async def prepare(self) -> None:
        if self.context.backend().local:
            raise InputError(
                "The Harbor server calls the model itself, so it can only evaluate served models. "
                "Use it with `eval`, and add --backend endpoint -o backend.url=URL."
            )

    async def play(self, example: Example, chat: Chat) -> None:
        options = self.options
        model: Any = chat.model
        sampling = {"temperature": chat.sampling.temperature, "top_p": chat.sampling.top_p}
        arguments = {
            "split": example.row["split"],
            "task_index": example.row["index"],
            **options.model_dump(include={"harness", "sandbox", "reward_key"}),
            "llm_url": options.llm_url or model.url,
            "model": model.served_name(chat.adapter),
            "api_key": model.api_key or "",
            "purpose": "eval",
            "eval_sampling": sampling | ({"top_k": options.top_k} if options.top_k else {}),
            "agent_timeout_sec": options.agent_timeout,
            "agent_step_limit": options.step_limit,
        }
        async with self._slots:
            result = await self._roll_out(arguments)
        chat.info.update(result.model_dump(mode="json", include=KEPT))
        talks = [talk.messages for talk in result.conversations if talk.role == "agent"]
        chat.messages[:] = max(talks, key=len, default=list(chat.messages))
        graded = result.reward is not None and math.isfinite(result.reward)
        if not graded or not (result.ok or result.exception_type == OUT_OF_TIME):
            raise self._failure(result.error or "it has no reward", arguments["api_key"])

    def rewards(self) -> Sequence[Reward]:
        return [per_episode(self.verifier)]

    def verifier(self, episode: Episode) -> Score:
        """The reward that Harbor's verifier gave."""
        info = episode.info
        metrics = {"solved": info["reward"] >= self.options.solved_at, "turns": info["n_turns"]}
        return Score(info["reward"], metrics | {"out_of_time": info["exception_type"] == OUT_OF_TIME})

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _roll_out(self, arguments: dict[str, Any]) -> Any:
        """A connection for each rollout, so that a lost one costs no other."""
        deadline = time.monotonic() + self.options.timeout
        while True:
            client = RolloutClient(self.options.url, message_timeout_s=self.options.timeout)
            try:
                return await asyncio.wrap_future(self._threads.submit(client.run_rollout, **arguments))
            except Exception as error:
                # Only a refusal is tried again: after any other failure the rollout may have run.
                if "Server at capacity" not in str(error) or time.monotonic() > deadline:
                    raise self._failure(f"{type(error).__name__}: {error}", arguments["api_key"]) from None
            finally:
                with suppress(Exception):
                    await asyncio.to_thread(client.close)
            await asyncio.sleep(SECONDS_BETWEEN_TRIES)

    def _failure(self, cause: str, key: str) -> Ungraded:
        cause = cause.replace(key, "[key]") if key else cause
        return Ungraded(f"a rollout on {self.options.url} failed ({cause[:300].removesuffix(': ')})")

    @cached_property
    def _tasks(self) -> list[Example]:
        options = self.options
        with self._catalogue() as client:
            splits = {entry["name"]: entry for entry in client.splits()}
            split = options.split or next(iter(splits), "")
            if split not in splits:
                said = self._refusal(split)
                raise InputError(f"The Harbor server has no split '{split}'{said}. {suggest(split, splits)}")
            if cause := splits[split].get("error"):
                raise InputError(
                    f"The Harbor server could not load the split '{split}' ({cause}). "
                    "Fix that on the server, or pick another with the option split."
                )
            count = splits[split]["num_tasks"]
            if max(options.tasks, default=-1) >= count:
                raise InputError(f"'{split}' has {count} tasks, counted from 0. Check the option tasks.")
            tasks = client.get_task_range(split, 0, count)
        return [
            Example(
                f"{task.index}-{task.task_name}",
                [{"role": "user", "content": task.instruction}],
                row={"split": split, "index": task.index},
                cluster=f"{split} {task.index}",
                group_ids=None,  # tasks may share an instruction and differ in their files
            )
            for task in tasks
            if not options.tasks or task.index in options.tasks
        ]

    def _refusal(self, split: str) -> str:
        """The server's own words on a split, in brackets. Its HTTP routes drop them; its tools do not."""
        with suppress(Exception), RolloutClient(self.options.url, message_timeout_s=30).sync() as client:
            asked = CallToolAction(tool_name="list_tasks", arguments={"split": split})
            return f" ({client.step(asked).observation.error.message[:300]})"
        return ""

    @contextmanager
    def _catalogue(self) -> Iterator[Any]:
        client = HarborEnv(self.options.url)
        try:
            yield client
        except InputError:
            raise
        except Exception as error:
            raise RunError(
                f"The tasks at {self.options.url} could not be listed ({type(error).__name__}). "
                "Check the option url, and that a Harbor server runs there."
            ) from error
        finally:
            client.close()
