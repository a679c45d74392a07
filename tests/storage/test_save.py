import errno
import io
import itertools
import os
import stat
import sys
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from modelkit.errors import StorageError
from modelkit.model import Model, from_bundle, load
from modelkit.protos.weights import Bundle, store
from modelkit.storage import atomic, save
from tests.support.models import at_opset, weighted
from tests.support.same_model import differences

X = {"x": np.array(1, np.float32)}
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files and processes")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def files(path):
    return {file.name: file.read_bytes() for file in sorted(path.parent.iterdir())}


def stored_value(path):
    """Which `weighted` model is on disk. modelkit, onnx and onnxruntime must all agree."""
    value = float(load(path).run(X)["y"][1]) / 2
    assert differences(onnx.load(path), weighted(value)) == []
    assert onnxruntime.InferenceSession(str(path)).run(None, X)[0][1] == 2 * value
    return value


def holding(*arrays):
    proto, weights = weighted(size=1), {}
    proto.graph.initializer.extend(store(a, f"a{i}", weights) for i, a in enumerate(arrays))
    return from_bundle(Bundle(proto, weights))


@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize(
    "suffix", [".onnx", ".bin", "", ".onnxtxt", ".json", ".textproto", ".pbtxt"]
)
def test_each_format_round_trips(tmp_path, suffix, external_data):
    file, model = tmp_path / f"m{suffix}", Model(weighted()).with_metadata(note="é\r\n")
    model.save(file, external_data=external_data)
    assert list(files(file)) == [file.name] + [f"{file.name}.data"] * external_data
    assert differences(load(file).proto, model.proto) == []
    if suffix != ".onnxtxt":
        assert differences(onnx.load(file), model.proto) == []


@pytest.mark.parametrize("suffix", [".json", ".textproto"])
def test_protobuf_text_refuses_to_lose_anything(tmp_path, suffix):
    unknown = onnx.ModelProto.FromString(weighted().SerializeToString() + b"\xf8\x07\x01")
    with pytest.raises(StorageError, match="newer onnx"):
        Model(unknown).save(tmp_path / f"m{suffix}")
    payload = weighted()
    payload.graph.node[0].attribute.add().MergeFromString(b"\x15\x01\x00\xc0\xff")
    with pytest.raises(StorageError, match="NaN"):
        Model(payload).save(tmp_path / f"m{suffix}")
    assert not list(tmp_path.iterdir())


def test_a_large_model_moves_to_external_data_by_itself(path, monkeypatch):
    monkeypatch.setattr(save, "EXTERNAL_ABOVE", 5000)
    monkeypatch.setattr(save, "PROTOBUF_LIMIT", 6000)
    model = Model(weighted())
    model.save(path)
    assert list(files(path)) == ["m.onnx", "m.onnx.data"]
    assert stored_value(path) == 1
    assert differences(model.proto, weighted()) == []
    with pytest.raises(StorageError, match="needs external data"):
        model.save(path, external_data=False)


def test_saving_again_gives_the_same_files(path):
    Model(weighted()).save(path, external_data=True)
    first = files(path)
    for model in (Model(weighted()), Model(weighted(2)), load(path)):
        model.save(path, external_data=True)
    assert files(path) == first


def test_a_model_outlives_the_file_that_it_was_loaded_from(path):
    Model(weighted()).save(path, external_data=True)
    loaded = load(path)
    Model(weighted(2)).save(path, external_data=True)
    assert stored_value(path) == 2
    loaded.save(path)
    assert (stored_value(path), list(files(path))) == (1, ["m.onnx"])


def test_data_that_belongs_to_something_else_is_left(path):
    Model(weighted()).save(path, external_data=True)
    moved = path.rename(path.with_name("old.onnx"))
    for external_data in (True, True, False, True):
        Model(weighted(2)).save(path, external_data=external_data)
    assert (stored_value(moved), stored_value(path)) == (1, 2)
    assert list(files(path)) == ["m.onnx", "m.onnx.1.data", "m.onnx.data", "old.onnx"]


def test_data_under_another_name_is_left(path):
    onnx.save(weighted(), path, save_as_external_data=True, location="shared.bin")
    load(path).save(path, external_data=True)
    assert list(files(path)) == ["m.onnx", "m.onnx.data", "shared.bin"]


def fail_at(patch, step, failure):
    """Make the file operation with this number fail. Returns a list that says if it did."""
    counter, reached = itertools.count(), []

    def guard(function):
        def guarded(*args, **kwargs):
            if next(counter) == step:
                reached.append(True)
                failure()
            return function(*args, **kwargs)

        return guarded

    for name in ("replace", "fsync", "unlink"):
        patch.setattr(os, name, guard(getattr(os, name)))
    patch.setattr(atomic, "open", guard(open), raising=False)
    return reached


def full_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(("before", "after"), list(itertools.product([False, True], repeat=2)))
def test_a_full_disk_at_any_step_leaves_a_whole_model(path, monkeypatch, before, after):
    for step in itertools.count():
        Model(weighted()).save(path, external_data=before)
        earlier = files(path)
        assert list(earlier) == ["m.onnx"] + ["m.onnx.data"] * before
        with monkeypatch.context() as patch:
            reached = fail_at(patch, step, full_disk)
            try:
                Model(weighted(2)).save(path, external_data=after)
                expected = 2
            except StorageError as error:
                assert "No space left" in str(error)
                assert files(path) == earlier
                expected = 1
        assert stored_value(path) == expected
        if not reached:
            break
    assert step > 3


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("before", "after"), [(False, True), (True, False), (True, True)])
def test_a_kill_at_any_step_leaves_a_whole_model(path, monkeypatch, before, after):
    seen = set()
    for step in itertools.count():
        Model(weighted()).save(path, external_data=before)
        assert list(files(path)) == ["m.onnx"] + ["m.onnx.data"] * before
        if not (child := os.fork()):
            try:
                fail_at(monkeypatch, step, lambda: os._exit(9))
                Model(weighted(2)).save(path, external_data=after)
            finally:
                os._exit(0)
        was_killed = os.waitpid(child, 0)[1]
        seen.add(stored_value(path))
        if not was_killed:
            break
    assert seen == {1, 2}


@posix
def test_saves_at_the_same_time_take_turns(path):
    models = [Model(weighted(value)) for value in range(1, 7)]
    threads = [
        threading.Thread(target=lambda m=m: m.save(path, external_data=True)) for m in models
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert stored_value(path) in range(1, 7)
    assert list(files(path)) == ["m.onnx", "m.onnx.data"]


@posix
def test_permissions_follow_the_umask_and_then_the_file(path):
    def modes():
        return {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()}

    umask = os.umask(0o027)
    try:
        Model(weighted()).save(path, external_data=True)
    finally:
        os.umask(umask)
    assert modes() == {0o640}
    path.chmod(0o600)
    Model(weighted()).save(path, external_data=True)
    assert modes() == {0o600, 0o640}
    path.with_name(f"{path.name}.data").chmod(0o600)
    path.chmod(0o644)
    Model(weighted()).save(path, external_data=True)
    assert modes() == {0o644, 0o600}


@posix
def test_a_link_is_followed_and_a_pipe_is_written_to(path):
    path.with_name("latest.onnx").symlink_to("m.onnx")
    Model(weighted(3)).save(path.with_name("latest.onnx"), external_data=True)
    assert stored_value(path) == stored_value(path.with_name("latest.onnx")) == 3
    os.mkfifo(pipe := path.with_name("pipe"))
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    Model(weighted()).save(pipe)
    assert os.read(reader, 2**16) == weighted().SerializeToString()
    os.close(reader)


def test_bad_places_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"the folder .*absent does not exist"):
        Model(weighted()).save(tmp_path / "absent" / "m.onnx")
    for external_data in (False, True):
        with pytest.raises(StorageError, match=r"directory|not a regular file"):
            Model(weighted()).save(tmp_path, external_data=external_data)


def test_data_that_was_not_loaded_is_not_saved_broken(path):
    Model(weighted()).save(path, external_data=True)
    with pytest.raises(StorageError, match=r"'w' is in the external file 'm\.onnx\.data'"):
        Model(onnx.load(path, load_external_data=False)).save(path.with_name("other.onnx"))


def test_views_of_any_kind_are_streamed(path, monkeypatch):
    monkeypatch.setattr(save, "CHUNK_BYTES", 10_000)
    base = np.arange(600_000, dtype=np.float32).reshape(600, 1000).copy()
    base.flags.writeable = False
    views = [base.T, base[::-1, ::2], np.broadcast_to(base[0], (700, 1000)), base.astype(">f4")]
    model = holding(*views)
    tracemalloc.start()
    model.save(path, external_data=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < base.nbytes / 4
    for tensor, view in zip(onnx.load(path).graph.initializer[2:], views, strict=True):
        np.testing.assert_array_equal(numpy_helper.to_array(tensor), view)


def test_tensors_are_aligned_and_shared_ones_are_written_once(path):
    large = np.frombuffer(np.ones(2**19, np.float32).tobytes(), np.float32)
    odd = [np.ones(2201, dtype) for dtype in (np.bool_, ml_dtypes.int4, ml_dtypes.bfloat16)]
    model = holding(*odd, np.ones(1501, np.complex128), large, large)
    for saved in (model, None):
        (saved or load(path)).save(path, external_data=True)
        tensors = onnx.load(path, load_external_data=False).graph.initializer[2:]
        offsets = [int(tensor.external_data[1].value) for tensor in tensors]
        assert not any(offset % 64 for offset in offsets)
        assert offsets[-1] == offsets[-2] == 32768
        assert differences(load(path).proto, model.proto) == []


def test_typed_fields_subgraphs_and_functions_go_to_the_data_file(path):
    numbers = f"float[400] {{{', '.join(['1.5'] * 400)}}}"
    proto = at_opset(
        21,
        f"""g (bool c) => (float[400] y) {{
            y = If(c) <then_branch = a () => (float[400] p) {{ p = my.F() }},
                       else_branch = b () => (float[400] q) {{ q = Identity(w) }}>
        }}
        <domain: "my", opset_import: ["" : 21]>
        F () => (z) {{ z = Constant<value = {numbers}>() }}""",
    ).proto
    typed = helper.make_tensor("w", TensorProto.FLOAT, [400], [2.0] * 400)
    next(a for a in proto.graph.node[0].attribute if a.g.name == "b").g.initializer.append(typed)
    Model(proto).save(path, external_data=True)
    assert path.stat().st_size < 1000
    assert differences(onnx.load(path), proto) == differences(load(path).proto, proto) == []
    session = onnxruntime.InferenceSession(str(path))
    assert [session.run(None, {"c": np.array(c)})[0][0] for c in (True, False)] == [1.5, 2]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal(path, monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(save, "PROGRESS_ABOVE", 100)
    Model(weighted()).save(path, external_data=True)
    assert ("Saving m.onnx.data" in stream.getvalue()) == is_terminal


@posix
@pytest.mark.parametrize("name", ["\u6a21" * 82, "caf\udce9"], ids=["long", "Latin-1"])
def test_any_name_that_the_file_system_takes_is_saved(tmp_path, name):
    file = tmp_path / f"{name}.onnx"
    for value in (1, 2):
        Model(weighted(value)).save(file, external_data=True)
    assert (load(file).weights["w"][1], len(files(file))) == (2, 2)


@posix
@pytest.mark.parametrize("target", ["snapshots/rev/m.onnx", "blobs/0123"])
def test_a_link_of_ones_own_into_the_hub_cache_is_replaced(path, target):
    cache = path.parent / "models--a--b"
    for folder in ("blobs", "snapshots/rev"):
        (cache / folder).mkdir(parents=True)
    Model(weighted()).save(cache / "blobs/0123")
    (cache / "snapshots/rev/m.onnx").symlink_to("../../blobs/0123")
    path.symlink_to(cache / target)
    Model(weighted(2)).save(path)
    assert (stored_value(cache / "snapshots/rev/m.onnx"), stored_value(path)) == (1, 2)


def nested(levels):
    proto = weighted()
    graph = proto.graph
    for _ in range(levels):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type="GRAPH").g
        graph.name = "branch"
    return proto


@pytest.mark.parametrize("suffix", [".onnx", ".onnxtxt", ".json"])
def test_what_would_not_load_is_not_saved(tmp_path, suffix):
    file = tmp_path / f"m{suffix}"
    Model(nested(30)).save(file)
    for proto, words in ((nested(40), "deep"), (onnx.ModelProto(), "no graph")):
        with pytest.raises(StorageError, match=words):
            Model(proto).save(file)
    assert differences(load(file).proto, nested(30)) == []


@pytest.mark.parametrize(
    "call", ["SplitToSequence(x, split)", "my.Cut(x, split)"], ids=["direct", "in a function"]
)
def test_integers_that_inference_reads_stay_in_the_model(path, call):
    proto = at_opset(
        18,
        f"""g (float[200] x) => (seq(float[?]) y, int64[200] other) {{ y = {call} }}
        <domain: "my", opset_import: ["" : 18]>
        Cut (a, sizes) => (b) {{ b = SplitToSequence(a, sizes) }} # my.""",
    ).proto
    for name in ("split", "other"):
        proto.graph.initializer.append(numpy_helper.from_array(np.ones(200, np.int64), name))
    Model(proto).save(path, external_data=True)
    assert len(files(path)["m.onnx.data"]) == 1600
    onnxruntime.InferenceSession(str(path))
