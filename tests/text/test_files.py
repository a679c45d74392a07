"""Text as users meet it: through `load`, `save`, `check` and `print`."""

import numpy as np
import pytest

import modelkit as mk
from tests.support.same_model import differences


@pytest.mark.parametrize("external_data", [False, True])
def test_save_and_load(tmp_path, external_data):
    model = mk.parse("g (float[N,900] x) => (float[N,900] y) { y = Add(x, w) }").proto
    model.graph.initializer.append(mk.tensor(np.arange(900) / 7, mk.float32, name="w"))
    path = tmp_path / "m.onnxtxt"
    mk.Model(model).save(path, external_data=external_data)
    assert ('"location"' in path.read_text("utf-8")) == external_data
    assert differences(model, mk.load(path).proto) == []
    with pytest.raises(mk.ParseError, match="to_text"):
        mk.parse(str(mk.load(path)))


@pytest.mark.parametrize(
    ("node", "named"),
    [("y = Add(x, ghost)", "ghost"), ("y = Rleu(x)", "Relu"), ("y = Add(x, z)", "float[3]")],
)
def test_an_error_of_meaning_is_reported_at_its_line(tmp_path, node, named):
    path = tmp_path / "m.onnxtxt"
    path.write_text(f"g (float[2] x, float[3] z) => (float[2] y) {{\n  {node}\n}}\n")
    with pytest.raises(mk.CheckError) as caught:
        mk.load(path).check()
    summary, line, caret = str(caught.value).split("\n")[:3]
    assert summary.startswith(f"{path}:2:")
    assert (line.strip(), caret.strip()) == (node, "^")
    assert named in str(caught.value)
