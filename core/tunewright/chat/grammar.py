"""Regular expressions and JSON schemas as llguidance's matchers."""

from typing import Any

from tunewright.base.errors import InputError
from tunewright.chat.constraints import JsonSchema, Regex
from tunewright.chat.template import Template

# Models that are free to write any amount of white space can do so for ever.
JSON_DEFAULTS: Any = {"whitespace_pattern": r"[ ]?|\n[ \t]{0,16}", "json_allow_general_unicode_escapes": True}


def matcher_vocabulary(template: Template) -> Any:
    """The template's tokenizer as llguidance takes it. Building it takes about a second."""
    from llguidance.hf import from_tokenizer

    try:
        return from_tokenizer(template.tokenizer, eos_token=template.end_of_turn)
    except ValueError as error:
        raise InputError(f"This tokenizer takes no constraint ({error}). Add --constraint none.") from error


def compile_matcher(constraint: JsonSchema | Regex, vocabulary: Any) -> Any:
    """A matcher at the start of a reply. Raises InputError if the constraint cannot be compiled."""
    from llguidance import LLMatcher

    if isinstance(constraint, Regex):
        grammar = LLMatcher.grammar_from_regex(constraint.pattern)
    else:
        grammar = LLMatcher.grammar_from_json_schema(dict(constraint.schema), defaults=JSON_DEFAULTS)
    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    if matcher.is_error():
        cause = " ".join(matcher.get_error().split())[:300]
        raise InputError(f"The constraint cannot be used ({cause}). Simplify it, or drop it.")
    return matcher
