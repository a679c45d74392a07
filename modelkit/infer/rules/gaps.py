"""Operators for which onnx infers nothing, too little, or something wrong."""

from __future__ import annotations

from onnx import TensorProto

from modelkit.infer import dims
from modelkit.infer.call import Call, rule, spell, unknown_sizes
from modelkit.infer.facts import Fact
from modelkit.infer.rules.elementwise import same_shape, stored
from modelkit.infer.shapes import clash, merge
from modelkit.infer.upstream import ask_onnx
from modelkit.protos.schemas import ML
from modelkit.protos.types import SequenceType, Shape, Size, TensorType

rule("GroupNormalization MeanVarianceNormalization")(same_shape)
rule("Binarizer Imputer Normalizer Scaler", ML)(same_shape)


@rule("BatchNormalization Dropout InstanceNormalization")
def like_first_input(call: Call) -> list[Fact]:
    x = call.shape(0)
    if call.operator.name != "Dropout" and x and len(x) > 1 and call.attribute("spatial", 1):
        for position in range(1, len(call.inputs)):
            shape = call.shape(position)
            if shape is not None and (len(shape) != 1 or clash(shape[0], x[1])):
                name = call.operator.inputs[position].name
                wanted = f"one value for each channel of {call.type(0)}"
                call.fail(f"needs {name} to have {wanted}, not to be {call.type(position)}")
    return _improved(call, [x, x] if call.operator.name == "Dropout" else [x])


@rule("LayerNormalization RMSNormalization")
def layer_normalization(call: Call) -> list[Fact]:
    x = call.shape(0)
    if x is not None:
        call.axis(call.attribute("axis"), len(x))
        for position in range(1, len(call.inputs)):
            call.need_broadcast(position, x)
    return ask_onnx(call)


@rule("OneHot")
def one_hot(call: Call) -> list[Fact]:
    call.need_scalar(1)
    facts, shape = ask_onnx(call), call.shape(0)
    if shape is None:
        return facts
    depth = stored((call.values(1) or (None,))[0], TensorProto.INT64)
    if dims.at_most(depth, -1):
        call.fail(f"needs a depth that is not negative, not {depth}")
    axis = call.axis(call.attribute("axis"), len(shape) + 1)
    return [call.result((*shape[:axis], depth, *shape[axis:]))]


@rule("BlackmanWindow HammingWindow HannWindow")
def window(call: Call) -> list[Fact]:
    return _improved(call, [(_number(call, 0),)])


@rule("MelWeightMatrix")
def mel_weight_matrix(call: Call) -> list[Fact]:
    return _improved(call, [(_one_sided(_number(call, 1)), _number(call, 0))])


@rule("STFT")
def stft(call: Call) -> Fact:
    call.need_rank(0, 3)
    call.need_rank(2, 1)
    batch, length, _ = call.shape(0) or (None,) * 3
    step, stated, (taps,) = _number(call, 1), _number(call, 3), call.shape(2) or (None,)
    if clash(stated, taps):
        call.fail(f"has a frame_length of {stated}, but its window is {call.type(2)}")
    frame = taps if stated is None else stated
    if dims.at_most(step, 0) or dims.at_most(frame, 0):
        call.fail("needs a positive frame_step and frame_length")
    frames = dims.add(dims.floor_divide(dims.subtract(length, frame), step), 1)
    bins = _one_sided(frame) if call.attribute("onesided") else frame
    return call.result((batch, None if dims.at_most(frames, 0) else frames, bins, 2))


@rule("Compress")
def compress(call: Call) -> Fact:
    call.need_rank(1, 1)
    shape, axis, kept = call.shape(0), call.attribute("axis"), call.values(1)
    count = None if kept is None or None in kept else sum(kept)
    if axis is None or shape is None:
        return call.result((count,) if axis is None else None)
    axis = call.axis(axis, len(shape))
    return call.result((*shape[:axis], count, *shape[axis + 1 :]))


@rule("GatherElements ScatterElements Scatter")
def by_elements(call: Call) -> Fact:
    data, indices = call.shape(0), call.shape(1)
    if data is not None:
        call.need_rank(1, len(data))
        axis = call.axis(call.attribute("axis"), len(data))
        call.need_indices(1, axis, data[axis])
    if call.operator.name == "GatherElements":
        return call.result(unknown_sizes(data) if indices is None else indices)
    if merge(TensorType(0, indices), TensorType(0, call.shape(2))) is None:
        call.fail(f"needs one update for each index, not {call.type(2)} for {call.type(1)}")
    return call.result(data)


# onnx 1.19 ends the process on the faults that the next two rules refuse.
@rule("GatherND")
def gather_nd(call: Call) -> list[Fact]:
    if call.attribute("batch_dims", 0) < 0:
        call.fail(f"needs batch_dims of at least 0, not {call.attribute('batch_dims')}")
    return ask_onnx(call)


@rule("SplitToSequence")
def split_to_sequence(call: Call) -> list[Fact]:
    if call.shape(1) == () and dims.at_most(_number(call, 1), 0):
        call.fail(f"cannot cut {call.type(0)} into parts of {_number(call, 1)}")
    return ask_onnx(call)


@rule("SequenceEmpty")
def sequence_empty(call: Call) -> Fact:
    return Fact(ask_onnx(call)[0].type, ())


@rule("SequenceInsert")
def sequence_insert(call: Call) -> list[Fact]:
    facts = ask_onnx(call)
    if call.values(0) == () and (type := merge(facts[0].type, SequenceType(call.type(1)))):
        return [Fact(type)]
    return facts


@rule("CenterCropPad")
def center_crop_pad(call: Call) -> Fact:
    call.need_rank(1, 1)
    shape, wanted = call.shape(0), call.elements(1)
    if shape is None:
        return call.result(None)
    axes = call.axes(call.attribute("axes", range(len(shape))), len(shape))
    if wanted is not None and len(wanted) != len(axes):
        call.fail(f"needs one size for each of the axes {spell(axes)}, not {spell(wanted)}")
    sizes = dict(zip(axes, wanted or [None] * len(axes), strict=True))
    return call.result([sizes.get(axis, size) for axis, size in enumerate(shape)])


@rule("CumProd CumSum")
def running(call: Call) -> Fact:
    shape, axis = call.shape(0), _number(call, 1)
    if shape is not None and isinstance(axis, int):
        call.axis(axis, len(shape))
    return call.result(shape)


@rule("Attention")
def attention(call: Call) -> list[Fact]:
    """onnx reads a named size as 0 here, so it is asked only to find faults."""
    (batch, heads, queries, _), key, value = (
        _by_head(call, position, "kv_num_heads" if position else "q_num_heads")
        for position in range(3)
    )
    call.need_rank(4, 4)
    ask_onnx(call)
    length = dims.add((call.shape(4) or (None,) * 4)[2] if call.has(4) else 0, key[2])
    y: Shape | None = (batch, heads, queries, value[3])
    if (rank := len(call.shape(0) or ())) != 4:
        y = (batch, queries, dims.multiply(heads, value[3])) if rank else None
    caches = [(batch, part[1], length, part[3]) for part in (key, value)]
    shapes = [y, *caches, (batch, heads, queries, length)]
    return [call.result(shapes[i], output=i) for i in range(len(call.results))]


def _by_head(call: Call, position: int, count: str) -> Shape:
    """An input of Attention as batch, heads, length and the size of a head."""
    call.need_rank(position, 4, 3)
    shape, heads = call.shape(position) or (None,) * 4, call.attribute(count)
    if len(shape) == 4:
        return shape
    if heads is None or heads < 1:
        call.fail(f"needs a positive {count} to cut {call.type(position)} into heads")
    return shape[0], heads, shape[1], dims.floor_divide(shape[2], heads)


@rule("StringNormalizer")
def string_normalizer(call: Call) -> Fact:
    call.need_rank(0, 1, 2)
    shape = call.shape(0)
    if shape and len(shape) == 2 and clash(shape[0], 1):
        call.fail(f"takes one row of strings, not {call.type(0)}")
    return call.result(shape and (*[1] * (len(shape) - 1), None))


@rule("GRU LSTM RNN")
def recurrent(call: Call) -> list[Fact]:
    for position in range(3):
        call.need_rank(position, 3)
    x, w, r = (call.shape(position) or (None,) * 3 for position in range(3))
    if clash(x[2], w[2]):
        call.fail(
            f"cannot apply the weights {call.type(1)} to {call.type(0)}: {w[2]} is not {x[2]}"
        )
    hidden = call.attribute("hidden_size", r[2])
    if clash(hidden, r[2]):
        call.fail(f"has a hidden_size of {hidden}, but R is {call.type(2)}")
    directions = 2 if call.attribute("direction") == "bidirectional" else 1
    every: Shape
    last: Shape
    if call.attribute("layout"):
        every, last = (x[0], x[1], directions, hidden), (x[0], directions, hidden)
    else:
        every, last = (x[0], directions, x[1], hidden), (directions, x[1], hidden)
    return [call.result(last if i else every, output=i) for i in range(len(call.results))]


@rule("LinearRegressor SVMRegressor TreeEnsembleRegressor", ML)
def regressor(call: Call) -> Fact:
    targets = call.attribute("n_targets", call.attribute("targets"))
    return call.result((_rows(call), 1 if call.operator.name == "SVMRegressor" else targets))


@rule("LinearClassifier SVMClassifier TreeEnsembleClassifier", ML)
def classifier(call: Call) -> list[Fact]:
    strings = call.attribute("classlabels_strings")
    labels = strings or call.attribute("classlabels_ints") or call.attribute("classlabels_int64s")
    # An SVM's scores may be by class or by pair of classes.
    is_by_class = call.operator.name != "SVMClassifier" and len(labels or ()) > 1
    columns = len(labels) if is_by_class else None
    element = TensorProto.STRING if strings else TensorProto.INT64
    rows = _rows(call)
    return [call.result((rows,), element=element), call.result((rows, columns), output=1)]


@rule("FeatureVectorizer", ML)
def feature_vectorizer(call: Call) -> Fact:
    widths = call.attribute("inputdimensions")
    return call.result((_rows(call), sum(widths) if widths else None))


@rule("DictVectorizer", ML)
def dict_vectorizer(call: Call) -> list[Fact]:
    vocabulary = call.attribute("string_vocabulary") or call.attribute("int64_vocabulary")
    return _improved(call, [(1, len(vocabulary) if vocabulary else None)])


@rule("CastMap", ML)
def cast_map(call: Call) -> list[Fact]:
    is_padded = call.attribute("map_form") == "SPARSE"
    return _improved(call, [(1, max(call.attribute("max_map"), 0) if is_padded else None)])


@rule("ArrayFeatureExtractor", ML)
def array_feature_extractor(call: Call) -> Fact:
    shape, indices = call.shape(0), call.shape(1)
    count = None if indices is None else dims.product(indices)
    return call.result(None if shape is None else (*(shape[:-1] or (1,)), count))


@rule("Gradient", "ai.onnx.preview.training")
def gradient(call: Call) -> list[Fact]:
    """Each gradient is like the input that it is taken for."""
    types = [
        fact.type if fact else type for fact, type in zip(call.inputs, call.results, strict=False)
    ]
    return list(map(Fact, (*types, *call.results[len(types) :])))


def _improved(call: Call, shapes: list[Shape | None]) -> list[Fact]:
    """onnx's answer, with what we know of the first outputs' shapes."""
    facts = ask_onnx(call)
    for position, (fact, shape) in enumerate(zip(facts, shapes, strict=False)):
        facts[position] = Fact(merge(fact.type, TensorType(0, shape)) or fact.type)
    return facts


def _number(call: Call, position: int) -> Size:
    values = call.values(position)
    return values[0] if values and len(values) == 1 else None


def _one_sided(length: Size) -> Size:
    return dims.add(dims.floor_divide(length, 2), 1)


def _rows(call: Call) -> Size:
    """The number of samples. A vector is one sample."""
    shape = call.shape(0)
    return None if not shape else 1 if len(shape) == 1 else shape[0]
