"""Each family's reference solver against a brute force written from the statement alone."""

import random
import sys
from functools import cache
from itertools import count, product, takewhile
from math import factorial

import pytest

from tests.programs import SANDBOX, need
from tunewright import Context, Limits
from tunewright_tasks.euler.checker import Checker
from tunewright_tasks.euler.problems import FAMILIES, HELD_OUT, Variant, generate

# The families that are written out, and compositions that hold each part between them.
EVERY_PART = [name for name in FAMILIES if "-" not in name or name in HELD_OUT]


def total(v, numbers):
    power = {"number": 0, "sum": 1, "sum of the squares": 2}[v.get("total", "sum")]
    wanted = {"even": {0}, "odd": {1}, None: {0, 1}}[v.get("parity")]
    return sum(x**power for x in numbers if x % 2 in wanted)


def factors(n):
    return {d for d in range(2, n + 1) if n % d == 0}


def digits(n, base):
    return [*digits(n // base, base), n % base] if n else []


def multiples(n, v):
    of_a, of_b = (set(range(v[name], n, v[name])) for name in "ab")
    return total(v, of_a | of_b if v["join"] == "or by" else of_a - of_b)


def fibonacci(n, v):
    terms = [v["a"], v["b"]]
    for _ in range(100):
        terms.append(sum(terms[-2:]))
    return total(v, [term for term in terms if term < n])


def digit_sums(n, v):
    power = 2 if "squared" in v["digits"] else 1
    return total(v, [i for i in range(1, n) if sum(d**power for d in digits(i, 10)) % v["b"] == v["a"]])


def primes(n, v):
    return total(v, [i for i in range(v["a"], n, v["b"]) if len(factors(i)) == 1])


def collatz(n, v):
    def chain(x):
        return [] if x == 1 else [x, *chain(x // 2 if x % 2 == 0 else 3 * x + 1)]

    return total(v, chain(v["a"] * n + v["b"]))


def square_sums(n, v):
    numbers = range(v["a"], v["a"] + n * v["b"], v["b"])
    on_diagonal = 2 if v["sign"] == "plus" else 0
    return sum(x * y * (on_diagonal if x == y else 1) for x, y in product(numbers, numbers))


def divisors(n, v):
    return total(v, {1} | factors(v["a"] * n + v["b"]))


def coins(n, v):
    worth = [v["a"], v["b"], *([2] if "2" in v["coins"] else [])]
    return sum(sum(paid) <= n for paid in product(*(range(0, n + 1, coin) for coin in worth)))


def powers(n, v):
    forms = {"$a to the power n": v["a"] ** n, "n to the power $a": n ** v["a"]}
    return forms.get(v["power"], n ** (n + v["a"])) % v["b"]


def factorials(n, v):
    number = factorial(v["a"] * n + v["b"])
    return next(zeros for zeros in count() if number % int(v["base"]) ** (zeros + 1))


def lattice_paths(n, v):
    steps = [(1, 0), (0, 1), *([(1, 1)] if "diagonal" in v["steps"] else [])]

    @cache
    def paths(x, y):
        if x > n or y > v["a"]:
            return 0
        return ((x, y) == (n, v["a"])) + sum(paths(x + dx, y + dy) for dx, dy in steps)

    return paths(0, 0) % v["b"]


def coprimes(n, v):
    shared = v["shared"] == "a prime factor"
    return total(v, [i for i in range(1, n) if bool(factors(i) & factors(v["a"])) == shared])


def palindromes(n, v):
    written = {i: digits(v["a"] * i + v["b"], int(v["base"])) for i in range(1, n)}
    return total(v, [i for i, ds in written.items() if ds == list(reversed(ds))])


def polygonals(n, v):
    return total(v, takewhile(lambda x: x < n, (v["a"] + v["b"] * k * (k + 1) // 2 for k in count())))


NUMBERS = {
    "span": lambda n, a: [n + k for k in range(n + a + 1)],
    "steps": lambda n, a: [1 + a * k for k in range(n)],
    "squares": lambda n, a: [sum(range(1, 2 * k, 2)) + a for k in range(1, n + 1)],
    "triangles": lambda n, a: [sum(range(k + 1)) + a for k in range(1, n + 1)],
    "factors": lambda n, a: [1, *factors(a * n)],
    "quotients": lambda n, a: [len(range(k, a * n + 1, k)) for k in range(1, n + 1)],
}
CONDITIONS = {
    "are divisible by $b": lambda i, b, c: b in factors(i),
    "are not divisible by $b": lambda i, b, c: b not in factors(i),
    "are one more than a multiple of $b": lambda i, b, c: i - 1 in range(0, i, b),
    "are one less than a multiple of $b": lambda i, b, c: b in factors(i + 1),
    "have a digit sum above $b": lambda i, b, c: sum(digits(i, 10)) > b,
    "have a digit sum of at most $b": lambda i, b, c: sum(digits(i, 10)) <= b,
    "contain the digit $c": lambda i, b, c: c in digits(i, 10),
    "lack the digit $c": lambda i, b, c: c not in digits(i, 10),
    "end in a digit above $c": lambda i, b, c: digits(i, 10)[-1] > c,
    "end in a digit below $c": lambda i, b, c: digits(i, 10)[-1] < c,
    "have an even number of ones in binary": lambda i, b, c: sum(digits(i, 2)) % 2 == 0,
    "have an odd number of ones in binary": lambda i, b, c: sum(digits(i, 2)) % 2 == 1,
    "become prime when $b is added": lambda i, b, c: len(factors(i + b)) == 1,
    "have no divisor from 2 to $b": lambda i, b, c: not factors(i) & set(range(b + 1)),
    "have a divisor from 2 to $b": lambda i, b, c: bool(factors(i) & set(range(b + 1))),
}


def brute_force(name, n, v):
    if "-" not in name:
        return globals()[name](n, v)
    numbers, holds = NUMBERS[name.partition("-")[0]](n, v["a"]), CONDITIONS[v["condition"]]
    return total(v, [i for i in numbers if holds(i, v["b"], v["c"])])


def every_rule(name):
    """A variant for each combination of the family's rules."""
    rng = random.Random(name)
    variants = (FAMILIES[name].draw(rng) for _ in range(200))
    return list({str(variant.rules): variant for variant in variants}.values())


@pytest.mark.parametrize("name", FAMILIES)
def test_the_reference_solver_agrees_with_brute_force(name):
    family, variants = FAMILIES[name], every_rule(name)
    assert len(variants) > 1 and family.example < family.n[0]
    for variant in variants:
        values = {**variant.constants, **{hole: rule["text"] for hole, rule in variant.rules.items()}}
        for n in (family.example, family.n[0], family.n[0] + 1, 2 * family.n[0] + 7):
            assert variant.solve(n) == brute_force(name, n, values), variant.statement


@pytest.mark.parametrize("name", FAMILIES)
def test_hidden_cases_are_varied_and_exact_in_every_language(name):
    for problem in generate(name, "test", 8 if "-" in name else 20, 8, 0):
        answers = {answer for _, answer in problem.cases}
        assert len(problem.cases) == 8 and len(answers) >= 6 and max(answers) < 2**53
        assert problem.example[0] not in dict(problem.cases)


def combined(language, variants):
    """One solution that holds them all, since an interpreter takes longer to start than they take to run."""
    scope, index = {
        "python": ("def part{}():\n    {}\n    return solve", "def solve(n): return [{}][n % 16]()(n // 16)"),
        "javascript": (
            "function part{}() {{\n{}\nreturn solve }}",
            "const solve = (n) => [{}][n % 16]()(Math.floor(n / 16))",
        ),
        "julia": (
            "module part{}\n{}\nend",
            "solve(n) = [{}][n % 16 + 1].solve(div(n, 16))",
        ),
    }[language]
    parts = [scope.format(i, v.solution(language).replace("\n", "\n    ")) for i, v in enumerate(variants)]
    return "\n".join([*parts, index.format(", ".join(f"part{i}" for i in range(len(variants))))])


@pytest.mark.parametrize("name", EVERY_PART)
@pytest.mark.parametrize("language", ["python", "javascript", "julia"])
def test_reference_solutions_pass_in_the_sandbox(name, language):
    need(SANDBOX, {"python": sys.executable, "javascript": "node", "julia": "julia"}[language])
    family = FAMILIES[name]
    largest = {constant: high for constant, (_, high) in family.constants.items()}
    variants = every_rule(name)
    variants.append(Variant(family, variants[0].rules, largest))
    inputs = (family.example, family.n[0], min(family.n[1], 2**53 // 17))
    cases = [(16 * n + i, variant.solve(n)) for i, variant in enumerate(variants) for n in inputs]
    with Context() as context:
        checker = Checker(context.sandbox(), Limits(30), language)
        attempt = context.wait(checker.check(combined(language, variants), cases[0], cases))
    assert attempt.status == "passed", attempt
