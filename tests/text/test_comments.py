"""A model read from text, changed and written as text keeps the comments of what remains."""

import pickle
import random
import re

import numpy as np
import pytest

import modelkit as mk
from tests.support.same_model import differences
from tests.support.text import comment_numbers, sample_texts, with_comments

TEXT = """\
# A licence.

<
  ir_version: 10,
  opset_import: [
    "" : 17,  # the runtime's
    "my" : 1
  ]
>
# The graph.
main (
  float[N,2] x  # the batch
) => (float[N] y) <
  # The scale.
  float[2] w = {0.5, 2.0}
> {  # the body
  # Scale it.
  t = Mul(x, w)

  u = my.Twice(t)  # doubled
  y = ReduceMax(u) <
    axes = [1],  # each row
    keepdims = 0
  >
  # The end.
}

# One row.
#> x = float[1,2] {1, 2}
#< t = float[1,2] {0.5, 4}
#< y = float[1]
#<   {8}

<domain: "my", opset_import: ["" : 17]>
# Doubles.
Twice (
  a  # anything
) => (b) {
  b = Add(a, a)  # exact
}

# The last word.
"""


def comments(text):
    return re.findall("#.*", text)


def lost(model):
    kept = comments(model.to_text())
    return [comment for comment in comments(TEXT) if comment not in kept]


def test_formatted_text_comes_back_as_it_was(tmp_path):
    model = mk.parse(TEXT)
    model.save(tmp_path / "m.onnxtxt")
    assert (tmp_path / "m.onnxtxt").read_text() == TEXT == mk.text.format(TEXT)
    for same in (model, mk.Model(model), pickle.loads(pickle.dumps(model)), model.sort_nodes()):
        assert same.to_text() == mk.text.to_text(same) == TEXT
    assert model.to_text(comments=False) == mk.text.to_text(model.proto) == f"{model}\n"


@pytest.mark.parametrize("chance", [0.03, 0.3, 1])
def test_no_comment_is_lost_wherever_it_stands(chance):
    generator = random.Random(chance)
    for text in sample_texts() * (3 if chance < 1 else 1):
        text, count = with_comments(text, generator, chance)
        model = mk.parse(text)
        written = model.with_metadata().to_text()
        assert sorted(comment_numbers(written)) == list(range(count))
        assert differences(mk.parse(written).proto, model.proto) == []
        assert mk.text.format(written) == written


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.with_opset(21),
        lambda model: model.with_dims(N=1).infer_types(),
        lambda model: model.with_inputs(x=mk.float32["B", 2]),
        lambda model: model.with_weights({"w": [1, 1]}).with_metadata(a="b"),
    ],
)
def test_a_transform_that_removes_nothing_keeps_everything(change):
    changed = change(mk.parse(TEXT))
    assert lost(changed) == []
    assert "  # Scale it.\n  t = Mul(x, w)\n" in changed.to_text()


def test_comments_and_examples_follow_a_swap_of_names():
    text = mk.parse(TEXT).rename({"x": "in/put", "t": "u", "u": "t"}).to_text()
    assert '  # Scale it.\n  u = Mul("in/put", w)\n\n  t = my.Twice(u)  # doubled\n' in text
    assert '#> "in/put" = float[1,2] {1, 2}\n#< u = float[1,2]' in text


def test_an_example_outlasts_the_function_that_it_stood_above():
    inlined = mk.parse(TEXT).inline_functions()
    assert set(lost(inlined)) <= {"# Doubles.", "# anything", "# exact"}
    assert "u = Add(t, t)  # doubled" in inlined.to_text()


def test_extracting_keeps_what_an_example_still_says():
    model = mk.parse(TEXT)
    first, last = model.extract("x", "t").to_text(), model.extract("u", "y").to_text()
    assert "#> x = float[1,2] {1, 2}\n#< t = float[1,2] {0.5, 4}\n\n" in first
    assert "# Scale it." in first and "# doubled" not in first
    assert "# each row" in last
    assert not {"# the batch", "# Scale it.", "# One row."} & set(comments(last))
    assert "#>" not in last and "#<" not in last


def test_comments_are_saved_beside_external_data(tmp_path):
    values = ", ".join(map(str, np.arange(900.0)))
    model = mk.parse(f"g () => (w) <float[900] w = {{{values}}} # large\n> {{}}")
    model.save(tmp_path / "m.onnxtxt", external_data=True)
    assert "]  # large" in (tmp_path / "m.onnxtxt").read_text()
    assert "899.0}  # large" in mk.load(tmp_path / "m.onnxtxt").to_text()


def test_a_comment_inside_an_item_or_an_annotation_goes_above_it():
    text = 'g (x) => (y) {\n#@ doc_string: "#" # why\ny = Add(x, # left\nx)\n}'
    assert (
        '{\n  # why\n  # left\n  #@ doc_string: "#"\n  y = Add(x, x)\n' in mk.parse(text).to_text()
    )


def test_editing_in_the_builder():
    assert mk.Graph.from_model(mk.parse(TEXT)).build().to_text() == TEXT
    g = mk.Graph.from_model(mk.parse(TEXT))
    g.replace(g.value("t"), g.value("t").Relu())  # The name moves to the new node.
    g.replace(g.value("u"), g.value("t").Exp())
    edited = g.build()
    assert re.search(r"# Scale it.\n  \S+ = Mul\(x, w\)\n", edited.to_text())
    assert "# doubled" in lost(edited)
    assert set(lost(edited)) <= {"# doubled", "# Doubles.", "# anything", "# exact"}


def test_comments_in_a_subgraph_outlast_an_edit_there():
    g = mk.Graph.from_model(
        mk.parse("""g (bool c, float x) => (float y) { y = If(c) <
          then_branch = a () => (float r) { r = Elu(x) <alpha = 1.0>  # soft
          },
          # Otherwise.
          else_branch = b () => (float r) { r = Neg(x)  # flipped
          }> }""")
    )
    g.nodes("Elu", nested=True)[0].attributes["alpha"] = 2.0
    text = g.build().to_text()
    assert "<alpha = 2.0>  # soft" in text and "Neg(x)  # flipped" in text
    assert "# Otherwise.\n    else_branch" in text
