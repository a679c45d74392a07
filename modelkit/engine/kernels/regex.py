"""Regular expressions. The specifications ask for RE2, which also matches in linear time."""

from __future__ import annotations

from collections.abc import Iterator

from modelkit.protos.tensors import decode_text, encode_text


class Regex:
    """It works on UTF-8, since RE2 would encode a `str` again for each search."""

    def __init__(self, pattern: str) -> None:
        import re2

        options = re2.Options()
        options.longest_match = options.never_capture = True
        options.log_errors = False
        try:
            self._compiled = re2.compile(encode_text(pattern), options)
        except re2.error as error:
            raise ValueError(f"the pattern is not valid: {decode_text(error.args[0])}") from None

    def matches(self, text: str) -> bool:
        return self._compiled.fullmatch(encode_text(text)) is not None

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
        position = 0
        while position < len(data) and (match := self._compiled.search(data, position)):
            start, position = match.span()
            if len(decode_text(data[start:position])) >= shortest:
                yield start, position
            else:  # No match begins inside a character, so one byte further is enough.
                position = start + 1
