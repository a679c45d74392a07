import re
import shutil
import sys
from xml.etree import ElementTree

import pytest
from onnx import helper

import modelkit as mk
from tests.support.verifying import CHAIN, FUNCTION, LOOP

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz's dot is not on PATH")

AWKWARD = [
    "<b>bold</b> <img src=x>",
    'a"]; n0 --> n1 \\N \\',
    "`**md**` _it_ $$x^2$$ fa:fa-car",
    "&amp; #quot; %%{init}%% |",
    "1. www.example.org end",
]


def named(name):
    node = mk.node(name, [name], ["y"], domain="d", doc=name, name=f"{name}/n", text=name)
    sides = [mk.value_info(name, mk.float32[name])], [mk.value_info("y", mk.float32)]
    return helper.make_model(helper.make_graph([node], name, *sides))


def layers(count, size, prefix="layer{}/"):
    g = mk.Graph("deep")
    x = g.input("x", mk.float32["N"])
    for layer in range(count):
        for step in range(size):
            x = x.Neg().named(f"{prefix.format(layer)}v{layer}_{step}")
    return g.output("y", x.Abs()).build()


def test_mermaid_shows_types_constants_and_attributes():
    assert mk.draw(mk.parse(CHAIN)).splitlines()[:8] == [
        "flowchart TD",
        '  n0(["x"]):::port',
        '  n1["Mul<br>float[3] {1.0, 2.0, 3.0}"]:::operator',
        '  n2["Erf"]:::operator',
        '  n3["LeakyRelu<br>alpha = 0.1"]:::operator',
        '  n4["Add"]:::operator',
        '  n5(["y"]):::port',
        '  n0 -->|"float[N,3]"| n1',
    ]


def test_a_subgraph_is_a_box_and_captures_are_arrows():
    picture = mk.draw(mk.parse(LOOP), "dot")
    box = re.search(r'subgraph cluster_\w+ \{\n.*label="body"(.|\n)*?\n  \}', picture)[0]
    add = re.search(r'(\w+) \[label="Add"', box)[1]
    assert f'n0 -> {add} [label=" float[N,3]"]' in picture


@pytest.mark.parametrize(
    ("text", "marked"), [(LOOP, ["Erf<br>bent", "Loop"]), (FUNCTION, ["my#46;Act"] * 2)], ids=len
)
def test_a_marked_node_and_those_around_it_stand_out(text, marked):
    found = re.findall(r'\["(.*)"\]:::marked', mk.draw(mk.parse(text), mark="bent"))
    assert len(found) == 2 and all(map(str.startswith, found, marked))


def test_scopes_fold_when_the_model_is_large():
    assert ":::folded" not in mk.draw(layers(3, 5))
    model = layers(6, 20)
    assert mk.draw(model).count("<br>20 nodes<br>20 Neg") == 6
    assert ":::folded" not in mk.draw(model, max_nodes=None) + mk.draw(model, depth=1)
    marked = mk.draw(model, mark="layer2/v2_7")
    assert marked.count(":::folded") == 5 and marked.count(":::marked") == 1


def test_a_large_model_without_scopes_folds_too():
    picture = mk.draw(layers(1, 3000, prefix=""), mark="v0_1234")
    assert picture.count(":::") < 30 and picture.count(":::marked") == 1
    assert sum(map(int, re.findall(r"(\d+) nodes", picture))) == 3000


@pytest.mark.parametrize("name", AWKWARD)
def test_names_stay_text_in_mermaid(name):
    label = re.search(r'n0\(\["(.*)"\]\):::port', mk.draw(named(name)))[1]
    assert not re.search(r'[<>"`*$&%|:#\\]', re.sub(r"#\d+;", "", label))
    assert re.sub(r"#(\d+);", lambda match: chr(int(match[1])), label) == name


@needs_dot
@pytest.mark.parametrize("name", AWKWARD)
def test_names_stay_text_in_svg(name):
    root = ElementTree.fromstring(mk.draw(named(name), "svg"))
    links = root.findall(".//{*}a")
    texts = [part.text.replace("\xa0", " ") for part in root.findall(".//{*}text")]
    assert name in texts and f"text = {name}" in texts
    assert name in [link.get("{http://www.w3.org/1999/xlink}title")[-len(name) :] for link in links]
    assert not root.findall(".//{*}img") and not root.findall(".//{*}b")


@pytest.mark.parametrize("format", ["mermaid", "dot"])
def test_control_characters_are_spelt_out(format):
    picture = mk.draw(named("a\x1b[2J\nb"), format)
    assert "\x1b" not in picture and "x1b[2J" in picture


def test_an_invalid_model_can_be_drawn():
    assert "undefined z" in mk.draw(mk.parse("g (float x) => (float y) { y = Nope(x, z) }"))


def test_what_svg_lacks_is_explained(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(mk.ModelkitError, match="`dot` program"):
        mk.draw(mk.parse(CHAIN), "svg")
    monkeypatch.setitem(sys.modules, "graphviz", None)
    with pytest.raises(mk.ModelkitError, match=r'pip install "\.\[graphviz\]"'):
        mk.draw(mk.parse(CHAIN), "svg")


@pytest.mark.parametrize("options", [{"format": "png"}, {"mark": "nope"}, {"max_nodes": 0}])
def test_wrong_options_are_refused(options):
    with pytest.raises(ValueError, match=str(*options.values())):
        mk.draw(mk.parse(CHAIN), **options)


@pytest.mark.download
def test_minilm_folds_to_its_layers(minilm_path):
    picture = mk.draw(minilm_path)
    assert all(f'[["layer.{layer}<br>' in picture for layer in range(6))
