"""RE2's syntax, parsed into a tree. Python's `re` reads many of the same patterns differently."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

Test = Callable[[str], bool]
"""Whether a character belongs to a class."""


class Character(NamedTuple):
    test: Test


class Anchor(NamedTuple):
    kind: str
    r"""`A`, `z`, `b` or `B` as after a backslash, or `^` or `$` for the ends of a line."""


class Series(NamedTuple):
    parts: list[Tree]


class Choice(NamedTuple):
    parts: list[Tree]


class Repeat(NamedTuple):
    part: Tree
    least: int
    most: int | None


Tree = Character | Anchor | Series | Choice | Repeat

MAX_REPEAT = 1000
MAX_NESTING = 100

_CLASSES = {
    # Each pair of characters is a range. All of these are ASCII only.
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "ascii": "\0\x7f",
    "blank": "\t\t  ",
    "cntrl": "\0\x1f\x7f\x7f",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "\t\r  ",
    "upper": "AZ",
    "word": "09AZaz__",
    "xdigit": "09AFaf",
}
_PERL_CLASSES = {"d": "09", "s": "\t\n\f\r  ", "w": _CLASSES["word"]}
_CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v", strict=True))
_CATEGORIES = r"C[cfos]?|L[lmotu]?|M[cen]?|N[dlo]?|P[cdefios]?|S[ckmo]?|Z[lps]?"
_REPETITION = r"([*+?])|\{(0|[1-9][0-9]*)(,(0|[1-9][0-9]*)?)?\}"


def parse(pattern: str) -> Tree:
    return _Parser(pattern).whole()


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._at = pattern, 0
        self._flags: set[str] = set()

    def whole(self) -> Tree:
        tree = self._choice(0)
        if self._at < len(self._pattern):
            raise self._error("a ) closes nothing")
        return tree

    def _choice(self, depth: int) -> Tree:
        if depth > MAX_NESTING:
            raise self._error(f"groups are nested more than {MAX_NESTING} deep")
        options: list[list[Tree]] = [[]]
        while self._pattern[self._at : self._at + 1] not in ("", ")"):
            if self._take(r"\|"):
                options.append([])
            elif repetition := self._take(_REPETITION):
                if not options[-1]:
                    raise self._error("there is nothing to repeat")
                options[-1][-1] = self._repeat(options[-1][-1], repetition)
            else:
                options[-1] += self._atoms(depth)
        return Choice([Series(parts) for parts in options])

    def _repeat(self, part: Tree, repetition: re.Match[str]) -> Tree:
        sign, first, comma, last = repetition.groups()
        self._take(r"\?")  # Laziness changes neither whether a text matches nor the longest match.
        if self._take(_REPETITION):
            raise self._error("a repetition is repeated")
        if sign:
            return Repeat(part, int(sign == "+"), 1 if sign == "?" else None)
        least, most = int(first), None if comma and not last else int(last or first)
        if not least <= (least if most is None else most) <= MAX_REPEAT:
            raise self._error(f"the counts must be in order, and at most {MAX_REPEAT}")
        return Repeat(part, least, most)

    def _atoms(self, depth: int) -> list[Tree]:
        if flags := self._take(r"\(\?([imsU]*)(?:-([imsU]+))?([:)])"):
            changed = (self._flags | set(flags[1])) - set(flags[2] or "")
            if flags[3] == ":":
                return [self._group(changed, depth)]
            self._flags = changed
            return []
        if self._take(r"\(\?P?<\w+>|\((?!\?)"):
            return [self._group(self._flags, depth)]
        if self._take(r"\("):
            raise self._error("there is no such kind of group")
        if quoted := self._take(r"(?s)\\Q(.*?)(?:\\E|\Z)"):
            return [Character(self._folded(character.__eq__)) for character in quoted[1]]
        if anchor := self._take(r"\\([AzbB])"):
            return [Anchor(anchor[1])]
        if edge := self._take(r"[$^]"):
            return [Anchor(edge[0] if "m" in self._flags else {"^": "A", "$": "z"}[edge[0]])]
        if self._take(r"\."):
            return [Character(bool if "s" in self._flags else "\n".__ne__)]
        if opening := self._take(r"\[(\^?)"):
            return [Character(self._bracket(bool(opening[1])))]
        return [Character(self._named_class() or self._folded(self._literal().__eq__))]

    def _group(self, flags: set[str], depth: int) -> Tree:
        outer, self._flags = self._flags, flags
        tree = self._choice(depth + 1)
        if not self._take(r"\)"):
            raise self._error("a ) is missing")
        self._flags = outer
        return tree

    def _bracket(self, negated: bool) -> Test:
        tests: list[Test] = []
        while not (tests and self._take(r"\]")):
            if posix := self._take(r"\[:(\^?)(.*?):\]"):
                if posix[2] not in _CLASSES:
                    raise self._error(f"there is no class {posix[2]}")
                tests.append(self._folded(_within(_CLASSES[posix[2]]), bool(posix[1])))
            elif named := self._named_class():
                tests.append(named)
            else:
                low = self._literal()
                high = self._literal() if self._take(r"-(?!\])") else low
                if high < low:
                    raise self._error("a range runs backwards")
                tests.append(self._folded(_within(low + high)))
        return lambda character: any(test(character) for test in tests) != negated

    def _named_class(self) -> Test | None:
        if perl := self._take(r"\\([dswDSW])"):
            return self._folded(_within(_PERL_CLASSES[perl[1].lower()]), perl[1].isupper())
        named = self._take(r"\\([pP])(?:\{(\^?)(\w*)\}|(\w))")
        if not named:
            return None
        test = _unicode_class(named[3] or named[4] or "")
        if test is None:
            raise self._error(f"there is no class {named[0]}")
        return self._folded(test, (named[1] == "P") != bool(named[2]))

    def _literal(self) -> str:
        if plain := self._take(r"[^\\]|\\[\0-/:-@\[-`{-\x7f]"):
            return plain[0][-1]
        if control := self._take(r"\\([afnrtv])"):
            return _CONTROLS[control[1]]
        if octal := self._take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return chr(int(octal[1], 8))
        code = self._take(r"\\x(?:([0-9a-fA-F]{2})|\{([0-9a-fA-F]+)\})")
        if code and int(code[1] or code[2], 16) <= 0x10FFFF:
            return chr(int(code[1] or code[2], 16))
        ended = self._at == len(self._pattern) and not code
        raise self._error("a ] is missing" if ended else "there is no such escape")

    def _folded(self, test: Test, negated: bool = False) -> Test:
        """The test under the flags in force. A class takes in other cases before it is negated."""
        cases = _case_variants() if "i" in self._flags else {}
        return lambda character: any(map(test, cases.get(character, character))) != negated

    def _take(self, token: str) -> re.Match[str] | None:
        match = re.compile(token).match(self._pattern, self._at)
        if match:
            self._at = match.end()
        return match

    def _error(self, why: str) -> ValueError:
        return ValueError(f"cannot read the RE2 pattern {self._pattern} at {self._at}: {why}")


def _within(bounds: str) -> Test:
    ranges = list(zip(bounds[::2], bounds[1::2], strict=True))
    return lambda character: any(low <= character <= high for low, high in ranges)


@cache
def _unicode_class(name: str) -> Test | None:
    """A general category or a script."""
    if name == "Any":
        return bool
    if re.fullmatch(_CATEGORIES, name):
        return lambda c: (kind := unicodedata.category(c)) != "Cn" and kind.startswith(name)
    scripts = json.loads(Path(__file__).with_name("unicode_scripts.json").read_text())["scripts"]
    if name not in scripts:
        return None
    return _within("".join(chr(int(code, 16)) for code in re.split("[ -]", scripts[name])))


@cache
def _case_variants() -> dict[str, str]:
    """For each character with several cases, all of them. Only the first two planes have any."""
    groups: dict[str, str] = {}
    for character in map(chr, range(0x20000)):
        key = character.casefold()
        if key != character:
            groups[key] = groups.get(key, key if len(key) == 1 else "") + character
    return {character: group for group in groups.values() for character in group}
