"""Whatever loads gives a result or a `ModelkitError`, in every operation and every command."""

import pickle
import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import modelkit as mk
from modelkit.cli import app
from tests.support.generated import generate, seeds
from tests.support.models import weighted
from tests.support.mutation import mutate_bytes, mutate_fields, with_latin1_notes

pytestmark = pytest.mark.filterwarnings("ignore")


def edited(model):
    g = mk.Graph.from_model(model)
    for node in g.nodes(nested=True):
        repr(node), dict(node.attributes)
        [value.const_value for value in (*node.inputs, *node.outputs) if value is not None]
    for node in g.nodes()[:1]:
        for value in node.outputs[:1]:
            with suppress(mk.BuildError):
                g.replace(value, mk.op.Identity(value))
    return g.build()


def inlined(model):
    g = mk.Graph("outer", opset=max(9, min(23, model.opsets.get("", 21))))
    model.sort_nodes()  # The types of a damaged model are not fit to declare an input.
    return mk.inline(model, *(g.input(f"in{i}", t) for i, t in enumerate(model.inputs.values())))


def saved(model, name, **options):
    model.save(name, **options)
    try:
        return mk.load(name)
    except mk.ModelkitError as error:
        raise AssertionError(f"what was saved does not load: {error}") from error


OPERATIONS = {
    "describe": lambda m, case: (repr(m), m.opsets, m.metadata, m.proto, m._repr_html_()),
    "pickle": lambda m, case: pickle.loads(pickle.dumps(m)),
    "weights": lambda m, case: m.with_weights(dict(m.weights)),
    "check": lambda m, case: m.check(),
    "run": lambda m, case: mk.Session(m, max_trips=20).run(None, case.feeds[0]),
    "infer_types": lambda m, case: (m.infer_types(strict=False), m.infer_types()),
    "to_text": lambda m, case: (m.to_text(), m.to_text(portable=True)),
    "to_bytes": lambda m, case: m.to_bytes(),
    "save": lambda m, case: saved(m, "saved.onnx", external_data=True),
    "save text": lambda m, case: saved(m, "saved.onnxtxt"),
    "rename": lambda m, case: m.rename({v.name: "renamed" for v in case.proto.graph.input[:1]}),
    "extract": lambda m, case: m.extract(list(m.inputs), list(m.outputs)[:1]),
    "older opset": lambda m, case: m.with_opset(max(9, case.opset - 6)),
    "newer opset": lambda m, case: m.with_opset(23),
    "with_dims": lambda m, case: m.with_dims(N=2),
    "with_inputs": lambda m, case: m.with_inputs(dict.fromkeys(m.inputs, mk.float32["B", 3])),
    "rewrite": lambda m, case: mk.rewrite(m, [mk.Rule(lambda x: x.Neg(), lambda x: x * -1)]),
    "with_metadata": lambda m, case: m.with_metadata(key="value"),
    "inline_functions": lambda m, case: m.inline_functions(),
    "sort_nodes": lambda m, case: m.sort_nodes(),
    "diff": lambda m, case: (mk.diff(m, case.proto), mk.diff(case.proto, m)),
    "draw": lambda m, case: mk.draw(m, "dot", max_nodes=10 + case.seed % 2 * 100),
    "to_python": lambda m, case: mk.to_python(m),
    "from_model": lambda m, case: edited(m),
    "inline": lambda m, case: inlined(m),
    "shrink": lambda m, case: case.seed % 8 or mk.shrink(m, lambda _: True, inputs=case.feeds[0]),
    "verify": lambda m, case: mk.verify(m, case.proto, trials=1, max_trips=20),
}

COMMANDS = [
    "check m.onnx --run --max-trips 20 --json",
    "print m.onnx --short",
    "run m.onnx --max-trips 20 --find-nan",
    "run m.onnx --max-trips 20 -o out.json",
    "verify m.onnx --against m.onnx --trials 1 --max-trips 20",
    "convert m.onnx out.json",
    "extract m.onnx --to {output}",
    "diff m.onnx m.onnx --json",
    "info m.onnx",
    "info m.onnx --json",
    "draw m.onnx",
    "to-python m.onnx out.py",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def damaged(seed):
    """A generated model with a weight that is large enough to be held, and its damaged bytes."""
    case, chance = generate(seed, steps=3, feeds=1), random.Random(seed)
    if seed % 4 == 0:
        return case, mutate_bytes(case.proto.SerializeToString(), chance)
    if seed % 4 == 1:
        case.proto.graph.initializer.append(mk.tensor(np.ones(300, np.float32), name="large"))
    return case, mutate_fields(case.proto, chance).SerializeToString()


def assert_operations_work(data, case):
    with suppress(mk.StorageError):
        model = mk.Model.from_bytes(data)
        for operation in OPERATIONS.values():
            with suppress(mk.ModelkitError):
                operation(model, case)


def assert_commands_work(data, case):
    Path("m.onnx").write_bytes(data)
    for command in COMMANDS:
        words = command.format(output=case.proto.graph.output[0].name).split()
        assert CliRunner().invoke(app, words, catch_exceptions=False).exit_code in (0, 1, 2)


@pytest.mark.parametrize("seed", seeds(40))
def test_every_operation_gives_a_result_or_a_modelkit_error(seed):
    case, data = damaged(seed)
    assert_operations_work(data, case)


@pytest.mark.parametrize("seed", seeds(4))
def test_every_command_ends_with_a_status(seed):
    case, data = damaged(1_000_000 + seed)
    assert_commands_work(data, case)


def test_a_damaged_file_of_any_format_loads_or_is_refused(tmp_path):
    model, files = mk.Model(weighted(size=300)), {}
    for suffix in (".onnx", ".onnxtxt", ".json", ".textproto"):
        model.save(file := tmp_path / f"m{suffix}", external_data=True)
        files[file] = file.read_bytes()
    proto, refused = onnx.load("m.onnx", load_external_data=False), 0
    for seed in seeds(100):
        chance = random.Random(seed)
        file = chance.choice(list(files))
        if file.suffix == ".onnx" and seed % 3:
            file.write_bytes(mutate_fields(proto, chance).SerializeToString())
        else:
            file.write_bytes(mutate_bytes(files[file], chance))
        try:
            dict(mk.load(file).weights)
        except mk.ModelkitError:
            refused += 1
    assert 0 < refused < len(seeds(100))


@pytest.mark.parametrize("seed", seeds(3))
def test_notes_in_another_encoding_break_nothing(seed):
    case = generate(seed, feeds=1)
    assert_operations_work(with_latin1_notes(case.proto), case)


def test_a_tensor_of_absurd_size_breaks_nothing():
    case = generate(0, steps=1, feeds=1)
    case.proto.graph.initializer.add(name="vast", data_type=1, dims=[2**62] * 300, raw_data=b"1234")
    assert_operations_work(data := case.proto.SerializeToString(), case)
    assert_commands_work(data, case)


def with_bytes(old, new):
    text = 'g (float[2] x) => (float[2] y) { ["first"] inner = Neg(x)  y = Relu(inner) }'
    data = mk.parse(text).with_metadata(note="text").to_bytes().replace(old, new)
    return mk.Model(onnx.ModelProto.FromString(data)), data


def test_a_name_that_is_not_utf8_is_kept_and_shown_but_stops_a_transform():
    model, data = with_bytes(b"inner", b"inn\xe9r")
    assert model.to_bytes() == data
    assert model.run({"x": [1, -2]})["y"].tolist() == [0, 2]
    assert "Relu" in mk.draw(model)
    for operation in (model.check, model.sort_nodes, lambda: mk.Graph.from_model(model)):
        with pytest.raises(mk.CheckError, match=r"b'inn\\xe9r' at graph.node.* is not UTF-8"):
            operation()


@pytest.mark.parametrize("word", [b"first", b"text"])
def test_a_note_in_another_encoding_stops_no_transform(word):
    model, data = with_bytes(word, b"\xe9" + word[1:])
    assert model.sort_nodes().rename({"x": "a"}).rename({"a": "x"}).to_bytes() == data
    assert [node.op_type for node in mk.Graph.from_model(model).nodes()] == ["Neg", "Relu"]
    assert inlined(model).type == mk.float32[2]


def test_a_surrogate_is_refused_where_onnx_needs_utf8():
    model, name = with_bytes(b"", b"")[0], "caf\udce9"
    for call in (
        lambda: model.with_metadata(source=name),
        lambda: model.rename({"x": name}),
        lambda: mk.float32[name],
        lambda: mk.tensor(1, name=name),
        lambda: mk.tensor(["\ud800"]),
        lambda: mk.sparse_tensor([1.0], name=name),
        lambda: mk.sequence([], name=name),
        lambda: mk.optional(None, name=name),
        lambda: mk.mapping({}, name=name),
        lambda: mk.attribute(name, 1),
        lambda: mk.node("Relu", [name], ["y"]),
        lambda: mk.node("Relu", ["x"], ["y"], doc=name),
        lambda: mk.value_info(name, mk.float32),
    ):
        with pytest.raises(mk.BuildError, match="not UTF-8"):
            call()
