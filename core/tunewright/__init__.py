"""Tunewright teaches a small language model one job and shows whether it worked.

Programs and plugins may rely on these names, and on those of `tunewright.train`, `tunewright.compute`,
`tunewright.dataset`, `tunewright.evaluate` and `tunewright.testing`.
"""

from tunewright.adapters.store import convert_adapter, load_adapter, save_adapter
from tunewright.base.episodes import Demonstration, Episode, Example, Message, Preference, Score, Split
from tunewright.base.errors import InputError, RunError, TunewrightError, Ungraded
from tunewright.base.options import Options
from tunewright.base.seeds import derive_seed
from tunewright.base.settings import Settings
from tunewright.base.text import split_thought
from tunewright.chat.calls import tool_call
from tunewright.chat.chat import Chat
from tunewright.chat.constraints import Choices, JsonSchema, Regex
from tunewright.chat.model import ChatModel
from tunewright.chat.tools import ToolError, tool_schema
from tunewright.compute.policy import TRAINABLE, Array, ArrayOps, Group, Policy, Row
from tunewright.data.reader import read_rows
from tunewright.data.splits import file_splits
from tunewright.evaluate.statistics import paired_test
from tunewright.host.backend import Backend
from tunewright.host.context import Context
from tunewright.host.job import Job
from tunewright.host.plugin import Plugin, Publisher, hookimpl
from tunewright.host.registry import Registry
from tunewright.host.tracker import Tracker
from tunewright.judging.client import JudgeClient
from tunewright.judging.grader import Grader, load_rubric
from tunewright.operations.calibrate import calibrate_adapter
from tunewright.operations.data_files import check_data, convert_data
from tunewright.operations.distill import distill
from tunewright.operations.draft import draft_recipe
from tunewright.operations.episodes import rank_file, roll_out
from tunewright.operations.generate import generate_replies
from tunewright.operations.label import label_file
from tunewright.operations.predict import Predictor, load, predict_file
from tunewright.operations.run_list import list_runs
from tunewright.operations.runs import (
    evaluate_models,
    learning_curve,
    optimize_prompt,
    run_recipe,
    train_adapter,
)
from tunewright.play.function_reward import per_episode
from tunewright.play.rewards import Reward
from tunewright.play.sandbox import Limits, Program, ProgramResult, Sandbox
from tunewright.play.task import Task
from tunewright.providers.provider import Judge, JudgeOptions, JudgeUnavailable, Reply
from tunewright.run.run import RunResult, Stage, StageResult
from tunewright.train.options import TrainOptions
from tunewright.tuned.model import Prediction

__all__ = [
    "Array", "ArrayOps", "Backend", "Chat", "ChatModel", "Choices", "Context", "Demonstration", "Episode",
    "Example", "Grader", "Group", "InputError", "Job", "JsonSchema", "Judge", "JudgeClient", "JudgeOptions",
    "JudgeUnavailable", "Limits", "Message", "Options", "Plugin", "Policy", "Prediction", "Predictor",
    "Preference", "Program", "ProgramResult", "Publisher", "Regex", "Registry", "Reply", "Reward", "Row",
    "RunError", "RunResult", "Sandbox", "Score", "Settings", "Split", "Stage", "StageResult", "TRAINABLE",
    "Task", "ToolError", "Tracker", "TrainOptions", "TunewrightError", "Ungraded", "calibrate_adapter",
    "check_data", "convert_adapter", "convert_data", "derive_seed", "distill", "draft_recipe",
    "evaluate_models", "file_splits", "generate_replies", "hookimpl", "label_file", "learning_curve",
    "list_runs", "load", "load_adapter", "load_rubric", "optimize_prompt", "paired_test", "per_episode",
    "predict_file", "rank_file", "read_rows", "roll_out", "run_recipe", "save_adapter", "split_thought",
    "tool_call", "tool_schema", "train_adapter",
]  # fmt: skip
