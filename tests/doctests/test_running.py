"""`modelkit test` on text files and Markdown pages."""

import re
import textwrap
from pathlib import Path

import pytest

from tests.support.commands import SAVED_AS, modelkit

PICK = "pick (float[N] x, int64 i) => (float y) { t = Neg(x) y = Gather(x, i) }\n\n"
GIVEN = "#> x = float[2] {1.5, -2}\n#> i = int64 {1}\n"
FAILING = GIVEN.replace("{1}", "{7}")
ON_PEER = ("--against", "onnxruntime")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tried(text, *options, name="m.onnxtxt"):
    Path(name).write_bytes(text.encode())
    return modelkit("test", name, *options)


@pytest.mark.parametrize("options", [(), ON_PEER])
def test_values_inner_values_and_errors(options):
    examples = [
        GIVEN + "#< y = float {-2.0001}\n#< t = float[2] {-1.5, 2}\n",
        FAILING + "#< error: out of bounds\n",
        FAILING + "#< error\n",
    ]
    assert tried(PICK + "\n".join(examples), *options) == (0, "m.onnxtxt: 3 passed\n")


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_failure_points_at_the_expectation_and_shows_both_values(way):
    status, said = tried(SAVED_AS[way](PICK + GIVEN + "#< y = float {-2.001}\n"))
    assert status == 1 and said.startswith("m.onnxtxt:5:1: 'y' is not as expected")
    assert "  expected: float {-2.001}\n  got:      float {-2.0}\nm.onnxtxt: 1 failed\n" in said
    assert modelkit("test", "m.onnxtxt", "--rtol", "0.01")[0] == 0


@pytest.mark.parametrize("options", [(), ON_PEER])
@pytest.mark.parametrize(
    ("example", "line", "message"),
    [
        (GIVEN + "#< y = double {-2}", 5, "dtype differs"),
        (GIVEN + "#< y = float[1] {-2}", 5, "shape differs"),
        (GIVEN + "#< error: out of bounds", 5, "but the model ran"),
        (FAILING + "#< y = float {1}", 5, "the run failed"),
        (GIVEN + "#< yy = float {1}", 5, "did you mean y?"),
        (GIVEN, 3, "expects nothing"),
        (GIVEN.replace("int64", "int32") + "#< error", 4, "must be int64"),
        (GIVEN.replace("> i", "> ii") + "#< error", 4, "no input 'ii'"),
        ("#> i = int64 {1}\n#< error", 3, "does not give the input 'x'"),
        ("#> i = int64 {1.5}\n#< error", 3, "not an integer"),
    ],
)
def test_what_does_not_pass(example, line, message, options):
    status, said = tried(PICK + example, *options)
    assert status == 1 and said.startswith(f"m.onnxtxt:{line}:") and message in said


def test_another_error_does_not_pass():
    status, said = tried(PICK + FAILING + "#< error: too large")
    assert status == 1 and "expected: too large" in said and "out of bounds" in said


def test_finding_no_example_is_a_failure():
    assert tried(PICK)[0] == modelkit("test", ".")[0] == 1
    assert "found no example" in modelkit("test", ".")[1]
    Path("sub").mkdir()
    Path("sub/n.onnxtxt").write_text(PICK + GIVEN + "#< y = float {-2}")
    assert modelkit("test", ".") == (0, "sub/n.onnxtxt: 1 passed\n")
    assert tried(PICK.replace("Neg", "Ngee"))[0] == modelkit("test", ".")[0] == 1
    assert modelkit("test", "missing.onnxtxt")[0] == 2


def test_a_loop_that_does_not_end_is_no_expected_error():
    text = """g (bool c) => (bool y) {
      y = Loop(, c, c) <body = b (int64 i, bool go, bool v) => (bool on, bool w) {
        on = Identity(go) w = Not(v) }>
    }
    #> c = bool {1}
    #< error"""
    status, said = tried(text, "--max-trips", "5", "--update")
    assert status == 1 and "--max-trips" in said and Path("m.onnxtxt").read_text() == text


@pytest.mark.parametrize("options", [(), ON_PEER])
def test_sequences_maps_and_optionals(options):
    text = """g (float[1,2] p, seq(float[N]) s, optional(float[1]) o)
      => (seq(map(int64, float)) m, seq(float[N]) t, bool has) {
      m = ai.onnx.ml.ZipMap(p) <classlabels_int64s = [3, 4]>
      t = SequenceErase(s)
      has = OptionalHasElement(o)
    }
    #> p = float[1,2] {0.1, 0.9}
    #> s = [float[1] {1}, float[1] {2}]
    #> o = none
    """
    assert tried(text, "--update", *options) == (0, "m.onnxtxt: 1 updated\n")
    written = "#< m = [{3: float {0.1}, 4: float {0.9}}]\n    #< t = [float[1] {1.0}]\n    #< has"
    assert written in Path("m.onnxtxt").read_text()
    assert modelkit("test", "m.onnxtxt")[0] == modelkit("test", "m.onnxtxt", *ON_PEER)[0] == 0


# Each example before and after `--update`.
UPDATES = [
    (GIVEN, GIVEN + "#< y = float {-2.0}\n"),
    (GIVEN + "#<y=float{-2.00001}\n",) * 2,
    (
        GIVEN + "#< t = float[2] {\n#<  0, 0}  # why\n# Kept.\n#< y = float {-2}\n",
        GIVEN + "#< t = float[2] {-1.5, 2.0}  # why\n# Kept.\n#< y = float {-2}\n",
    ),
    (GIVEN + "#< error: no\n", GIVEN + "#< y = float {-2.0}\n"),
    (FAILING + "#< y = float {1}  # why\n#< t = float {1}\n", FAILING + "#< error: WORDS\n# why\n"),
    ("#<\n" + GIVEN, "#< y = float {-2.0}\n" + GIVEN),
    (GIVEN, GIVEN + "#< y = float {-2.0}\n"),
]


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("margin", [None, "", "    ", "> "])
def test_update_writes_the_expectations_and_nothing_else(way, margin):
    def saved(examples):
        text = PICK + "\n".join(examples)
        if margin is not None:
            text = "!!! note\n\n" + textwrap.indent(f"```onnx\n{text}```\n", margin, lambda _: True)
        return SAVED_AS[way](text)

    name = "m.onnxtxt" if margin is None else "page.md"
    before, after = map(saved, zip(*UPDATES, strict=True))
    assert tried(before, "--update", name=name) == (0, f"{name}: 1 passed, 6 updated\n")
    written = Path(name).read_bytes().decode()
    words = written.partition("#< error: ")[2].splitlines()[0]
    assert "out of bounds" in words and written == after.replace("WORDS", words)
    assert modelkit("test", name) == (0, f"{name}: 7 passed\n")


def test_update_leaves_a_mistaken_example_failing():
    text = PICK + GIVEN.replace("int64", "float")
    assert tried(text, "--update")[0] == 1
    assert Path("m.onnxtxt").read_text() == text


def test_a_page_is_tested_at_its_own_lines():
    page = f"""# A page

````markdown
```onnx
not a model
```
````

```onnx fragment
y = Relu(x)
```

- An item:

  ~~~ {{.onnx title="A {{model}}"}}
{textwrap.indent(PICK + GIVEN, "  ")}  #< y = float {{5}}
  ~~~
"""
    status, said = tried(page, name="page.md")
    assert status == 1 and said.startswith("page.md:20:3: 'y' is not as expected")
    assert said.endswith("page.md: 1 failed\n")


def test_a_value_that_comes_through_half_precision_is_compared_so():
    text = """g (float x) => (float y, float z) {
      h = Cast(x) <to = 10> y = Cast(h) <to = 1> z = Identity(x)
    }
    #> x = float {0.1}
    """
    assert tried(text + "#< y = float {0.1}")[0] == 0
    assert tried(text + "#< y = float {0.11}")[0] == tried(text + "#< z = float {0.09998}")[0] == 1


def test_a_reproducer_is_a_whole_bug_report():
    # onnxruntime has no kernel for this type.
    text = "g (bfloat16[2] x) => (bfloat16[2] y) { t = Identity(x) y = Erf(t) }"
    Path("m.onnxtxt").write_text(text)
    assert modelkit("verify", "m.onnxtxt", "--reproducer", "bug.onnxtxt")[0] == 1
    assert modelkit("test", "bug.onnxtxt") == (0, "bug.onnxtxt: 1 passed\n")
    assert modelkit("test", "bug.onnxtxt", *ON_PEER)[0] == 1


def test_the_reproducer_of_a_node_gives_its_inputs_and_its_result():
    Path("m.onnxtxt").write_text("g (float[2] x) => (float[2] y) { t = Neg(x) y = Log(t) }")
    Path("x.json").write_text("[1, -1]")
    modelkit("run", "m.onnxtxt", "x.json", "--reproducer", "nan.onnxtxt")
    example = r"\n\n#> t = float\[2\] \{-1.0, 1.0\}\n#< y = float\[2\] \{-?nan, 0.0\}\n$"
    assert re.search(example, Path("nan.onnxtxt").read_text())
    assert modelkit("test", "nan.onnxtxt")[0] == modelkit("test", "nan.onnxtxt", *ON_PEER)[0] == 0


@pytest.mark.parametrize(
    ("prefix", "wrong", "message"),
    [("x", -1, "1 passed"), ("x", 2500, ":2502:1: input 'x2500'"), ("xx", -1, "no input 'xx3999'")],
)
def test_an_example_is_linear_in_its_inputs(prefix, wrong, message):
    inputs = ", ".join(f"float x{i}" for i in range(4000))
    given = (f"#> {prefix}{i} = float{'[1]' * (i == wrong)} {{1}}\n" for i in range(4000))
    model = f"g ({inputs}) => (float y) {{ y = Neg(x0) }}\n"
    assert message in tried(model + "".join(given) + "#< y = float {-1}\n")[1]
