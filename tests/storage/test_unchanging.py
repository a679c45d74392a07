"""A `Model` never changes, and a load sees one whole model."""

import builtins
import os
import pickle
import random
import re
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import modelkit as mk
from modelkit.storage import load as loading
from tests.support.generated import generate, seeds
from tests.support.models import weighted

LARGE = 300_000
"""So many floats make a file that is mapped."""


def read_only(array):
    array.flags.writeable = False
    return array


def mapped(folder, mode, size=600):
    np.ones(size, np.float32).tofile(file := folder / f"{len(list(folder.iterdir()))}.bin")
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
    map, g = mapped(tmp_path, "r", LARGE), mk.Graph("g")
    g.output("a", g.initializer("map", map.reshape(2, -1).T))
    g.output("b", g.initializer("wide", np.broadcast_to(np.ones(3), (10**6, 3))))
    model = g.build().with_metadata(key="value")
    assert any(np.shares_memory(held, map) for held in model.bundle.weights.values())
    assert model.weights["wide"].strides[0] == 0


def scaling(fill):
    return mk.trace(lambda x: x * np.full(LARGE, fill, np.float32), mk.float32)


def overwrite_keeping_the_time(file):
    before = file.stat()
    with open(file, "r+b") as stream:
        stream.write(bytes(4))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


USES = {
    "run": lambda model: model.run({"x": 1}),
    "weights": lambda model: dict(model.weights),
    "proto": lambda model: model.proto,
    "text": lambda model: model.to_text(),
    "save": lambda model: model.save("copy.onnx", external_data=True),
    "pickle": pickle.dumps,
    "to_python": mk.to_python,
    "diff": lambda model: mk.diff(model, scaling(1)),
    "edit": lambda model: mk.Graph.from_model(model).build().run({"x": 1}),
    "inline": lambda model: mk.trace(lambda x: mk.inline(model, x), mk.float32).to_bytes(),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("change", [lambda file: file.write_bytes(b""), overwrite_keeping_the_time])
@pytest.mark.parametrize("is_loaded", [True, False])
def test_a_mapped_file_that_has_changed_is_an_error(use, change, is_loaded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scaling(1).save("m.onnx", external_data=True)
    map = np.memmap("m.onnx.data", np.float32, "r")
    model = mk.load("m.onnx") if is_loaded else mk.trace(lambda x: x * map, mk.float32)
    [(name, taken)] = model.weights.items()
    constant = mk.Graph.from_model(model).value(name).const_value
    model.run({"x": 1})
    change(tmp_path / "m.onnx.data")
    with pytest.raises(mk.StorageError, match=r"m\.onnx\.data has changed"):
        USES[use](model)
    assert taken[0] == constant[0] == 1 and not (tmp_path / "copy.onnx").exists()


def test_a_mapped_file_may_be_renamed_linked_or_replaced(tmp_path):
    scaling(1).save(path := tmp_path / "m.onnx", external_data=True)
    model, data = mk.load(path), tmp_path / "m.onnx.data"
    for act in (lambda: data.chmod(0o600), lambda: os.link(data, tmp_path / "a"), data.unlink):
        act()
        assert model.run({"x": 3})["output"][0] == 3


def test_a_map_whose_path_is_now_another_file_s_is_copied(tmp_path):
    map = mapped(tmp_path, "r", LARGE)
    old = (path := Path(map.filename)).rename(tmp_path / "old")
    shutil.copy(old, path)
    model = mk.Graph("g").output("y", map).build()
    old.write_bytes(bytes(map.nbytes))
    assert model.run()["y"][0] == 1


def test_a_large_array_is_copied_though_it_is_read_only_or_lies_in_bytes():
    frozen = read_only(np.ones(LARGE, np.float32))
    for array in (frozen, pickle.loads(pickle.dumps(frozen.copy(), protocol=4))):
        model = mk.Graph("g").output("y", array).build()
        if not array.flags.writeable:
            array.flags.writeable = True
        array[0] = 7
        assert model.run()["y"][0] == 1


def test_a_pickle_holds_no_path_or_source(tmp_path):
    traced = mk.trace(lambda x: x * 2, mk.float32)  # A remark.
    traced.save(tmp_path / "m.onnxtxt")
    for model in (traced, mk.load(tmp_path / "m.onnxtxt")):
        data = pickle.dumps(model)
        assert not re.search(rb"A remark|Mul\(|onnxtxt|test_unchanging", data)
        assert mk.diff(pickle.loads(data), model) == []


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
