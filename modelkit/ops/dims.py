"""Arithmetic on sizes that may be names: `past + S`, `2*S`, `min(S, 512)`.

A size is a polynomial with integer coefficients, over names and over the quotients, minima and
maxima that do not simplify. A name stands for a number that is not negative. An answer is None
when an operand is, or when it would be too long to be of use. Text is read by `parse` wherever
it is met, so an expression means the same after it has been saved in a model.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from modelkit.protos.types import Size

MAX_TEXT = 160
"""The longest expression that is kept, in characters."""

_MAX_SPLITS = 5  # How many quotients, minima and maxima one proof may take apart.

_FORMULA = re.compile(r"[+*(]|//| - |^-|-\d")  # `batch-size` is a name.
_LAST_OPERATORS = re.compile(r"(.*[\w)])\s*([+-])(.+)"), re.compile(r"(.+)(\*|//)(.+)")
_LABEL = re.compile(r"\w+-\d+|past_\w*sequence_length \+ 1")
"""Formulas that prove nothing: `axis-1` may be a name, and Optimum's `+ 1` is any number."""


class _Atom(NamedTuple):
    """A factor that arithmetic cannot open: a name, or `//`, `min` or `max` of sizes."""

    text: str
    kind: str
    operands: tuple[int | str, ...]


_Product = tuple[_Atom, ...]
_Terms = dict[_Product, int]


class Expression(str):
    """A compound size. Its text is canonical, so equal polynomials are equal strings."""

    terms: _Terms

    def __reduce__(self) -> tuple[Any, ...]:
        return _size, (self.terms,)


@lru_cache(maxsize=4096)
def parse(text: str) -> int | str:
    """The size that a dimension's text stands for. Text that is no formula is a name."""
    if not isinstance(text, str) or len(text) > MAX_TEXT or not _FORMULA.search(text):
        return text
    size = _read(text)
    return text if size is None or (isinstance(size, int) and abs(size) >= 2**63) else size


_remembered = lru_cache(maxsize=4096, typed=True)
"""Layers repeat, and so does the arithmetic on their sizes."""


@_remembered
def add(a: Size, b: Size) -> Size:
    if a is None or b is None:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    return _size(_rejoined(_sum(_terms(a), _terms(b))))


@_remembered
def subtract(a: Size, b: Size) -> Size:
    if a is None or b is None:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return a - b
    return _size(_sum(_terms(a), _terms(b), -1))


@_remembered
def multiply(a: Size, b: Size) -> Size:
    if a is None or b is None:
        return 0 if 0 in (a, b) else None
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    return _size(_times(_terms(a), _terms(b)))


def floor_divide(a: Size, b: Size) -> Size:
    """Python's `a // b`, for the values of the names at which `b` is not 0."""
    if a is None or b is None or b == 0:
        return None
    if isinstance(b, int):
        return a // b if isinstance(a, int) else _divide_by_number(_terms(a), b)
    exact = exact_quotient(a, b)
    if exact is not None:
        return exact
    common = _common_factor(_terms(a), _terms(b))
    if common == 1:
        return _quotient(a, b)
    return floor_divide(exact_quotient(a, common), exact_quotient(b, common))


def minimum(a: Size, b: Size) -> Size:
    return _extreme("min", a, b)


def maximum(a: Size, b: Size) -> Size:
    return _extreme("max", a, b)


def ceil_divide(a: Size, b: int) -> Size:
    """`a / b` rounded up, for a positive `b`."""
    return floor_divide(add(a, b - 1), b)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = multiply(result, size)
    return result


def total(sizes: Iterable[Size]) -> Size:
    result: Size = 0
    for size in sizes:
        result = add(result, size)
    return result


def exact_quotient(a: Size, b: Size) -> Size:
    """`a / b` if `b` divides `a` whatever the names stand for, else None."""
    if a is None or b is None or b == 0:
        return None
    rest, divisor = _terms(a), _terms(b)
    lead = max(divisor, key=_degree)
    result: _Terms = {}
    while rest:
        top = max(rest, key=_degree)
        factors = _without(top, lead)
        if factors is None or rest[top] % divisor[lead]:
            return None
        result[factors] = rest[top] // divisor[lead]
        rest = _sum(rest, _times({factors: result[factors]}, divisor), -1)
    return _size(result)


@_remembered
def at_most(a: Size, b: Size) -> bool:
    """Whether `a <= b` can be proved. False says nothing."""
    if a is None or b is None:
        return False
    if isinstance(a, int) and isinstance(b, int):
        return a <= b
    return _never_negative(_sum(_terms(b), _terms(a), -1), _MAX_SPLITS)


def differ(a: Size, b: Size) -> bool:
    """Whether `a != b` can be proved."""
    return a != b and (at_most(add(a, 1), b) or at_most(add(b, 1), a))


def names_in(size: Size) -> set[str]:
    """The plain names that a size is made of."""
    size = _parsed(size)
    if not isinstance(size, Expression):
        return {size} if isinstance(size, str) else set()
    operands = (item for factors in size.terms for atom in factors for item in atom.operands)
    return set().union(*map(names_in, operands))


def is_formula(size: Size) -> bool:
    """Whether a size is computed from others, and is more than a label that looks so."""
    return isinstance(_parsed(size), Expression) and not _LABEL.fullmatch(str(size))


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    """A size with some of its names replaced. A whole formula may be replaced too."""
    if isinstance(size, str) and size in values:
        return values[size]
    size = _parsed(size)
    if not isinstance(size, Expression):
        return values.get(size, size) if isinstance(size, str) else size

    def replaced(atom: _Atom) -> Size:
        operands = [substitute(operand, values) for operand in atom.operands]
        return reduce(_OPERATIONS[atom.kind], operands) if atom.kind else operands[0]

    return total(product([n, *map(replaced, factors)]) for factors, n in size.terms.items())


_OPERATIONS: dict[str, Callable[..., Size]] = {
    "+": add,
    "-": subtract,
    "*": multiply,
    "//": floor_divide,
    "min": minimum,
    "max": maximum,
}


def _parsed(size: Size) -> Size:
    return parse(size) if type(size) is str else size


def _read(text: str) -> Size:
    """The value of a formula, or None. Parentheses may hold any name, such as `(batch size)`."""
    text = text.strip()
    outline = _outline(text)
    for pattern in _LAST_OPERATORS:
        if match := pattern.fullmatch(outline):
            left, right = _read(text[: match.end(1)]), _read(text[match.start(3) :])
            return None if None in (left, right) else _OPERATIONS[match[2]](left, right)
    if text.startswith("-"):
        return subtract(0, _read(text[1:]))
    if match := re.fullmatch(r"(min|max|Min|Max|)\((_+)\)", outline):
        inner = text[match.start(2) : -1]
        if not match[1]:
            return inner if _LABEL.fullmatch(inner) else parse(inner)
        parts = re.finditer(r"[^,]+", _outline(inner))
        operands = [_read(inner[part.start() : part.end()]) for part in parts]
        return reduce(_OPERATIONS[match[1].lower()], operands or [None])
    return int(text) if text.isdecimal() else text if text.isidentifier() else None


def _outline(text: str) -> str:
    """The text with all that stands in parentheses blanked out."""
    depths = itertools.accumulate((c == "(") - (c == ")") for c in text)
    return "".join("_" if depth > (c == "(") else c for c, depth in zip(text, depths, strict=True))


def _terms(size: int | str) -> _Terms:
    if isinstance(size, Expression):
        return size.terms
    if isinstance(size, int):
        return {(): int(size)} if size else {}
    return _text_terms(size)


@lru_cache(maxsize=1024)
def _text_terms(text: str) -> _Terms:
    name = text if _LABEL.fullmatch(text) else parse(text)
    if isinstance(name, Expression | int):
        return _terms(name)
    return {(_Atom(name if name.isidentifier() else f"({name})", "", (name,)),): 1}


def _size(terms: _Terms) -> Size:
    if not any(terms):
        return terms.get((), 0)
    atom = _lone_atom(terms)
    if atom and not atom.kind:
        return atom.operands[0]
    if max(map(abs, terms.values())) >= 2**63:
        return None
    expression = Expression(_format(terms))
    expression.terms = terms
    return expression if len(expression) <= MAX_TEXT else None


def _lone_atom(terms: _Terms) -> _Atom | None:
    if len(terms) != 1:
        return None
    [(factors, coefficient)] = terms.items()
    return factors[0] if len(factors) == 1 and coefficient == 1 else None


def _sum(a: _Terms, b: _Terms, scale: int = 1) -> _Terms:
    result = dict(a)
    for factors, coefficient in b.items():
        result[factors] = result.get(factors, 0) + scale * coefficient
    return {factors: n for factors, n in result.items() if n}


def _times(a: _Terms, b: _Terms) -> _Terms:
    result: _Terms = {}
    for left, m in a.items():
        for right, n in b.items():
            factors = tuple(sorted(left + right, key=_alphabetical))
            result[factors] = result.get(factors, 0) + m * n
    return {factors: n for factors, n in result.items() if n}


def _alphabetical(atom: _Atom) -> tuple[bool, str, str, str]:
    return bool(atom.kind), atom.text.lower(), atom.text, atom.kind


def _degree(factors: _Product) -> tuple[int, list[tuple[bool, str, str, str]]]:
    """An order of terms that multiplication keeps, so that long division ends."""
    return len(factors), [_alphabetical(atom) for atom in reversed(factors)]


def _without(factors: _Product, removed: _Product) -> _Product | None:
    rest = list(factors)
    for atom in removed:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _common_factor(a: _Terms, b: _Terms) -> Size:
    products = [*a, *b]
    shared: _Product = ()
    for atom in products[0]:
        if all(_without(factors, (*shared, atom)) is not None for factors in products):
            shared += (atom,)
    return _size({shared: math.gcd(*a.values(), *b.values())})


def _divide_by_number(terms: _Terms, divisor: int) -> Size:
    if divisor < 0:
        terms, divisor = _sum({}, terms, -1), -divisor
    whole = {f: n // divisor for f, n in terms.items() if not f or n % divisor == 0}
    rest = _sum(terms, whole, -divisor)
    if not any(rest):
        return _size(_sum({}, whole))
    common = math.gcd(divisor, *(n for factors, n in rest.items() if factors))
    rest, divisor = (
        _sum({}, {factors: n // common for factors, n in rest.items()}),
        divisor // common,
    )
    for factors, coefficient in rest.items():
        if coefficient == len(factors) == 1 and (inner := _by_number(factors[0])):
            # (x//m + y)//n is (x + m*y)//(m*n), which keeps a stack of strided layers short.
            merged = _sum(inner[0], _sum(rest, {factors: 1}, -1), inner[1])
            return add(_size(_sum({}, whole)), _divide_by_number(merged, inner[1] * divisor))
    return add(_size(_sum({}, whole)), _quotient(_size(rest), divisor))


def _by_number(atom: _Atom) -> tuple[_Terms, int] | None:
    """The parts of a quotient whose divisor is a number, which is always positive."""
    if atom.kind == "//" and isinstance(atom.operands[1], int):
        return _terms(atom.operands[0]), atom.operands[1]
    return None


def _quotient(a: Size, b: int | str) -> Size:
    if a is None or (isinstance(b, int) and b >= 2**63):
        return None
    return _size({(_Atom(f"{_operand(a)}//{_operand(b)}", "//", (a, b)),): 1})


def _extreme(kind: str, a: Size, b: Size) -> Size:
    if a is None or b is None:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b) if kind == "min" else max(a, b)

    def beats(x: Size, y: Size) -> bool:
        return at_most(x, y) if kind == "min" else at_most(y, x)

    candidates: list[int | str] = []
    for size in (a, b):
        atom = _lone_atom(_terms(size))
        candidates += atom.operands if atom and atom.kind == kind else [size]
    kept: list[int | str] = []
    for size in sorted(candidates, key=lambda s: (isinstance(s, int), str(s).lower(), str(s))):
        if not any(beats(other, size) for other in kept):
            kept = [*(other for other in kept if not beats(size, other)), size]
    if len(kept) == 1:
        return kept[0]
    text = f"{kind}({', '.join(_format(_terms(size)) for size in kept)})"
    return _size({(_Atom(text, kind, tuple(kept)),): 1})


def _rejoined(terms: _Terms) -> _Terms:
    """Uses max(a, b) + min(a + c, b + c) = a + b + c, so the two sides of a cut add up again."""
    pairs = [f[0] for f in terms if len(f) == 1 and len(f[0].operands) == 2]
    for high, low in itertools.permutations(pairs, 2):
        if (high.kind, low.kind) == ("max", "min") and terms[high,] == terms[low,]:
            a, b = map(_terms, high.operands)
            for x, y in itertools.permutations(map(_terms, low.operands)):
                if _sum(x, a, -1) == _sum(y, b, -1):
                    change = _sum(_sum(x, b), {(high,): 1, (low,): 1}, -1)
                    return _sum(terms, change, terms[high,])
    return terms


def _never_negative(terms: _Terms, splits: int) -> bool:
    if all(n > 0 and all(map(_is_natural, factors)) for factors, n in terms.items()):
        return True
    linear = [(f[0], n) for f, n in terms.items() if len(f) == 1 and f[0].kind]
    linear = [(atom, n) for atom, n in linear if atom.kind != "//" or _by_number(atom)]
    if not linear or not splits:
        return False

    def needs_every_operand(term: tuple[_Atom, int]) -> bool:
        return term[0].kind == ("min" if term[1] > 0 else "max")

    atom, coefficient = max(linear, key=needs_every_operand)
    rest = _sum(terms, {(atom,): coefficient}, -1)
    if parts := _by_number(atom):
        # x//d lies between (x - d + 1)/d and x/d, and an integer above -1 is not negative.
        dividend, divisor = parts
        slack = (divisor - 1) * (1 - max(coefficient, 0))
        scaled = _sum(_sum({(): slack}, rest, divisor), dividend, coefficient)
        return _never_negative(scaled, splits - 1)
    cases = (
        _never_negative(_sum(rest, _terms(operand), coefficient), splits - 1)
        for operand in atom.operands
    )
    return all(cases) if needs_every_operand((atom, coefficient)) else any(cases)


def _is_natural(atom: _Atom) -> bool:
    if not atom.kind:
        return True
    natural = (_never_negative(_terms(operand), 0) for operand in atom.operands)
    return any(natural) if atom.kind == "max" else all(natural)


def _operand(size: int | str) -> str:
    terms = _terms(size)
    atom = _lone_atom(terms)
    is_simple = isinstance(size, int) or (atom is not None and atom.kind != "//")
    return _format(terms) if is_simple else f"({_format(terms)})"


def _format(terms: _Terms) -> str:
    def order(factors: _Product) -> tuple[Any, ...]:
        return terms[factors] < 0, -len(factors), [_alphabetical(atom) for atom in factors]

    text = ""
    for factors in sorted(terms, key=order):
        coefficient = terms[factors]
        parts = [str(abs(coefficient))] if abs(coefficient) != 1 or not factors else []
        stands_alone = len(parts) + len(factors) == 1 and (coefficient > 0 or text)
        parts += [f"({a.text})" if a.kind == "//" and not stands_alone else a.text for a in factors]
        sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += sign + "*".join(parts)
    return text or "0"
