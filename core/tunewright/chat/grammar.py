"""Regular expressions and JSON schemas as llguidance's matchers."""

import re
from collections.abc import Mapping
from typing import Any

from tunewright.base.errors import InputError, Ungraded
from tunewright.chat.constraints import JsonSchema, Regex
from tunewright.chat.control import BREAK
from tunewright.chat.template import Template

JSON_DEFAULTS: Any = {
    # Models that are free to write any amount of white space can do so for ever.
    "whitespace_pattern": r"[ ]?|\n[ \t]{0,16}",
    "json_allow_general_unicode_escapes": True,
    "coerce_one_of": True,
}
KNOWN_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# Formats that llguidance lacks, and that Pydantic checks when it reads the reply.
UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
FORMAT_PATTERNS = {f"uuid{version}": UUID.replace("VERSION", version) for version in "12345678"}
FORMAT_PATTERNS["base64"] = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
# Pydantic's pattern for a Decimal looks ahead, only to rule out a text without digits.
PYDANTIC_DECIMAL, DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)$"
MOST_FIELDS_TRIED = 200
LOOK_AROUND = re.compile(r"\(\?<?[=!]")


class ConstraintFailed(Ungraded, InputError):
    """Raised for the one reply whose matcher broke down midway. The constraint is at fault, not the model."""


def matcher_vocabulary(template: Template) -> Any:
    """The template's tokenizer as llguidance takes it. Building it takes about a second."""
    from llguidance import LLTokenizer, TokenizerWrapper
    from llguidance.hf import from_tokenizer

    try:
        vocabulary = from_tokenizer(template.tokenizer, eos_token=template.end_of_turn)
    except ValueError as error:
        raise InputError(f"This tokenizer takes no constraint ({error}). Add --constraint none.") from error
    # llguidance takes every added token in angle brackets for a control token, which matches no text.
    text_tokens = {
        token: added.content.encode()
        for token, added in template.tokenizer.added_tokens_decoder.items()
        if vocabulary.is_special_token(token) and BREAK not in template.control.escape(added.content)
    }
    if not text_tokens:
        return vocabulary
    return LLTokenizer(TokenizerWrapper(_WithTextTokens(vocabulary, text_tokens)))


class _WithTextTokens:
    """A vocabulary in which tokens such as `<think>` match their text, as SFT teaches them."""

    def __init__(self, vocabulary: Any, text_tokens: dict[int, bytes]) -> None:
        every = range(vocabulary.vocab_size)
        self.vocabulary = vocabulary
        self.eos_token_id, self.bos_token_id = vocabulary.eos_token, None
        self.tokens = [text_tokens.get(token) or vocabulary.decode_bytes([token]) for token in every]
        self.special_token_ids = [t for t in every if vocabulary.is_special_token(t) and t not in text_tokens]

    def __call__(self, text: bytes) -> list[int]:
        return list(self.vocabulary.tokenize_bytes(text))


def compile_matcher(constraint: JsonSchema | Regex, vocabulary: Any) -> Any:
    """A matcher at the start of a reply. Raises InputError if the constraint cannot be compiled."""
    from llguidance import LLMatcher

    if isinstance(constraint, Regex):
        return grammar_matcher(LLMatcher.grammar_from_regex(constraint.pattern), vocabulary)
    return grammar_matcher(schema_grammar(constraint), vocabulary, constraint)


def schema_grammar(schema: JsonSchema) -> str:
    from llguidance import LLMatcher

    return str(LLMatcher.grammar_from_json_schema(supported(schema), defaults=JSON_DEFAULTS))


def supported(schema: JsonSchema) -> dict[str, Any]:
    """The schema in keywords that llguidance knows."""
    return dict(schema.rewritten(_supported).schema)


def unsupported(schema: Mapping[str, Any]) -> str:
    """Why llguidance cannot follow a schema. Empty if it can."""
    from llguidance import LLMatcher

    return " ".join(LLMatcher.validate_grammar(schema_grammar(JsonSchema(schema))).split())[:200]


def grammar_matcher(grammar: str, vocabulary: Any, schema: JsonSchema | None = None) -> Any:
    from llguidance import LLMatcher

    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    if not matcher.is_error():
        return matcher
    cause, remedy = matcher_error(matcher), "Simplify it"
    if "uniqueItems" in matcher.get_error():
        remedy = "Use a list in place of the set"
    elif "look-around" in matcher.get_error():
        cause, remedy = "its pattern looks ahead or behind", "Write the pattern without (?= and (?!"
    field = schema and _faulty_field(schema)
    what = f"The field '{field}' of the schema" if field else "The constraint"
    raise InputError(f"{what} cannot be used ({cause}). {remedy}, or drop it.")


def _faulty_field(schema: JsonSchema) -> str | None:
    """The innermost property that does not compile alone. llguidance names only the keyword."""
    fields: list[tuple[str, Any]] = []

    def without_references(node: dict[str, Any]) -> dict[str, Any]:
        fields.extend(named.items() if isinstance(named := node.get("properties"), dict) else ())
        return {key: value for key, value in node.items() if key != "$ref"}

    schema.rewritten(without_references)
    tried = fields[:MOST_FIELDS_TRIED]
    return next((name for name, part in tried if isinstance(part, dict) and unsupported(part)), None)


def matcher_error(matcher: Any) -> str:
    """Why a matcher failed, without the dump of its state, which holds the reply. Empty if it has not."""
    return " ".join(matcher.get_error().partition("<state>")[0].split())[:300]


def _supported(schema: dict[str, Any]) -> dict[str, Any]:
    """One level of a schema, with what Pydantic and zod write put in keywords that llguidance knows."""
    if schema.get("format") in KNOWN_FORMATS:
        if LOOK_AROUND.search(str(schema.get("pattern"))):  # zod spells the format out once more
            del schema["pattern"]
    elif pattern := FORMAT_PATTERNS.get(str(schema.pop("format", None))):
        schema.setdefault("pattern", pattern)
    if schema.get("pattern") == PYDANTIC_DECIMAL:
        schema["pattern"] = DECIMAL
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if isinstance(names := schema.get("propertyNames"), dict):
        rules = {key: rule for key, rule in names.items() if key not in ("type", "title", "description")}
        value = schema.get("additionalProperties", True)
        if not rules:
            del schema["propertyNames"]
        elif list(rules) in (["enum"], ["pattern"]) and not {"properties", "patternProperties"} & set(schema):
            del schema["propertyNames"]
            keyword = "properties" if "enum" in rules else "patternProperties"
            keys = rules["enum"] if "enum" in rules else [rules["pattern"]]
            schema |= {keyword: dict.fromkeys(keys, value), "additionalProperties": False}
    return schema
