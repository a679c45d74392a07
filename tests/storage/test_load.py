import gzip
import os
import pickle

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from modelkit.errors import BuildTypeError, ParseError, StorageError
from modelkit.model import Model, load
from modelkit.protos.weights import mapped_files, to_proto
from modelkit.storage.load import load_bytes
from tests.support.models import weighted
from tests.support.same_model import differences

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


@pytest.fixture
def path(tmp_path):
    """A model that onnx saved with its data in `weights.bin`."""
    file = tmp_path / "model" / "m.onnx"
    file.parent.mkdir()
    onnx.save(weighted(), file, save_as_external_data=True, location="weights.bin")
    return file


def refer(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        merged = {entry.key: entry.value for entry in tensor.external_data} | entries
        tensor.ClearField("external_data")
        for key, value in merged.items():
            if value is not None:
                tensor.external_data.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())


def test_external_data_is_mapped_and_read_only(path, monkeypatch):
    monkeypatch.setattr("modelkit.storage.load.MAP_ABOVE", 0)
    model = load(path)
    assert len(model.bundle.weights) == 2
    assert all(mapped_files([a]) and not a.flags.writeable for a in model.bundle.weights.values())
    assert differences(model.proto, weighted()) == []
    assert differences(pickle.loads(pickle.dumps(model)).proto, weighted()) == []


def test_small_and_unholdable_tensors_are_read_in(tmp_path):
    model = weighted(size=3)
    table = numpy_helper.from_array(np.arange(999, dtype=np.int64), "table")
    model.graph.node.append(helper.make_node("Lookup", [], ["z"], domain="my", table=table))
    expected = onnx.ModelProto.FromString(model.SerializeToString())
    options = {"size_threshold": 0, "convert_attribute": True, "all_tensors_to_one_file": False}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, **options)
    loaded = load(tmp_path / "m.onnx")
    assert not loaded.bundle.weights
    assert differences(loaded.proto, expected) == []


@pytest.mark.parametrize("suffix", [".onnx", ".json"])
def test_a_large_file_is_let_go_once_it_is_parsed(tmp_path, suffix):
    file, proto = tmp_path / f"m{suffix}", weighted(size=200_000)
    onnx.save(proto, file)
    model = load(file)
    file.write_bytes(b"")
    assert model.proto == proto


def test_the_length_may_be_left_out(path):
    refer(path, length=None)
    assert differences(load(path).proto, weighted()) == []


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../outside.bin"}, "outside the model's folder"),
        ({"location": "a/../../outside.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "a link that leads outside"),
        ({"location": "up/outside.bin"}, "a link that leads outside"),
        ({"location": "C:\\weights.bin"}, "absolute path"),
        ({"location": "."}, "not a regular file"),
        ({"location": None}, "not a file name"),
        ({"location": "#held-00"}, "No such file"),
        ({"offset": "-4"}, "offset '-4' is not a count"),
        ({"offset": "4001"}, "too short"),
        ({"length": "12"}, r"float\[1000\] takes 4000 bytes, but the length is given as 12"),
    ],
)
def test_bad_references_are_refused(path, tmp_path, entries, message):
    (tmp_path / "outside.bin").write_bytes(bytes(8000))
    path.with_name("link.bin").symlink_to(tmp_path / "outside.bin")
    path.with_name("up").symlink_to(tmp_path)
    refer(path, **entries)
    with pytest.raises(StorageError, match=f"tensor 'w'.*{message}"):
        load(path)


def test_an_absolute_path_is_refused(path):
    refer(path, location=str(path.with_name("weights.bin")))
    with pytest.raises(StorageError, match="absolute path"):
        load(path)


def test_links_within_the_folder_and_to_the_folder_are_followed(path, tmp_path):
    path.with_name("weights.bin").rename(path.with_name("real.bin"))
    path.with_name("weights.bin").symlink_to("real.bin")
    (tmp_path / "alias").symlink_to(path.parent)
    assert differences(load(tmp_path / "alias" / "m.onnx").proto, weighted()) == []


@pytest.mark.parametrize("is_shared", [False, True])
def test_the_hugging_face_cache_loads(path, tmp_path, is_shared):
    repository = tmp_path / "hub" / "models--a--b"
    snapshot = repository / "snapshots" / "abc" / "onnx"
    for folder in (snapshot, repository / "blobs", tmp_path / "hub" / "blobs" / "0f"):
        folder.mkdir(parents=True)
    for number, file in enumerate((path, path.with_name("weights.bin"))):
        blob = file.rename(repository / "blobs" / str(number))
        if is_shared:
            blob.symlink_to(blob.rename(tmp_path / "hub" / "blobs" / "0f" / str(number)))
        (snapshot / file.name).symlink_to(f"../../../blobs/{number}")
    assert differences(load(snapshot / "m.onnx").proto, weighted()) == []

    Model(weighted(2)).save(snapshot / "m.onnx")
    assert (
        onnx.load(repository / "blobs" / "0", load_external_data=False)
        .graph.initializer[0]
        .external_data
    )

    (tmp_path / "other.bin").write_bytes(bytes(8000))
    (snapshot / "m.onnx").unlink()
    (snapshot / "m.onnx").symlink_to("../../../blobs/0")
    (snapshot / "weights.bin").unlink()
    (snapshot / "weights.bin").symlink_to(tmp_path / "other.bin")
    with pytest.raises(StorageError, match="outside"):
        load(snapshot / "m.onnx")


@pytest.mark.parametrize("name", ["m.onnx", "weights.bin"])
def test_a_missing_file_is_also_a_file_not_found_error(path, name):
    path.with_name(name).unlink()
    with pytest.raises(FileNotFoundError, match=f"{name}.*No such file") as caught:
        load(path)
    assert isinstance(caught.value, StorageError)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("weights.bin", bytes(5000), "has 5000 bytes, and needs 8000"),
        ("weights.bin", b"", "too short"),
        ("weights.bin", POINTER, "weights.bin.*Git LFS pointer"),
        ("m.onnx", POINTER, "Git LFS pointer"),
        ("m.onnx", b"", "empty"),
        ("m.onnx", b"Not found", "not a binary ONNX model"),
        ("m.json", b"{}", "no graph"),
        ("m.json", b'{"graph": ', "not a model in json"),
        ("m.json", b"[1]", "not a model in json"),
        ("m.textproto", b"graph { nope: 1 }", "not a model in textproto"),
        ("m.onnxtxt", b"\x08\x0a\xff", "not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(path, name, content, message):
    path.with_name(name).write_bytes(content)
    with pytest.raises(StorageError, match=message):
        load(path.with_name(name) if name.startswith("m.") else path)


def test_every_truncation_is_noticed(tmp_path):
    data = weighted(size=2).SerializeToString()
    for end in range(1, len(data)):
        (tmp_path / "m.onnx").write_bytes(data[:end])
        with pytest.raises(StorageError, match="truncated"):
            load(tmp_path / "m.onnx")


def test_what_is_not_a_file_is_refused(tmp_path):
    with pytest.raises(StorageError, match="directory"):
        load(tmp_path)
    with pytest.raises(BuildTypeError, match="expected a path"):
        load(3)


def test_external_strings_are_refused(path):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].data_type = TensorProto.STRING
    path.write_bytes(model.SerializeToString())
    with pytest.raises(StorageError, match="cannot hold string"):
        load(path)


def test_text_may_have_a_byte_order_mark_and_its_errors_name_the_file(tmp_path):
    file = tmp_path / "m.onnxtxt"
    file.write_bytes(b"\xef\xbb\xbfg (float x) => (float y) {\r\n y = Relu(x)\r\n}\r\n")
    assert list(load(file).outputs) == ["y"]
    file.write_bytes(b"g (float x) => (float y) {\n y = = }")
    with pytest.raises(ParseError, match=r"m\.onnxtxt:2"):
        load(file)


def test_a_stream_is_binary_or_text():
    for data, is_text in (
        (weighted().SerializeToString(), False),
        (Model(weighted()).to_text().encode(), True),
    ):
        bundle, source = load_bytes(data, "<stdin>")
        assert differences(to_proto(bundle), weighted()) == []
        assert (source is not None) == is_text
    with pytest.raises(StorageError, match="<stdin>: it is empty"):
        load_bytes(b"", "<stdin>")


@pytest.mark.parametrize("suffix", [".onnx", ".onnxtxt", ".bin"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"<!DOCTYPE html>\n<html><body>Sign in</body></html>", "a web page"),
        (b"\x14\0\0\0ORTM" + bytes(64), "ORT format"),
        (b'\x20\0\0\0\0\0\0\0{"w":{}}', "safetensors"),
        (b"PK\3\4" + bytes(9), "zip archive"),
        (pickle.dumps({"w": 1}), "pickle"),
        (gzip.compress(b"model", mtime=0), "compressed"),
        ("g () => () {}".encode("utf-16"), "UTF-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_called_what_it_is(tmp_path, suffix, content, words):
    (file := tmp_path / f"m{suffix}").write_bytes(content)
    with pytest.raises(StorageError, match=words):
        load(file)


@pytest.mark.parametrize("suffix", [".onnx", ".onnxtxt", ".json", ".textproto"])
def test_without_a_suffix_the_content_gives_the_format(tmp_path, suffix):
    Model(weighted()).save(file := tmp_path / f"m{suffix}")
    assert differences(load(file.rename(tmp_path / "m")).proto, weighted()) == []


def test_more_data_files_than_may_be_open_load(tmp_path, monkeypatch):
    monkeypatch.setattr("modelkit.storage.load.MAP_ABOVE", 0)
    resource = pytest.importorskip("resource")
    proto = weighted()
    arrays = {f"w{i}": np.full(300, i, np.float32) for i in range(150)}
    proto.graph.initializer.extend(numpy_helper.from_array(a, k) for k, a in arrays.items())
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        models = [load(tmp_path / "m.onnx") for _ in range(3)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert mapped_files(models[0].bundle.weights.values())
    assert all(np.array_equal(m.weights[k], a) for m in models for k, a in arrays.items())
