"""The column names that people use, folded. They tell a header from a title, and an input from a target."""

import re

INPUTS = (
    *("prompt", "instruction", "question", "query", "input", "inputs", "problem", "text", "sentence"),
    *("utterance", "message", "review", "comment", "request", "user", "human", "document", "article"),
)
LABELS = ("label", "labels", "category", "intent", "class", "sentiment")
TARGETS = (
    *("completion", "output", "response", "answer", "target", "targets", "reply", "assistant", "solution"),
    *LABELS,
    *("summary", "translation", "ground_truth"),
)
CONVERSATIONS = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat")
PAIRS = {
    "chosen": "rejected",
    "chosen_messages": "rejected_messages",
    "preferred_output": "non_preferred_output",
}
METADATA = (
    *("id", "idx", "index", "uuid", "url", "source", "title", "meta", "metadata", "date", "timestamp"),
    *("language", "lang", "license", "split", "slice", "column_1", "label_source", "label_model"),
)
ROW_NUMBERS = ("id", "idx", "index", "uuid", "column_1", "unnamed:_0")
SPLITS = (
    "split",
    "set",
    "subset",
    "partition",
    "data_split",
    "dataset",
    "dataset_split",
    "split_name",
    "fold",
)
FAMILIAR = frozenset({*INPUTS, *TARGETS, *CONVERSATIONS, *PAIRS, *PAIRS.values(), "id", "system", "history"})

# A prompt that lacked one of these would be incomplete, so they are never left out unasked.
CONTEXTS = ("context", "passage", "choices", "options", "premise", "hypothesis", "schema")
TITLES = ("title", "subject", "headline", "body")
SOURCES = ("source", "src", "source_text", "title")  # the input, where nothing else is
TRANSLATIONS = ("tgt", "target_text")
SHAPES = ("entities", "sql")  # the target, where nothing else is
CALLS = ("answers", "tool_calls", "function_call")  # the target, beside tools
KEYS = ("answerkey", "answer_key", "correct_answer", "correct_option", "answer_idx")  # beside options
REPLIES = ("completion", "output", "response", "reply", "assistant")
RATED = (*REPLIES, "answer")
RATINGS = ("rating", "quality", "score", "helpfulness", "correctness")
REJECTED = ("rejected_response", "rejected_messages", "rejected")  # beside a reply that is not called chosen
REASONING = ("reasoning", "reasoning_content", "thinking", "thought", "rationale", "cot", "complex_cot")
MARKS = ("label", "desirable", "is_good", "good", "thumbs_up", "feedback", "rating", "correct", "is_correct")
SYSTEM = ("system", "system_prompt", "systeminstruction", "system_instruction")
TOOLS = ("tools", "functions", "toolconfig.tools")
MEDIA = ("images", "image", "videos", "audios")
EXTRAS = (*SYSTEM, *TOOLS, "history", *MEDIA)
HOLDERS = ("metadata", "meta", "info", "extra", "request", "body")  # of ids, among other things
REQUESTS = ("input", "request", "body", "request.body")  # where a log keeps what was sent

# The id of something that several rows can be about. Without such an ending, the column may hold a text.
SUBJECTS = "conv(?:o|ersation)?|chat|dialog(?:ue)?|session|thread|ticket|customer|client|user|account|patient"
GROUP_ID = re.compile(
    rf"(?:(?:\w+_)?(?:{SUBJECTS})|case|scenario|trace|cluster|group|doc(?:ument)?)"
    rf"(_?(?:id|uuid|guid|key|no|nr|num|number|ref|ts|email|#))|{SUBJECTS}"
)
