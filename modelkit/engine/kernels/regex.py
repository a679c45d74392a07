"""Regular expressions. The specifications ask for RE2, which also matches in linear time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from modelkit.protos.tensors import decode_text, encode_text


class Regex:
    """It works on UTF-8, since RE2 would encode a `str` again for each search."""

    def __init__(self, pattern: str) -> None:
        self._compiled = _compiled(pattern)

    def find_all(self, text: str, shortest: int) -> list[str]:
        """The leftmost, longest matches that have some least length and do not overlap."""
        data = encode_text(text)
        return [decode_text(data[start:end]) for start, end in self._spans(data, shortest)]

    def split(self, text: str) -> list[str]:
        """What lies between the matches that are not empty."""
        data = encode_text(text)
        edges = [0, *(edge for span in self._spans(data, 1) for edge in span), len(data)]
        return [decode_text(data[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]

    def _spans(self, data: bytes, shortest: int) -> Iterator[tuple[int, int]]:
        position: int | None = 0
        while position is not None:
            matches, position = self._compiled.finditer(data, position), None
            for match in matches:
                start, end = match.span()
                if start == end:
                    continue
                if shortest > 1 and len(decode_text(data[start:end])) < shortest:
                    position = start + 1  # No match begins inside a character.
                    break
                yield start, end


def full_matcher(pattern: str) -> Callable[[str], bool]:
    """A set of one pattern answers several times sooner than `fullmatch`, which builds a match."""
    import re2

    patterns = re2.Set.FullMatchSet(_compiled(pattern).options)
    patterns.Add(encode_text(pattern))
    try:
        patterns.Compile()
    except re2.error:
        raise ValueError("the pattern is too large") from None
    return lambda text: patterns.Match(encode_text(text)) is not None


def _compiled(pattern: str) -> Any:
    import re2

    options = re2.Options()
    options.longest_match = options.never_capture = True
    options.log_errors = False
    try:
        return re2.compile(encode_text(pattern), options)
    except re2.error as error:
        raise ValueError(f"the pattern is not valid: {decode_text(error.args[0])}") from None
