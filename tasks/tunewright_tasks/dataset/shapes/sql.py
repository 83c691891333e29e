"""The shape `sql`: a query, which is right if it has its target's parsed form or gives its target's rows."""

import logging
import re
import sqlite3
import time
from collections import Counter
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from tunewright import Context, InputError, Options, Score
from tunewright.base.text import split_thought
from tunewright.dataset import Match, Shape, Targets
from tunewright_tasks.dataset.answers import mostly

# sqlglot warns of each statement that it does not know, and a model writes many.
logging.getLogger("sqlglot").setLevel(logging.ERROR)

CODE_BLOCK = re.compile(r"```(?:\w*[ \t]*\n)?(.*?)```", re.DOTALL)  # also amid prose, or on one line
STATEMENT = re.compile(
    r"""(?:\s|\(|--.*\n)*(?:select\b|with\s+(?:recursive\s+)?\S+\s*(?:as\b|\()|insert\s+(?:or\s+\w+\s+)?into\b
    |update\s+\S+\s+(?:\w+\s+){0,2}set\b|delete\s+from\b|(?:create|drop|alter)\s+(?:\w+\s+){0,2}(?:table|view|index)\b)""",
    re.IGNORECASE | re.VERBOSE,
)
SIGNS = re.compile(r"[*=(<>;_]|\bFROM\b|^select \w+(?:, ?\w+)* from \w+$")  # which "Select a plan" lacks
TOKEN = re.compile(r"""'(?:[^']|'')*'|"[^"]*"|\w+|[^\s;]""")
DIALECTS = ("sqlite", "postgres", "mysql", "tsql", "bigquery")
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
LONGEST_QUERY = 20_000  # characters
LONGEST_VALUE, LARGEST_RESULT = 1_000_000, 200_000_000  # bytes
Rows = list[tuple[Any, ...]]


class SqlOptions(Options):
    database: Path | None = None
    """An SQLite file, on which both queries run. It is never changed."""
    timeout: PositiveFloat = 5
    """The CPU seconds that a query may take. A reply that needs more is wrong."""
    max_rows: PositiveInt = 100_000
    """The most rows that a query may give."""


def _query(reply: Any) -> str:
    text = split_thought(str(reply))[1]
    if fenced := CODE_BLOCK.search(text):
        return fenced[1].strip()
    introduction, _, rest = text.strip().partition(":\n")
    return (rest if STATEMENT.match(rest) and not STATEMENT.match(introduction) else text).strip()


@lru_cache(4096)
def _parsed(query: str) -> Any:
    """The query's tree in a normal form, or None if it is not one statement in any of the usual dialects."""
    import sqlglot
    from sqlglot import exp

    for dialect in DIALECTS if len(query) <= LONGEST_QUERY and STATEMENT.match(query) else ():
        with suppress(Exception):  # it raises more than its own errors at odd input
            [tree] = [each for each in sqlglot.parse(query, dialect) if each and each.key != "semicolon"]
            if not isinstance(tree, exp.Command):
                return _normalized(tree)
    return None


def _normalized(tree: Any) -> Any:
    """Without what changes no result: names' case, tables' aliases, brackets, and the order of conditions."""
    from sqlglot import exp

    for name in tree.find_all(exp.Identifier):
        # SQLite reads a word in double quotes as a string, if no column has that name.
        is_value = name.quoted and isinstance(compared := name.parent.parent, exp.Predicate)
        if is_value and not name.parent.table and name.parent is not compared.this:
            name.parent.replace(exp.Literal.string(name.this))
        else:
            name.set("this", name.this.lower())
            name.set("quoted", False)
    tables = list(tree.find_all(exp.Table))
    names, aliases = Counter(t.name for t in tables), Counter(t.alias_or_name for t in tables)
    renamed = {t.alias_or_name: t for t in tables if names[t.name] == aliases[t.alias_or_name] == 1}
    for column in tree.find_all(exp.Column):
        if table := renamed.get(column.table):
            column.set("table", exp.to_identifier(table.name) if tables[1:] else None)
    for table in renamed.values():
        table.set("alias", None)
    for node in reversed(list(tree.walk())):
        if isinstance(node, exp.Paren):
            node.replace(node.this)
        elif isinstance(node, exp.Ordered) and not node.args.get("desc"):
            node.set("desc", None)
        elif isinstance(node, exp.Join) and node.kind in ("INNER", "OUTER"):
            node.set("kind", None)
        elif isinstance(node.parent, exp.Update | exp.OnConflict):
            continue  # SET a = b is no comparison, so its sides keep their order
        elif isinstance(node, exp.And | exp.Or | exp.EQ | exp.NEQ):
            sides = node.flatten() if isinstance(node, exp.Connector) else (node.this, node.expression)
            *others, last = sorted(sides, key=lambda side: side.sql())
            first = others[0]
            for other in others[1:]:
                first = type(node)(this=first, expression=other)
            node.set("this", first)
            node.set("expression", last)
    return tree


def _same_form(reply: str, target: str) -> bool:
    """Queries that cannot be parsed must have the same tokens."""
    if (due := _parsed(target)) is not None:
        return bool(_parsed(reply) == due)
    ours, theirs = ([t if t[0] in "'\"" else t.lower() for t in TOKEN.findall(q)] for q in (reply, target))
    return ours == theirs


class Sql(Shape):
    name, precedence = "sql", 55
    waits = True

    def __init__(self, options: SqlOptions, context: Context) -> None:
        super().__init__(options, context)
        self._target_rows = lru_cache(64)(self._run)
        try:
            if options.database:
                self._run("SELECT count(*) FROM sqlite_master")
        except sqlite3.Error as error:
            raise InputError(
                f"-o database: {options.database} cannot be read ({error}). Name an SQLite file."
            ) from None

    @classmethod
    def recognize(cls, targets: Targets) -> Match | None:
        queries = [
            bool(STATEMENT.match(query) and SIGNS.search(query)) for query in map(_query, targets.values)
        ]
        # Some files answer a question that no query fits with a few words.
        return Match("they are SQL statements") if mostly(queries, 0.7) else None

    def value(self, reply: str, prompt: str = "") -> str | None:
        return _query(reply) or None

    def fits(self, reply: str) -> bool:
        return _parsed(_query(reply)) is not None

    def grade_text(self, reply: str, target: str) -> Score:
        reply, target = _query(reply), _query(target)
        right, valid, due = _same_form(reply, target), self.fits(reply), _parsed(target)
        feedback = f"The right query is: {target}"
        changes = due.key in ("insert", "update", "delete", "create", "drop", "alter") if due else False
        if self.options.database and STATEMENT.match(target) and not changes:
            try:
                expected = self._target_rows(target)
            except sqlite3.Error as error:
                return Score(error=f"its target fails on the database: {error}")
            try:
                rows, valid = expected if reply == target else self._run(reply), True
                ordered = due and due.args.get("order")
                # Any query that finds nothing would match a target that does.
                found = any(cell for row in expected for cell in row) or len(expected) > 1
                right = right or (
                    found and (rows == expected if ordered else Counter(rows) == Counter(expected))
                )
            except sqlite3.Error as error:
                right, valid, feedback = False, False, f"The query failed: {error}. {feedback}"
        return Score(right, {"accuracy": right, "valid_sql": valid}, "" if right else feedback)

    def _run(self, query: str) -> Rows:
        """The rows of a query that only reads, within the limits. Raises sqlite3.Error."""
        options, rows, size = self.options, [], 0
        deadline = time.thread_time() + options.timeout
        with closing(sqlite3.connect(f"{options.database.as_uri()}?mode=ro", uri=True)) as database:
            database.text_factory = lambda text: text.decode(errors="replace")
            database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, LONGEST_VALUE)
            database.set_authorizer(lambda action, *_: sqlite3.SQLITE_DENY * (action not in READING))
            database.set_progress_handler(lambda: time.thread_time() > deadline, 1000)
            for row in database.execute(query.encode(errors="replace").decode()):
                # Sums of the same numbers in another order differ in their last digits.
                rows.append(tuple(float(f"{cell:.10g}") if isinstance(cell, float) else cell for cell in row))
                size += sum(len(cell) if isinstance(cell, str | bytes) else 8 for cell in row)
                if len(rows) > options.max_rows or size > LARGEST_RESULT:
                    raise sqlite3.DataError(f"it gives over {options.max_rows:,} rows, or too much text")
        return rows
