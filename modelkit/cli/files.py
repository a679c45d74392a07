"""Models, documents and values, from and to paths or the standard streams."""

from __future__ import annotations

import io
import json
import lzma
import math
import os
import sys
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import MapProto, OptionalProto, SequenceProto, SparseTensorProto, TensorProto

from modelkit.cli.terminal import UsageError, emit, tell
from modelkit.errors import ModelkitError, did_you_mean, plural
from modelkit.infer.facts import tensor_in
from modelkit.model import Model, as_stored, comments_of, from_bundle
from modelkit.protos.containers import to_value
from modelkit.protos.elements import DTYPES, Array, is_numpy_own, kind_of
from modelkit.protos.tensors import encode_text, from_array
from modelkit.protos.types import (
    MapType,
    OptionalType,
    SequenceType,
    SparseType,
    Type,
    has_kind,
)
from modelkit.protos.weights import PROTOBUF_LIMIT
from modelkit.storage.atomic import own_data, writing
from modelkit.storage.files import (
    BINARY,
    encode,
    is_stream,
    named_format,
    refuse_stand_in,
    with_line_ends_of,
)
from modelkit.storage.load import data_locations, load, load_bytes
from modelkit.storage.save import numbered
from modelkit.text.printer import model_chunks
from modelkit.verification.inputs import Feeds, defaults_of
from modelkit.verification.report import format_names

# Models and documents, from and to paths or the standard streams.
# Every command writes in one way. Before the work, `refuse_overwriting` compares each output with
# all that the command reads. Then `write_model`, `write_document` or, for other bytes,
# `storage.atomic.writing` replaces the file in one step.

STREAM = "-"


def read_model(path: str, *, needs_weights: bool = True) -> Model:
    """Without `needs_weights`, a data file that cannot be read is only worth a note."""
    if path == STREAM:
        return from_bundle(*load_bytes(read_stdin(), label(path)))
    return from_bundle(*load(path, on_bad_data=None if needs_weights else _note))


def _note(error: Exception) -> None:
    tell(f"note: going on without {error}", "yellow")


def read_stdin() -> bytes:
    if sys.stdin is None or sys.stdin.closed:
        raise UsageError("standard input can be read only once")
    with sys.stdin:
        return sys.stdin.buffer.read()


def label(path: str) -> str:
    return "<stdin>" if path == STREAM else path


def write_model(
    model: Model, path: str, *, binary: bool = False, external_data: bool | None = None
) -> None:
    """A file has the format of its suffix. Standard output gets text, unless `binary`."""
    if path != STREAM:
        model.save(path, external_data=external_data)
    elif external_data:
        raise UsageError("external data needs a file to be written beside")
    elif not binary:
        emit(model_chunks(model.bundle, comments_of(model)))
    elif sys.stdout.isatty():
        raise UsageError("a binary model cannot be written to a terminal")
    else:
        sys.stdout.buffer.writelines(encode(as_stored(model), BINARY))


def write_document(chunks: Iterable[str], path: str) -> None:
    """Write text as UTF-8. A file is replaced in one step, once all of it is written."""
    if path == STREAM:
        emit(chunks)
    else:
        encoded = (chunk.encode("utf-8", "backslashreplace") for chunk in chunks)
        with writing(path) as file:
            file.writelines(with_line_ends_of(Path(path), encoded))


def choose_destination(
    argument: str | None, option: str, source: str, *, in_place: bool = False
) -> str:
    """Where to write. A second path replaces no other file, since `*.onnx` gives one too."""
    if argument is not None and option != STREAM:
        raise UsageError("give the output once, as an argument or with --output")
    output = option if argument is None else argument
    refuse_overwriting(output, source, in_place=in_place)
    is_second = argument not in (None, STREAM, source)
    if is_second and os.path.isfile(output) and not is_stream(Path(output)):
        raise UsageError(f"{output} exists; to replace it, write -o {output}")
    return output


def refuse_overwriting(output: str, *sources: str, in_place: bool = False) -> None:
    """Refuse an output that would destroy one of `sources`, or a data file of one.

    With `in_place`, naming a source as the output is how the user asks to replace it.
    """
    if output == STREAM or not os.path.isfile(output):
        return
    real = Path(os.path.realpath(output))
    lost = [real, *(real.with_name(name) for name in own_data(real))]
    for source in sources:
        if in_place and os.path.realpath(source) == str(real):
            continue
        data = [Path(source).parent / name for name in data_locations(Path(source))]
        if any(_is_same_file(file, source) for file in lost):
            raise UsageError(f"the output would overwrite {label(source)}")
        for file in data:
            if any(_is_same_file(other, str(file)) for other in lost):
                raise UsageError(f"the output would overwrite {file}, the data of {source}")


def refuse_same_output(*outputs: str | None) -> None:
    """Refuse to write two results to one file."""
    files = Counter(os.path.realpath(path) for path in outputs if path and path != STREAM)
    for file, count in files.items():
        if count > 1 and not is_stream(Path(file)):
            raise UsageError(f"two outputs would go to {file}")


def refuse_model_suffix(output: str, instead: str) -> None:
    """Refuse to write what is no model under a name that says it is one."""
    if named_format(Path(output)):
        raise UsageError(f"{output} would not load as a model; {instead}")


def _is_same_file(file: Path, source: str) -> bool:
    try:
        status = os.fstat(sys.stdin.fileno()) if source == STREAM else os.stat(source)
        return os.path.samestat(file.stat(), status)
    except (OSError, ValueError, AttributeError):  # It is missing, or standard input is no file.
        return False


# The values of inputs and outputs, in files.

_SUFFIXES = (".npy", ".npz", ".json", ".pb")
_NUMPY_STARTS = (b"\x93NUMPY", b"PK")
_NONFINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_PROTOS: dict[type, Any] = {
    SequenceType: SequenceProto,
    OptionalType: OptionalProto,
    MapType: MapProto,
    SparseType: SparseTensorProto,
}
_MALFORMED = (ValueError, OverflowError, DecodeError, RecursionError, ModelkitError)
# What NumPy's reader of headers, zipfile and its decompressors raise for a damaged file.
_DAMAGED = (
    *(SyntaxError, TokenError, TypeError, IndexError),
    *(zipfile.BadZipFile, RuntimeError, EOFError, OSError, zlib.error, lzma.LZMAError),
)


def read_feeds(entries: Sequence[str], model: Model) -> Feeds:
    """Feeds from `NAME=FILE` and `FILE`. A file that names no input fills the next in order."""
    types, defaults = model.inputs, defaults_of(model)
    pairs = [_split(file, types) for entry in entries for file in _files_in(entry)]
    feeds: Feeds = {}
    for name, path in sorted(pairs, key=lambda pair: pair[0] is None):
        unfed = sorted((key for key in types if key not in feeds), key=defaults.__contains__)
        data = read_stdin() if path == STREAM else Path(path).read_bytes()
        try:
            found = _decode(data, _suffix(path, data), name, unfed, types)
        except _MALFORMED as error:
            raise UsageError(f"cannot read {label(path)}: {error}") from None
        for key, value in found.items():
            if key in feeds:
                raise UsageError(f"input '{key}' is given twice")
            feeds[key] = value
    return feeds


def files_named(entries: Sequence[str]) -> list[str]:
    """Every path that `FILE` and `NAME=FILE` may mean, since names and paths can both hold `=`."""
    splits = (file.split("=") for entry in entries for file in _files_in(entry))
    return ["=".join(parts[start:]) for parts in splits for start in range(len(parts))]


def check_destination(path: str, names: Collection[str]) -> None:
    """Refuse, before a long run, a file that cannot hold its results."""
    suffix = Path(path).suffix.lower()
    if path != STREAM and suffix not in _SUFFIXES:
        raise UsageError(f"cannot write {path}: the suffix is one of {', '.join(_SUFFIXES)}")
    if suffix in (".npy", ".pb") and len(names) != 1:
        raise UsageError(f"{suffix} holds one value, not {len(names)}; write .npz, or use --value")
    for name in names if suffix == ".npz" else ():
        member = f"{name}.npy"
        is_kept = zipfile.ZipInfo(member).filename == member and len(encode_text(member)) < 2**16
        if not is_kept or member in names:  # NumPy would take 'a.npy' to mean the member for 'a'.
            raise UsageError(f".npz cannot hold the name {name[:60]!r}; write .json")


def write_values(values: Mapping[str, Any], path: str) -> None:
    suffix = Path(path).suffix.lower()
    if path == STREAM or suffix == ".json":
        write_document([to_json(values)], path)
        return
    for name, value in values.items():
        if not isinstance(value, np.ndarray):
            raise UsageError(f"'{name}' is not a tensor, so write it to a .json file")
    with writing(path) as file:
        if suffix == ".npz":  # `np.savez` takes names as keywords, so it cannot write them all.
            with zipfile.ZipFile(file, "w") as archive:
                for name, value in values.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, _storable(name, value), allow_pickle=False)
            return
        [(name, value)] = values.items()
        if suffix == ".npy":
            np.save(file, _storable(name, value), allow_pickle=False)
        elif value.nbytes > PROTOBUF_LIMIT - 2**16:
            raise UsageError(f"'{name}' is over protobuf's limit of 2 GB, so write it to .npy")
        else:
            file.write(from_array(value, name).SerializeToString())


def emit_json(value: Any) -> None:
    emit([to_json(value)])


def to_json(value: Any) -> str:
    """Strict JSON, in which NaN and the infinities are strings and a complex number is a pair."""
    return json.dumps(_plain(value), allow_nan=False) + "\n"


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        kind = kind_of(value.dtype)
        is_plain = kind in "biu" or (kind == "f" and np.isfinite(value).all())
        return value.tolist() if is_plain else _plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _storable(name: str, array: Array) -> Array:
    """NumPy's files hold neither objects nor the low-precision types, which go as raw bytes."""
    if array.dtype == object:
        if any(text.endswith("\0") for text in array.flat):
            raise UsageError(f"NumPy drops the NUL that ends a string of '{name}'; write .json")
        return array.astype(str)
    return array if is_numpy_own(array.dtype) else array.view(f"V{array.itemsize}")


def _files_in(entry: str) -> list[str]:
    """An entry, or the inputs of a data set of onnx's backend tests."""
    if not os.path.isdir(entry):
        return [entry]
    if not (files := numbered(Path(entry), "input")) and not numbered(Path(entry), "output"):
        raise UsageError(f"{entry} has no input_0.pb; name a folder such as test_data_set_0")
    return list(map(str, files))


def _split(entry: str, types: Mapping[str, Type]) -> tuple[str | None, str]:
    for name in sorted(types, key=len, reverse=True):
        if entry.startswith(f"{name}="):
            return name, entry[len(name) + 1 :]
    name, equals, _ = entry.partition("=")
    if equals and not os.path.exists(entry):
        raise UsageError(f"the model has no input '{name}'{did_you_mean(name, types)}")
    return None, entry


def _suffix(path: str, data: bytes) -> str:
    if path == STREAM or (not Path(path).suffix and is_stream(Path(path))):
        return {b"\x93N": ".npy", b"PK": ".npz"}.get(data[:2], ".json")
    return Path(path).suffix.lower()


def _decode(
    data: bytes, suffix: str, name: str | None, unfed: list[str], types: Mapping[str, Type]
) -> Feeds:
    def target() -> str:
        if name is None and not unfed:
            raise ValueError(f"no input is left for it; the model has {len(types)}")
        return unfed[0] if name is None else name

    if suffix not in _SUFFIXES:
        raise ValueError(f"inputs come from {', '.join(_SUFFIXES)} files")
    if not data:
        raise ValueError("it is empty")
    refuse_stand_in(data)
    if suffix == ".json":
        value, convert = _load_json(data), _from_json
    elif suffix == ".pb":
        key = name or _own_name(data, types) or target()
        return {key: to_value(_load_proto(data, _PROTOS.get(type(types[key]), TensorProto)))}
    else:
        value, convert = _load_arrays(data), _from_numpy
    holds_map = name is not None and isinstance(types[name], MapType)
    if not isinstance(value, dict) or holds_map:
        value = {target(): value}
    elif name is None and _is_positional(value, types):
        if len(value) > len(unfed):
            raise ValueError(f"it holds {len(value)} arrays, for {plural(len(unfed), 'input')}")
        value = dict(zip(unfed, value.values(), strict=False))
    elif name is not None:
        if name not in value and len(value) != 1:
            raise ValueError(f"it holds {format_names(value) or 'nothing'}, but not '{name}'")
        value = {name: value[name if name in value else next(iter(value))]}
    return {key: convert(item, types[key]) if key in types else item for key, item in value.items()}


def _is_positional(values: Feeds, types: Mapping[str, Type]) -> bool:
    """Whether these are the names that `np.savez` gives to arrays that have none."""
    return list(values) == [f"arr_{i}" for i in range(len(values))] and "arr_0" not in types


def _own_name(data: bytes, types: Mapping[str, Type]) -> str | None:
    """The input that a proto is named for. Where its name lies depends on its kind."""
    for kind in {_PROTOS.get(type(each), TensorProto) for each in types.values()}:
        with suppress(*_MALFORMED):
            proto = _load_proto(data, kind)
            name = (proto.values if kind is SparseTensorProto else proto).name
            if name in types and _PROTOS.get(type(types[name]), TensorProto) is kind:
                return str(name)
    return None


def _load_proto(data: bytes, kind: Any) -> Any:
    """Protobuf reads a message of any kind as one of another, and sets aside what does not fit."""
    proto = kind.FromString(data)
    if UnknownFieldSet(proto):
        raise ValueError(f"it is not a {kind.__name__}")
    return proto


def _load_json(data: bytes) -> Any:
    def finite(text: str) -> float:
        if math.isinf(number := float(text)):
            raise ValueError(f"{text[:40]} is too large for a float")
        return number

    if data.startswith(_NUMPY_STARTS):
        raise ValueError("it is a NumPy file, which needs the suffix .npy or .npz")
    try:
        return json.loads(data, object_pairs_hook=_without_repeats, parse_float=finite)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


def _load_arrays(data: bytes) -> Any:
    if not data.startswith(_NUMPY_STARTS):
        raise ValueError("it is not a NumPy file, and pickles are never loaded")
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        arrays = _without_repeats([(name, loaded[name]) for name in loaded.files])
    except MemoryError:
        raise ValueError("its header gives a shape too large for the memory") from None
    except _DAMAGED as error:
        raise ValueError(f"it is damaged: {error}") from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise ValueError(f"it is a zip archive in which {name!r} is not a NumPy array")
    return arrays


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    entries: dict[Any, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"the key {key!r} appears twice")
        entries[key] = value
    return entries


def _from_numpy(value: Any, type: Type) -> Any:
    tensor = tensor_in(type)
    dtype = DTYPES.get(tensor.element) if tensor else None
    if not isinstance(value, np.ndarray) or dtype is None or is_numpy_own(dtype):
        return value
    return value.view(dtype) if value.dtype == f"V{dtype.itemsize}" else value


def _from_json(value: Any, type: Type) -> Any:
    """Undo what `to_json` does. The engine checks and converts the rest."""
    if isinstance(type, OptionalType):
        return _from_json(value, type.item)
    if isinstance(type, MapType) and isinstance(value, dict):
        as_key = str if type.key == TensorProto.STRING else int
        return _without_repeats([(as_key(k), _from_json(v, type.item)) for k, v in value.items()])
    if isinstance(value, list):
        items = [
            _from_json(x, type.item if isinstance(type, SequenceType) else type) for x in value
        ]
        is_pair = len(value) == 2 and all(isinstance(x, int | float | str) for x in value)
        return complex(*map(float, items)) if is_pair and has_kind(type, "c") else items
    is_word = isinstance(value, str) and has_kind(type, "fc")
    return _NONFINITE.get(value, value) if is_word else value
