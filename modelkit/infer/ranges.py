"""What follows about sizes from the ranges that are assumed for their names."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable

from modelkit.ops import dims
from modelkit.protos.assumptions import Range, Ranges
from modelkit.protos.types import Size

_MAX_TRIES = 16


def at_most(a: Size, b: Size, ranges: Ranges) -> bool:
    """Whether `a <= b` can be proved for names in these ranges. False says nothing."""
    if not ranges or (isinstance(a, int) and isinstance(b, int)):
        return dims.at_most(a, b)
    gap = dims.subtract(b, a)
    names = sorted(ranges.keys() & {*dims.names_in(gap), a, b})
    if not names:
        return dims.at_most(a, b)
    # A name in a range is its least value plus a natural number, and its greatest minus one.
    forms = itertools.product(*(_from_ends(name, ranges[name]) for name in names))
    for form in itertools.islice(forms, _MAX_TRIES):
        sizes = dict(zip(names, form, strict=True))
        if dims.at_most(0, dims.substitute(gap, sizes)):
            return True
    return _least(gap, ranges) >= 0


def is_within(size: Size, bounds: Range, ranges: Ranges) -> bool:
    is_below = bounds.high is None or at_most(size, bounds.high, ranges)
    return is_below and at_most(bounds.low, size, ranges)


def compare(a: Size, relation: str, b: Size, ranges: Ranges) -> bool | None:
    """The truth of `a < b` or another of Python's comparisons, or None if it is open."""
    may_be = {
        "<": not at_most(b, a, ranges),
        "=": not (at_most(dims.add(a, 1), b, ranges) or at_most(dims.add(b, 1), a, ranges)),
        ">": not at_most(a, b, ranges),
    }
    holds_in = "<>" if relation == "!=" else relation
    answers = {case in holds_in for case, is_possible in may_be.items() if is_possible}
    return answers.pop() if len(answers) == 1 else None


def deciding_ranges(a: Size, relation: str, b: Size, ranges: Ranges) -> dict[bool, Ranges]:
    """For each answer that a comparison may be given, the widest ranges found that give it."""
    names = sorted(dims.names_in(a) | dims.names_in(b))
    if not names or None in (a, b):
        return {}

    def narrowed(bounds: Range) -> Ranges:
        both = {name: ranges.get(name, Range()).overlap(bounds) for name in names}
        return {name: part for name, part in both.items() if part}

    def is_open(bounds: Range) -> bool:
        tried = narrowed(bounds)
        return len(tried) == len(names) and compare(a, relation, b, tried) is None

    low = _first(lambda low: not is_open(Range(low)))
    high = _first(lambda high: is_open(Range(0, high))) - 1
    found: dict[bool, Ranges] = {}
    for tried in map(narrowed, [Range(low), Range(0, high)] if high > 0 else [Range(low)]):
        if len(tried) == len(names) and (answer := compare(a, relation, b, tried)) is not None:
            found.setdefault(answer, tried)
    return found


def _first(holds: Callable[[int], bool]) -> int:
    """The least number from which a condition holds, or 0 if none is found."""
    limit = next(filter(holds, (16**power for power in range(9))), 0)
    return bisect.bisect(range(limit), False, key=holds)


def _from_ends(name: str, bounds: Range) -> list[Size]:
    if bounds.low == bounds.high:
        return [bounds.low]
    from_low = dims.add(name, bounds.low)
    return [from_low] if bounds.high is None else [from_low, dims.subtract(bounds.high, name)]


def _least(size: Size, ranges: Ranges) -> float:
    """A lower bound of a sum of products of names, taken term by term."""
    if not isinstance(size, dims.Expression) or any(a.kind for f in size.terms for a in f):
        return -math.inf
    total = 0
    for factors, coefficient in size.terms.items():
        bounds = [ranges.get(str(atom.operands[0]), Range()) for atom in factors]
        ends = [bound.low if coefficient > 0 else bound.high for bound in bounds]
        if None in ends:
            return -math.inf
        total += coefficient * math.prod(end or 0 for end in ends)
    return total
