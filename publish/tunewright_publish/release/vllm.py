"""The command that serves an adapter with vLLM."""

import re
import shlex

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # all that --max-lora-rank accepts
# vLLM's parser for the tool calls of each family, by a pattern for the base model's name.
TOOL_PARSERS = {
    r"qwen3-coder|qwen3\.[5-9]": "qwen3_coder",
    r"qwen|smollm|hermes": "hermes",
    r"llama-?3": "llama3_json",
    r"m[ia]\w*tral": "mistral",
    r"gpt-oss": "openai",
}


def vllm_command(
    base: str | None, adapter: str, rank: int, offers_tools: bool, template: str | None = None
) -> str:
    """A shell command under which vLLM answers to the model `tuned` as the adapter did in its evaluation."""
    words = ["vllm", "serve", base or "BASE_MODEL", "--enable-lora", "--lora-modules", f"tuned={adapter}"]
    words += ["--max-lora-rank", str(next((allowed for allowed in RANKS if allowed >= rank), rank))]
    # Otherwise vLLM applies the repetition penalty and the top-k of the base model's generation config.
    words += ["--generation-config", "vllm"]
    words += ["--chat-template", template] if template else []
    if offers_tools:
        parsers = (parser for name, parser in TOOL_PARSERS.items() if re.search(name, base or "", re.I))
        words += ["--enable-auto-tool-choice", "--tool-call-parser", next(parsers, "PARSER_FOR_THIS_MODEL")]
    return shlex.join(words)
