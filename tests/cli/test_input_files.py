"""Files of inputs as people save them, and wrong or damaged ones."""

import io
import json
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import modelkit as mk
from modelkit.cli import app
from modelkit.cli.files import read_feeds
from tests.support.generated import seeds
from tests.support.mutation import mutate_bytes, mutate_fields

X = np.float32([[1, -2, 3]])
SUBTRACT = mk.parse("g (float[N,3] x, float[N,3] z) => (float[N,3] y) { y = Sub(x, z) }")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.onnx").write_bytes(SUBTRACT.to_bytes())


def run(*arguments):
    return CliRunner().invoke(app, ["run", "m.onnx", "--json", *arguments], catch_exceptions=False)


def saved(save, *arrays, **named):
    save(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


def archive(*members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as file:
        for name, data in members:
            file.writestr(zipfile.ZipInfo(name), data)
    return stream.getvalue()


NPY = saved(np.save, X)


@pytest.mark.parametrize(
    "data",
    [
        saved(np.savez, 3 * X, X),
        saved(np.savez_compressed, z=X, x=3 * X),
        saved(np.savez, x=(3 * X).astype(">f4"), z=np.asfortranarray(X)),
    ],
    ids=["unnamed", "compressed", "layouts"],
)
def test_an_npz_is_read_however_it_was_saved(data):
    Path("x.npz").write_bytes(data)
    assert json.loads(run("x.npz").stdout) == {"y": (2 * X).tolist()}


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("x.npz", saved(np.savez, X, X, X), "3 arrays, for 2 inputs"),
        ("x.npz", archive(("model/data.pkl", b"\x80\2")), "'model/data.pkl' is not a NumPy array"),
        ("x.npz", archive(("x.npy", NPY), ("x", NPY)), "appears twice"),
        ("x.npz", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("x.npy", NPY.replace(b"(1, 3), }" + b" " * 15, b"(1, 3" + b"0" * 15 + b"), }"), "header"),
        ("x.json", NPY, "needs the suffix .npy"),
        ("x.json", b"<!doctype html><html>", "web page"),
        ("x.json", b"[[1e999, 2, 3]]", "1e999 is too large"),
        ("x.pb", SUBTRACT.to_bytes(), "cannot read x.pb"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused_with_its_cause(name, data, words):
    Path(name).write_bytes(data)
    result = run(name)
    assert result.exit_code == 2 and words in result.stderr


VALUES = [
    ("float[N,3]", mk.tensor(X), X.tolist()),
    ("int4[2]", mk.tensor([1, -2], mk.int4), [1, -2]),
    ("complex64[1]", mk.tensor([1j]), [[0, 1]]),
    ("string[2]", mk.tensor(["a", "é"]), ["a", "é"]),
    ("seq(int64[?])", mk.sequence([[1], [2, 3]]), [[1], [2, 3]]),
    ("optional(bool[1])", mk.optional([True]), [True]),
    ("map(int64, float)", mk.mapping({1: 0.5}), {"1": 0.5}),
    ("sparse_tensor(float[1,3])", mk.sparse_tensor(X), X.tolist()),
]


def damaged_file(chance):
    """A type, and a damaged file that held a value of that type or of another."""
    type, proto, plain = chance.choice(VALUES)
    type = type if chance.random() < 0.8 else chance.choice(VALUES)[0]
    suffix, data = chance.choice(
        [
            (".npy", NPY),
            (".npz", archive(("x.npy", NPY))),
            (".npz", archive(("x.npy", mutate_bytes(NPY, chance)))),
            (".json", json.dumps({"x": plain}).encode()),
            (".pb", proto.SerializeToString()),
            (".pb", mutate_fields(proto, chance).SerializeToString()),
        ]
    )
    return type, f"x{suffix}", mutate_bytes(data, chance) if chance.random() < 0.7 else data


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_a_result_or_a_modelkit_error():
    text = "g ({0} x) => ({0} x) {{}}"
    models = {type: mk.parse(text.format(type)) for type, _, _ in VALUES}
    refused = 0
    for seed in seeds(400):
        type, name, data = damaged_file(random.Random(seed))
        Path(name).write_bytes(data)
        try:
            models[type].run(read_feeds([name], models[type]))
        except mk.ModelkitError:
            refused += 1
    assert 0 < refused < len(seeds(400))
