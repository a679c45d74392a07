"""A `Model` never changes, and a load sees one whole model."""

import builtins
import pickle
import random
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest

import modelkit as mk
from modelkit.storage import load as loading
from tests.support.generated import generate, seeds
from tests.support.models import weighted


def read_only(array):
    array.flags.writeable = False
    return array


def mapped(folder, mode):
    np.ones(600, np.float32).tofile(file := folder / f"{len(list(folder.iterdir()))}.bin")
    return np.memmap(file, np.float32, mode)


def viewed(view):
    return lambda folder: (view(base := np.ones(600, np.float32)), base)


def buffered(folder):
    buffer = bytearray(np.ones(600, np.float32))
    return np.frombuffer(memoryview(buffer).toreadonly(), "f4"), np.frombuffer(buffer, "f4")


SOURCES = {
    "plain": viewed(lambda base: base),
    "frozen for a while": viewed(read_only),
    "read-only view": viewed(lambda base: read_only(base[::-1])),
    "broadcast": viewed(lambda base: np.broadcast_to(base[:1], 600)),
    "window": viewed(lambda base: np.lib.stride_tricks.sliding_window_view(base, 600)[0]),
    "DLPack": viewed(lambda base: read_only(np.from_dlpack(base))),
    "buffer": buffered,
    "copy of a map": lambda folder: (copy := mapped(folder, "r").copy(), copy),
    "writeable map": lambda folder: (read_only((map := mapped(folder, "r+"))[:]), map),
    "copy-on-write map": lambda folder: (map := mapped(folder, "c"), map),
}
"""Each gives 600 ones, and an array through which they can be changed."""


def scribble(value):
    """Overwrite an array, and all that it is a view of, as far as NumPy allows."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            scribble(item)
    elif isinstance(value, np.ndarray):
        scribble(value.base)
        with suppress(ValueError):
            value.flags.writeable = True
            value[...] = 7


@pytest.mark.parametrize("source", SOURCES)
def test_a_constant_keeps_the_values_that_it_had_when_it_was_used(source, tmp_path):
    array, handle = SOURCES[source](tmp_path)
    g = mk.Graph("g")
    x = g.input("x", mk.float32[600])
    g.output("before", x * array)
    scribble(handle)
    results = g.output("after", x * array).build().run({"x": np.ones(600, np.float32)})
    assert (set(results["before"]), set(results["after"])) == ({1}, {7})


def test_a_read_only_map_and_a_broadcast_cost_no_copy(tmp_path):
    map, g = mapped(tmp_path, "r"), mk.Graph("g")
    g.output("a", g.initializer("map", map.reshape(2, -1).T))
    g.output("b", g.initializer("wide", np.broadcast_to(np.ones(3), (10**6, 3))))
    weights = g.build().with_metadata(key="value").weights
    assert np.shares_memory(weights["map"], map) and weights["wide"].strides[0] == 0


@pytest.mark.filterwarnings("ignore")
def test_nothing_that_goes_into_a_model_or_comes_out_can_change_it(tmp_path):
    for seed in seeds(20):
        case, chance = generate(seed, steps=3, feeds=1), random.Random(seed)
        (folder := tmp_path / str(seed)).mkdir()
        (first, handle), (second, other) = (
            f(folder) for f in chance.sample([*SOURCES.values()], 2)
        )
        g = mk.Graph.from_model(opened := mk.Model(case.proto))
        g.output("extra", g.initializer("first", first) + g.initializer("second", first))
        built = g.build().with_weights({"second": second})
        built.save(folder / "m.onnx", external_data=True)
        models = [opened, built, mk.load(folder / "m.onnx")]
        models.append(pickle.loads(pickle.dumps(built, protocol=chance.choice([4, 5]))))
        before = [model.to_bytes() for model in models]

        case.proto.Clear()
        g.output("later", g.value("first") * 2).build()
        mk.Model(weighted()).save(folder / "m.onnx", external_data=True)
        for model in models:
            scribble([handle, other, dict(model.weights), model.run(case.feeds[0])])
            model.proto.graph.Clear()
            model.infer_types(strict=False).inline_functions().sort_nodes().with_metadata(a="b")
        assert [model.to_bytes() for model in models] == before, seed


def numbered(value):
    """Models whose data files differ in their lengths too."""
    return mk.Model(weighted(value, 1000 + value % 2)).with_metadata(value=str(value))


def assert_whole(model):
    assert model.weights["w"][1] == int(model.metadata["value"])


@pytest.mark.parametrize(("value", "external_data"), [(2, True), (3, True), (2, False)])
def test_a_save_between_the_model_and_its_data_is_noticed(
    tmp_path, monkeypatch, value, external_data
):
    numbered(1).save(path := tmp_path / "m.onnx", external_data=True)

    def save_first(file, mode):
        if file.suffix == ".data":
            monkeypatch.undo()
            numbered(value).save(path, external_data=external_data)
        return builtins.open(file, mode)

    monkeypatch.setattr(loading, "open", save_first, raising=False)
    assert_whole(model := mk.load(path))
    assert model.metadata["value"] == str(value)


@pytest.mark.skipif(sys.platform == "win32", reason="an open file cannot be replaced")
def test_loads_among_saves_see_whole_models(tmp_path):
    numbered(0).save(path := tmp_path / "m.onnx", external_data=True)

    def save_many():
        for value in seeds(12):
            numbered(value).save(path, external_data=value % 5 > 0)

    saver = threading.Thread(target=save_many)
    saver.start()
    while saver.is_alive():
        assert_whole(mk.load(path))
    assert mk.load(path).metadata["value"] == str(seeds(12)[-1])
