"""Data files that several models use or that the user names, file objects, and other packages."""

import hashlib
import io
import shutil
import subprocess
import sys
import unittest
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx.backend.test
import onnx_ir
import pytest
from onnx.backend.test.case.test_case import TestCase as Case

import modelkit as mk
from tests.support.commands import modelkit
from tests.support.models import weighted


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(value, path="m.onnx", external_data=True):
    mk.Model(weighted(value)).save(path, external_data=external_data)


def value_in(file):
    return mk.load(file).weights["w"][1]


def names():
    return sorted(str(file) for file in Path().rglob("*") if file.is_file())


@pytest.mark.parametrize("copy", ["backup.onnx", "m.onnx.bak"])
@pytest.mark.parametrize("external_data", [True, False])
def test_a_save_leaves_the_data_that_a_copy_uses(copy, external_data):
    save(1)
    shutil.copy("m.onnx", copy)
    for value in (2, 3):
        save(value, external_data=external_data)
        assert (value_in(copy), value_in("m.onnx")) == (1, value)
    assert len(names()) == 3 + external_data


@pytest.mark.parametrize("name", ["w.bin", "weights/w.bin"])
def test_the_data_file_can_be_named(name):
    Path("weights").mkdir()
    for value in (1, 2):
        save(value, external_data=Path(name))
        assert names() == ["m.onnx", name] and value_in("m.onnx") == value
    assert mk.diff(onnx.load("m.onnx"), weighted(2)) == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("../w.bin", "outside"),
        ("/w.bin", "absolute"),
        ("m.onnx", "own file"),
        (".m.onnx.tmp", "own file"),
        ("none/w.bin", "does not exist"),
        ("other.onnx.data", "other.onnx uses it"),
    ],
)
def test_a_wrong_name_for_the_data_is_refused(name, words):
    save(1, "other.onnx")
    with pytest.raises(mk.StorageError, match=words):
        save(2, external_data=name)
    assert names() == ["other.onnx", "other.onnx.data"] and value_in("other.onnx") == 1


def test_a_checksum_is_checked():
    save(1)
    proto, data = onnx.load("m.onnx", load_external_data=False), Path("m.onnx.data")
    digest = hashlib.sha1(data.read_bytes()).hexdigest().upper()
    proto.graph.initializer[0].external_data.add(key="checksum", value=digest)
    Path("m.onnx").write_bytes(proto.SerializeToString())
    assert value_in("m.onnx") == 1
    data.write_bytes(bytes(data.stat().st_size))
    with pytest.raises(mk.StorageError, match="checksum"):
        mk.load("m.onnx")


def test_a_link_into_a_folder_named_blobs_is_followed():
    Path("blobs").mkdir()
    save(1, "blobs/m.onnx", False)
    Path("m.onnx").symlink_to("blobs/m.onnx")
    save(2, external_data=False)
    assert value_in("blobs/m.onnx") == 2


def test_file_objects():
    save(1)
    with open("m.onnx", "rb") as file:
        model = mk.load(file)
    model.save(memory := io.BytesIO())
    with open("m.onnxtxt", "wb") as file:
        model.save(file)
    assert value_in(io.BytesIO(memory.getvalue())) == value_in("m.onnxtxt") == 1
    with pytest.raises(mk.StorageError, match="needs a path"):
        model.save(io.BytesIO(), external_data=True)
    with pytest.raises(mk.BuildError, match="binary"):
        model.save(io.StringIO())
    with pytest.raises(mk.StorageError, match="closed"):
        model.save(file)


def test_a_member_of_an_archive_takes_no_data_from_the_working_directory():
    save(1)
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("m.onnx")
    with zipfile.ZipFile("a.zip") as archive, pytest.raises(mk.BuildError, match="not loaded"):
        value_in(archive.open("m.onnx"))


@pytest.mark.parametrize("external_data", [True, False])
def test_whatever_takes_a_model_takes_one_of_onnx_ir(external_data):
    Path("sub").mkdir()
    save(2, "sub/m.onnx", external_data)
    theirs = onnx_ir.load("sub/m.onnx")
    assert mk.Model(theirs).weights["w"][1] == 2 and mk.diff(theirs, theirs) == []
    assert mk.Session(theirs).run(None, {"x": 1})[0][1] == 4
    assert "= Mul(" in mk.text.to_text(theirs)
    assert mk.verify(mk.simplify(theirs), theirs).passed


def test_onnx_ir_is_not_imported():
    code = "import sys, modelkit as mk; mk.Model(mk.trace(abs, mk.float32)); print(*sys.modules)"
    assert b"onnx_ir" not in subprocess.check_output([sys.executable, "-c", code])


CASE = """g (float[N] x, seq(float[?]) s, optional(float[1]) o, string[1] w, float k = {2})
    => (float[N] y, seq(float[?]) t, bool has, string[1] v) {
  y = Mul(x, k)
  t = SequenceInsert(s, x)
  has = OptionalHasElement(o)
  v = Identity(w)
}"""
FEEDS = [
    {"x": [1, 2], "s": [], "w": ["é"]},
    {"x": [3], "s": [np.ones(2, np.float32)], "o": [1], "w": ["a"], "k": 5},
]


def test_a_test_case_passes_in_onnx_s_runner():
    mk.parse(CASE).save_test_case("case", FEEDS * 2)
    mk.parse(CASE).save_test_case("case", FEEDS)
    assert not Path("case/test_data_set_2").exists()
    runner = onnx.backend.test.BackendTest.__new__(onnx.backend.test.BackendTest)
    runner.backend, runner._test_kwargs, tests = mk.backend, {}, []
    runner._add_test = lambda category, name, test, *_: tests.append(test)
    runner._add_model_test(Case("a", "a", None, "case", None, None, "simple", 0, 0), "Simple")
    tests[0](unittest.TestCase(), "CPU")
    shutil.copy("case/test_data_set_0/output_0.pb", "case/test_data_set_1")
    with pytest.raises(AssertionError):
        tests[0](unittest.TestCase(), "CPU")


def test_a_test_case_leaves_what_a_link_leads_to():
    mk.parse(CASE).save_test_case("a", FEEDS)
    before = names()
    Path("b").mkdir()
    Path("b/test_data_set_1").symlink_to("../a/test_data_set_1")
    mk.parse(CASE).save_test_case("b", FEEDS[0])
    assert set(before) < set(names()) and not Path("b/test_data_set_1").exists()


def test_commands_read_the_feeds_of_a_test_case():
    mk.parse(CASE).save_test_case("case", FEEDS)
    sets = ["case/test_data_set_0", "case/test_data_set_1"]
    files = sorted(map(str, Path(sets[1]).glob("input_*")), reverse=True)
    for inputs in ([sets[1]], files):
        status, said = modelkit("run", "case/model.onnx", *inputs, "--json")
        assert status == 0 and '"y": [15.0]' in said
    assert modelkit("verify", "case/model.onnx", *sets)[0] == 0
    assert modelkit("run", "case/model.onnx", "case")[0] == 2
