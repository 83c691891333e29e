"""Tunewright teaches a small language model one job and shows whether it worked.

Everything that programs and plugins may rely on is imported from here.
"""

from tunewright.adapters.adapter import Adapter, lora_keys, new_adapter
from tunewright.adapters.bases import base_record
from tunewright.adapters.checks import check_base, check_fit
from tunewright.adapters.mlx_format import transformers_path
from tunewright.adapters.models import ACCELERATED_MODEL, SMALL_MODEL, ModelInfo, find_model
from tunewright.adapters.store import (
    TOKENIZER_FILES,
    convert_adapter,
    find_adapter,
    load_adapter,
    save_adapter,
)
from tunewright.base.arrays import Floats
from tunewright.base.concurrency import map_bounded
from tunewright.base.episodes import (
    Demonstration,
    Episode,
    Example,
    Finish,
    Message,
    Preference,
    Score,
    Split,
    Turn,
)
from tunewright.base.errors import (
    InputError,
    OutOfMemory,
    RunError,
    TunewrightError,
    Ungraded,
    install_command,
    require,
    suggest,
)
from tunewright.base.files import atomic_folder, write_atomic, write_json
from tunewright.base.options import Options, parse_options
from tunewright.base.progress import progress_bar, stderr
from tunewright.base.seeds import derive_seed, seeded_sample
from tunewright.base.settings import Settings
from tunewright.base.terminal import print_json, printable, stdout
from tunewright.base.text import fold_answer, fold_text, split_thought
from tunewright.chat.calls import tool_call
from tunewright.chat.chat import Chat, with_system_prompt
from tunewright.chat.constraints import Choices, JsonSchema, Regex
from tunewright.chat.local import LocalModel
from tunewright.chat.model import ChatModel, ChatRequest, Completion, ContextFull, Sampling
from tunewright.chat.rows import demonstration_rows, turn_rows
from tunewright.chat.template import Template, load_template
from tunewright.chat.tools import ToolError, tool_schema
from tunewright.cli.flags import json_flag, judge_flags, model_flags, options_flag, settings_flags
from tunewright.compute.policy import (
    TRAINABLE,
    Adam,
    Array,
    ArrayOps,
    Event,
    Group,
    Loss,
    Metrics,
    Policy,
    Request,
    Row,
    State,
)
from tunewright.compute.world import RENDEZVOUS, WorkerLost, World, launched_as
from tunewright.data.examples import ExampleFile, LeftOut
from tunewright.data.layouts import find_layout
from tunewright.data.reader import read_rows, sound_rows
from tunewright.data.records import Layout, Record
from tunewright.data.rows import BadRow
from tunewright.data.splits import file_splits, split_examples, split_sources
from tunewright.data.text import read_text
from tunewright.evaluate.results import summarize_evaluation
from tunewright.evaluate.statistics import PairedTest, paired_test
from tunewright.host.backend import Backend
from tunewright.host.context import Context, default_backend
from tunewright.host.hookspecs import hookimpl
from tunewright.host.job import Job
from tunewright.host.plugin import Plugin
from tunewright.host.publisher import Publisher
from tunewright.host.registry import Registry
from tunewright.host.tracker import TrackedRun, Tracker
from tunewright.judging.client import BadReply, JudgeClient
from tunewright.judging.grader import Grader
from tunewright.judging.judge import Choice, ChoosingJudge, Judge, JudgeOptions, JudgeUnavailable, Reply
from tunewright.judging.labelling import Labelling
from tunewright.judging.rubric import Rubric, RubricOptions, load_rubric
from tunewright.judging.transcript import Transcript
from tunewright.operations.calibrate import calibrate_adapter
from tunewright.operations.episodes import rank_file, roll_out
from tunewright.operations.generate import generate_replies
from tunewright.operations.inspection.check import check_data
from tunewright.operations.inspection.convert import convert_data
from tunewright.operations.inspection.draft import draft_recipe
from tunewright.operations.keywords import inherit_settings, name_sources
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
from tunewright.play.player import Player
from tunewright.play.rewards import PairwiseReward, Reward, RewardMix, Weighted
from tunewright.play.sandbox import Limits, Program, ProgramResult, Sandbox
from tunewright.play.task import Task
from tunewright.predict.answerer import Prediction
from tunewright.run.recipe import Recipe, load_recipe
from tunewright.run.run import Run, RunResult, Stage, StageResult
from tunewright.train.checkpointer import Checkpointer
from tunewright.train.dpo import PreferenceLoss
from tunewright.train.grpo import PolicyGradient
from tunewright.train.likelihood import mean_logprob
from tunewright.train.loop import check_finite
from tunewright.train.microbatch import micro_batches
from tunewright.train.options import DpoOptions, GrpoOptions, SftOptions, TrainOptions
from tunewright.train.rollouts import Rollouts
from tunewright.train.sft import CrossEntropy
from tunewright.train.stage import StageRunner
from tunewright.train.training import Training

__all__ = [
    "ACCELERATED_MODEL", "RENDEZVOUS", "SMALL_MODEL", "TOKENIZER_FILES", "TRAINABLE", "Adam", "Adapter",
    "Array", "ArrayOps", "Backend", "BadReply", "BadRow", "Chat", "ChatModel", "ChatRequest", "Checkpointer",
    "Choice", "Choices", "ChoosingJudge", "Completion", "Context", "ContextFull", "CrossEntropy",
    "Demonstration", "DpoOptions", "Episode", "Event", "Example", "ExampleFile", "Finish", "Floats", "Grader",
    "Group", "GrpoOptions", "InputError", "Job", "JsonSchema", "Judge", "JudgeClient", "JudgeOptions",
    "JudgeUnavailable", "Labelling", "Layout", "LeftOut", "Limits", "LocalModel", "Loss", "Message",
    "Metrics", "ModelInfo", "Options", "OutOfMemory", "PairedTest", "PairwiseReward", "Player", "Plugin",
    "Policy", "PolicyGradient", "Prediction", "Predictor", "Preference", "PreferenceLoss", "Program",
    "ProgramResult", "Publisher", "Recipe", "Record", "Regex", "Registry", "Reply", "Request", "Reward",
    "RewardMix", "Rollouts", "Row", "Rubric", "RubricOptions", "Run", "RunError", "RunResult", "Sampling",
    "Sandbox", "Score", "Settings", "SftOptions", "Split", "Stage", "StageResult", "StageRunner", "State",
    "Task", "Template", "ToolError", "TrackedRun", "Tracker", "TrainOptions", "Training", "Transcript",
    "TunewrightError", "Turn", "Ungraded", "Weighted", "WorkerLost", "World", "atomic_folder", "base_record",
    "calibrate_adapter", "check_base", "check_data", "check_finite", "check_fit", "convert_adapter",
    "convert_data", "default_backend", "demonstration_rows", "derive_seed", "draft_recipe", "evaluate_models",
    "file_splits", "find_adapter", "find_layout", "find_model", "fold_answer", "fold_text",
    "generate_replies", "hookimpl", "inherit_settings", "install_command", "json_flag", "judge_flags",
    "label_file", "launched_as", "learning_curve", "list_runs", "load", "load_adapter", "load_recipe",
    "load_rubric", "load_template", "lora_keys", "map_bounded", "mean_logprob", "micro_batches",
    "model_flags", "name_sources", "new_adapter", "optimize_prompt", "options_flag", "paired_test",
    "parse_options", "per_episode", "predict_file", "print_json", "printable", "progress_bar", "rank_file",
    "read_rows", "read_text", "require", "roll_out", "run_recipe", "save_adapter", "seeded_sample",
    "settings_flags", "sound_rows", "split_examples", "split_sources", "split_thought", "stderr", "stdout",
    "suggest", "summarize_evaluation", "tool_call", "tool_schema", "train_adapter", "transformers_path",
    "turn_rows", "with_system_prompt", "write_atomic", "write_json",
]  # fmt: skip
