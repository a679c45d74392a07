"""No command destroys a file: each writes in one step, and only where it was told to."""

import errno
import os
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import modelkit as mk
from modelkit.cli import app
from tests.support.models import weighted

WRITERS = [
    "print m.onnx {}",
    "convert m.onnx {}",
    "extract m.onnx {} --to t",
    "draw m.onnx {} -f dot",
    "to-python m.onnx {}",
    "shrink m.onnx a=b.npy -o {}",
    "run m.onnx x=a=b.npy -o {}",
    "run m.onnx x=a=b.npy --reproducer {}",
    "verify m.onnx a=b.npy --against reference --reproducer {}",
]

SECOND_PATHS = [
    "print m.onnx out.onnxtxt",
    "convert m.onnx out.onnx",
    "simplify m.onnx out.onnx",
    "extract --to t m.onnx out.onnx",
    "draw m.onnx out.dot",
    "to-python m.onnx out.py",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mk.Model(weighted()).save("m.onnx", external_data=True)
    np.save("a=b.npy", np.float32("nan"))


def invoke(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def files():
    return {file.name: file.read_bytes() for file in Path().iterdir()}


def assert_refused(line, words):
    before, result = files(), invoke(line)
    assert (result.exit_code, files()) == (2, before)
    assert words in result.stderr


@pytest.mark.parametrize("line", WRITERS)
def test_nothing_that_is_read_is_overwritten(line):
    os.symlink("m.onnx.data", "link")
    read = ["m.onnx.data", "link"]
    read += [] if line.startswith("convert") else ["./m.onnx"]
    read += ["a=b.npy"] if "npy" in line else []
    for output in read:
        assert_refused(line.format(output), "would overwrite")


def test_a_copy_of_a_model_keeps_the_data_that_it_shares():
    shutil.copy("m.onnx", "backup.onnx")
    assert invoke("convert backup.onnx -o m.onnx").exit_code == 0
    assert mk.diff("backup.onnx", weighted()) == mk.diff("m.onnx", weighted()) == []


@pytest.mark.parametrize("line", SECOND_PATHS)
def test_a_second_path_replaces_nothing(line):
    Path(output := line.split()[-1]).write_text("earlier")
    assert_refused(line, f"-o {output}")
    assert invoke(line.replace(" out", " -o out")).exit_code == 0
    assert Path(output).read_bytes() != b"earlier"


@pytest.mark.parametrize("line", [*SECOND_PATHS[::5], "convert m.onnx out.json"])
def test_a_replaced_file_keeps_its_mode_owner_and_line_ends(line):
    (file := Path(line.split()[-1])).write_bytes(b"a\r\nb\r\n")
    owner = 1234 if os.geteuid() == 0 else os.geteuid()
    os.chown(file, owner, -1)
    file.chmod(0o600)
    assert invoke(line.replace(" out", " -o out")).exit_code == 0
    for written in Path().glob("out.*"):
        assert (written.stat().st_mode & 0o777, written.stat().st_uid) == (0o600, owner)
    assert file.read_bytes().count(b"\n") == file.read_bytes().count(b"\r\n") > 2


def test_to_python_leaves_the_weights_that_a_copy_of_the_source_reads():
    assert invoke("to-python m.onnx net.py").exit_code == 0
    shutil.copy("net.py", "old.py")
    mk.Model(weighted(2)).save("m.onnx")
    assert invoke("to-python m.onnx -o net.py").exit_code == 0
    models = [runpy.run_path(name)["build"]() for name in ("old.py", "net.py")]
    assert [model.weights["w"][1] for model in models] == [1, 2]


def test_convert_works_in_place():
    assert invoke("convert m.onnx m.onnx --opset 20").exit_code == 0
    assert mk.load("m.onnx").opsets == {"": 20}


@pytest.mark.parametrize(
    "line",
    [
        *(line.replace(" out", " -o out") for line in SECOND_PATHS),
        *(f"run m.onnx -o out.{suffix}" for suffix in ("npy", "npz", "pb", "json")),
    ],
)
def test_a_full_disk_leaves_the_earlier_file(line, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path(line.split()[-1]).write_text("earlier")
    monkeypatch.setattr(os, "fsync", full_disk)
    assert_refused(line, "No space left")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("print m.onnx out.pbtxt", "would not load"),
        ("print m.onnx out.PB", "would not load"),
        ("print m.onnx out.onnxtxt --short", "would not load"),
        ("to-python m.onnx out.onnx", "would not load"),
        ("draw m.onnx out.onnx -f dot", "would not load"),
        ("draw m.onnx out.svg -f dot", "suffix"),
        ("run m.onnx -o out.json --reproducer ./out.json", "two outputs"),
        ("run m.onnx --reproducer -", "name a file"),
    ],
)
def test_what_would_not_load_is_not_written(line, words):
    assert_refused(line, words)


@pytest.mark.parametrize("names", [{"y": "a\0b"}, {"y": "a" * 70_000}, {"y": "t.npy"}])
def test_a_name_that_npz_cannot_hold_is_refused(names):
    mk.load("m.onnx").extract("x", ["t", "y"]).rename(names).save("m.onnx")
    assert_refused("run m.onnx -o out.npz", "cannot hold the name")


def test_to_python_replaces_only_its_own_weights():
    np.savez("net.npz", x=np.ones(2))
    mine = Path("net.npz").read_bytes()
    for value in (2, 3):
        mk.Model(weighted(value)).save("m.onnx")
        assert invoke("to-python m.onnx -o net.py").exit_code == 0
        assert runpy.run_path("net.py")["build"]().run({"x": 1.0})["y"][1] == 2 * value
    assert sorted(files()) == ["a=b.npy", "m.onnx", "net.1.npz", "net.npz", "net.py"]
    assert Path("net.npz").read_bytes() == mine
    mk.Model(weighted(size=2)).save("m.onnx")
    assert invoke("to-python m.onnx -o net.py").exit_code == 0
    assert sorted(files()) == ["a=b.npy", "m.onnx", "net.npz", "net.py"]
