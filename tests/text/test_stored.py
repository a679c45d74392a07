"""Text that users have stored must keep its meaning. Never change a pair of files in stored/."""

from importlib import metadata
from pathlib import Path

import onnx
import pytest
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Error, Keyword, Name, Number

from modelkit.protos.weights import to_bundle
from modelkit.text import parse_model, to_text
from modelkit.text.highlight import OnnxLexer
from modelkit.text.printer import model_chunks
from tests.support.roundtrip_cases import CASES

STORED = Path(__file__).parent / "stored"
ADDITIONS = ["annotations", "literals", "numbers", "structures"]


def text_of(name):
    return (STORED / f"{name}.onnxtxt").read_text("utf-8")


@pytest.mark.parametrize("name", [*ADDITIONS, "upstream"])
def test_stored_text_parses_to_the_stored_model(name):
    assert parse_model(text_of(name)).SerializeToString() == (STORED / f"{name}.onnx").read_bytes()


@pytest.mark.parametrize("name", ADDITIONS)
def test_stored_model_prints_as_the_stored_text(name):
    assert to_text(onnx.load(STORED / f"{name}.onnx")) == text_of(name)


@pytest.mark.skipif(
    not any(metadata.distributions(name="onnx-modelkit")),
    reason="only an installed package has entry points",
)
def test_pygments_finds_the_lexer():
    assert isinstance(get_lexer_by_name("onnx"), OnnxLexer)


def test_the_lexer_knows_every_token():
    lexer = OnnxLexer()
    texts = [text_of(name) for name in [*ADDITIONS, "upstream"]]
    texts.append("".join(model_chunks(to_bundle(CASES["tensor_8_bit_floats"]()), shorten=True)))
    tokens = {token for text in texts for token in lexer.get_tokens(text)}
    assert Error not in {kind for kind, _ in tokens}
    assert tokens >= {
        (Keyword, "opset_import"),
        (Keyword, "unpacked"),
        (Keyword.Type, "float16"),
        (Name.Function, "my.ops.Split"),
        (Number.Float, "nan(0x7fc1)"),
        (Number.Integer, "21"),
        (Comment.Preproc, '#@ doc_string: "About the node."'),
    }


@pytest.mark.parametrize("piece", ['"\\', "A\u00e9"])
def test_the_lexer_is_linear_in_what_is_never_closed(piece):
    text = piece * 100_000 + "\n"
    assert "".join(value for _, value in OnnxLexer().get_tokens(text)) == text
