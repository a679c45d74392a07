"""The syntax of `#>` and `#<`, which the stored file pins."""

import ml_dtypes
import numpy as np
import pytest

import modelkit as mk
from modelkit.text.examples import format_statement, format_value, read_examples
from modelkit.text.scanner import Document
from tests.support.text import STORED, computation, upstream_reading
from tests.text.test_errors import assert_refused

TEXT = (STORED / "examples.onnxtxt").read_text("utf-8")
VALUES = {
    "a/b": np.array([[1, 0.5], [-np.inf, 2]], np.float16),
    "words": np.array(["a # b", "c\n"], object),
    "items": [np.array([-8], ml_dtypes.int4), np.array([], ml_dtypes.int4)],
    "marked": [np.array(True)],
    "empty": [],
    "absent": None,
    "by_number": {1: np.array(0.5, np.float32), -2: np.array(1, np.float32)},
    "by_name": [{"a": np.array(1)}],
}


def values(statements):
    return repr({name: statement.value for name, statement in statements.items()})


def test_stored_examples_keep_their_meaning():
    first, second, third, any_error, waiting = read_examples(Document(TEXT))
    assert values(first.inputs) == repr({"x": np.float32([1.5, -2]), "i": np.array(1)})
    assert values(first.expected) == repr({"y": np.array(-2, np.float32)})
    assert (second.error.value, second.expected, any_error.error.value) == ("out of bounds", {}, "")
    assert values(third.inputs) == repr(VALUES)
    assert (values(third.expected), third.error) == (repr({"error": np.array(0.1)}), None)
    assert waiting.blank and not (waiting.inputs or waiting.expected or waiting.error)


def test_examples_are_comments_to_any_parser():
    model = mk.text.parse_model(TEXT)
    assert model.SerializeToString() == (STORED / "examples.onnx").read_bytes()
    assert mk.diff(computation(upstream_reading(TEXT)), model) == []
    assert mk.parse(TEXT).to_text() == mk.text.format(TEXT) == TEXT


def test_what_is_written_reads_back():
    given = VALUES | {"long": np.arange(70_000, dtype=np.float32) / 7}
    text = "\n".join(format_statement("#>", name, value) for name, value in given.items())
    (example,) = read_examples(Document(text))
    assert values(example.inputs) == repr(given)
    assert (example.inputs["long"].value == given["long"]).all()
    assert format_value(given["long"], shorten=True).endswith("1.0, ... 69992 more}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#> x = {|1, 2}", "need their type"),
        ("#> x = [|1, 2]", "a type and values"),
        ("#> x = |flaot {1}", "did you mean float?"),
        ("#> x = float[3] |{1, 2}", "needs 3 values"),
        ("#> x = float[2] |{1,\n#< y = float {2}", "never closed"),
        ("#> x = float[2] |{1,\n\n2}", "never closed"),
        ("#> x = float[2] |[1, 2]", "values in braces"),
        ("#< y |float {1}", "expected '='"),
        ("#> x = float {1}\n#> |i int64 {1}", "nothing after the value"),
        ("#> x = float {1}\n#< y = float {1}\n|#> x = float {2}", "a blank line goes between"),
        ("#< y = float {1}\n|#< error: no", "either values or one error"),
        ("y = Relu(x) |#< y = float {1}", "lines of its own"),
    ],
)
def test_a_malformed_example(text, message):
    assert_refused(lambda text: read_examples(Document(text)), text, message)
