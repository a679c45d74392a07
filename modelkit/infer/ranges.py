"""What follows about sizes from the ranges that are assumed for their names."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable

from modelkit.infer import dims
from modelkit.protos.assumptions import Range, Ranges
from modelkit.protos.types import Size

_MAX_TRIES = 16
_SEARCHED = range(2**40)


def at_most(a: Size, b: Size, ranges: Ranges) -> bool:
    """Whether `a <= b` can be proved for names in these ranges. False says nothing."""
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
    found: dict[bool, Ranges] = {}

    def search(narrowing: Callable[[int], Range]) -> None:
        def narrowed(step: int) -> Ranges:
            both = (ranges.get(name, Range()).overlap(narrowing(step)) for name in names)
            return {name: bounds for name, bounds in zip(names, both, strict=True) if bounds}

        def is_over(step: int) -> bool:
            tried = narrowed(step)
            return len(tried) < len(names) or compare(a, relation, b, tried) is not None

        step = bisect.bisect(_SEARCHED, False, key=is_over)
        answer = compare(a, relation, b, narrowed(step))
        if answer is not None and any(bounds.high != 0 for bounds in narrowed(step).values()):
            found.setdefault(answer, narrowed(step))

    if names and None not in (a, b):
        search(Range)
        search(lambda step: Range(0, len(_SEARCHED) - 1 - step))
    return found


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
