"""Judge providers, and the rewards, stages and recipe that use a judge."""

from pathlib import Path

from tunewright import Plugin, hookimpl
from tunewright.judging.grader import RubricOptions
from tunewright.providers.provider import HttpOptions


@hookimpl
def register_judges() -> list[Plugin]:
    """Register the five built-in providers."""
    hosted = [
        Plugin(
            name.lower(),
            f"{__name__}.hosted:{name}Provider",
            HttpOptions,
            f"{name}'s API, with the key in {name.upper()}_API_KEY.",
            requires=(name.lower(),),
            extra=name.lower(),
        )
        for name in ("OpenAI", "Anthropic", "Groq")
    ]
    return [
        *hosted,
        Plugin(
            "openai-compatible",
            f"{__name__}.hosted:compatible_provider",
            HttpOptions,
            "A server such as Ollama, vLLM or llama.cpp, at --judge-url.",
        ),
        Plugin(
            "local",
            f"{__name__}.local:LocalJudge",
            f"{__name__}.local:LocalOptions",
            "A model on this machine, with no key and no server.",
        ),
    ]


@hookimpl
def register_rewards() -> list[Plugin]:
    """Register the rewards that ask a judge."""
    return [
        Plugin(
            "judge",
            f"{__name__}.rewards:RubricReward",
            RubricOptions,
            "A judge scores each episode from 0 to 1 against a rubric.",
        ),
        Plugin(
            "judge-rank",
            f"{__name__}.rewards:RankingReward",
            RubricOptions,
            "A judge ranks each group. In evaluation: wins against the base model, asked in both orders.",
        ),
    ]


@hookimpl
def register_recipes() -> list[Plugin]:
    """Register the recipe that learns from a judge."""
    summary = "Learn from a judge: roll out, rank, train on the best, evaluate; twice."
    return [Plugin("rlaif", Path(__file__).with_name("rlaif.toml"), summary=summary)]
