"""The operators of `ai.onnx.ml`."""

from __future__ import annotations

from onnx import TensorProto

from modelkit.errors import plural
from modelkit.infer.call import Call, format_sizes, is_external, rehearse, rule
from modelkit.infer.facts import Fact, clash
from modelkit.infer.rules.elementwise import same_shape
from modelkit.infer.rules.sequences import need_keys_of_its_type
from modelkit.infer.upstream import ask_onnx, improve_on_onnx
from modelkit.ops import dims
from modelkit.protos.nodes import attribute_value
from modelkit.protos.types import MapType, Size, has_kind
from modelkit.protos.versions import ML

# The operators of `ai.onnx.ml` that prepare features.

_DEFAULTS = {"default_float": "f", "default_int64": "iu", "default_string": "O"}

rule("Binarizer", ML)(same_shape)


@rule("Normalizer", ML)
def normalizer(call: Call) -> Fact:
    call.need_rank(0, 1, 2)
    return same_shape(call)


@rule("Scaler", ML)
def scaler(call: Call) -> Fact:
    for name in ("offset", "scale"):
        if call.attribute(name):
            _need_one_for_each_feature(call, name)
    return same_shape(call)


@rule("Imputer", ML)
def imputer(call: Call) -> Fact:
    if has_kind(call.type(0), "fi"):
        is_float = has_kind(call.type(0), "f")
        _need_one_for_each_feature(call, f"imputed_value_{'floats' if is_float else 'int64s'}")
    return same_shape(call)


@rule("OneHotEncoder", ML)
def one_hot_encoder(call: Call) -> Fact:
    need_keys_of_its_type(call, "cats_strings", "cats_int64s")
    rehearse(call)
    if "cats_strings" in call.attributes and "cats_int64s" in call.attributes:
        call.fail("takes either cats_strings or cats_int64s, not both")
    shape, categories = call.shape(0), call.attribute("cats_strings", call.attribute("cats_int64s"))
    return call.result(None if shape is None else (*shape, len(categories)))


@rule("CategoryMapper LabelEncoder", ML)
def label_encoder(call: Call) -> list[Fact]:
    rehearse(call)
    [y] = improve_on_onnx(call, [call.shape(0)])
    if "values_floats" in call.operator.attributes and has_kind(y.type, "fiuO"):
        for name, kinds in _DEFAULTS.items():
            # Some exporters write out every default, which says nothing.
            usual = call.operator.attributes[name].default
            is_set = usual is not None and call.attribute(name) != attribute_value(usual)
            if is_set and not has_kind(y.type, kinds):
                call.fail(f"gives {y.type}, so it has no use for {name}")
    return [y]


@rule("ZipMap", ML)
def zip_map(call: Call) -> list[Fact]:
    rehearse(call, features(call))
    return ask_onnx(call)


@rule("FeatureVectorizer", ML)
def feature_vectorizer(call: Call) -> Fact:
    widths, count = call.attribute("inputdimensions"), len(call.inputs)
    if widths and (len(widths) != count or min(widths) < 0):
        call.fail(f"needs a size for each of {plural(count, 'input')}, not {format_sizes(widths)}")
    for position in range(1, count):
        if clash(samples(call, position), samples(call)):
            call.fail(f"cannot join {call.type(0)} and {call.type(position)}: the samples differ")
    return call.result((samples(call), sum(widths) if widths else None))


@rule("DictVectorizer", ML)
def dict_vectorizer(call: Call) -> list[Fact]:
    rehearse(call)
    if isinstance(entries := call.type(0), MapType):
        wanted = "string_vocabulary" if entries.key == TensorProto.STRING else "int64_vocabulary"
        if not call.attribute(wanted):
            call.fail(f"needs {wanted} for {entries}")
    vocabulary = call.attribute("string_vocabulary") or call.attribute("int64_vocabulary")
    return improve_on_onnx(call, [(1, len(vocabulary) if vocabulary else None)])


@rule("CastMap", ML)
def cast_map(call: Call) -> list[Fact]:
    is_padded = call.attribute("map_form") == "SPARSE"
    return improve_on_onnx(call, [(1, call.bounded("max_map", 0) if is_padded else None)])


@rule("ArrayFeatureExtractor", ML)
def array_feature_extractor(call: Call) -> Fact:
    shape, indices = call.shape(0), call.shape(1)
    call.need_axes(0, 1)
    call.need_values(1, 0, dims.subtract(shape[-1] if shape else None, 1), "one of the features")
    count = None if indices is None else dims.product(indices)
    return call.result(None if shape is None else (*(shape[:-1] or (1,)), count))


def samples(call: Call, position: int = 0) -> Size:
    """The number of samples. A vector is one sample."""
    shape = call.shape(position)
    return None if not shape else 1 if len(shape) == 1 else shape[0]


def features(call: Call) -> Size:
    """The number of features in a table of samples, or in one sample."""
    call.need_rank(0, 1, 2)
    return (call.shape(0) or (None,))[-1]


def _need_one_for_each_feature(call: Call, name: str) -> None:
    count, shape = len(call.attribute(name, ())), call.shape(0)
    if count != 1 and (not count or shape == () or (shape and clash(shape[-1], count))):
        wanted = f"one value, or one for each feature of {call.type(0)}"
        call.fail(f"needs {name} to have {wanted}, not {count}")


# The classifiers and regressors of `ai.onnx.ml`.


@rule("LinearRegressor SVMRegressor TreeEnsembleRegressor", ML)
def regressor(call: Call) -> Fact:
    _need_sound_model(call)
    targets = call.attribute("n_targets", call.attribute("targets"))
    return call.result((samples(call), 1 if call.operator.name == "SVMRegressor" else targets))


@rule("LinearClassifier SVMClassifier TreeEnsembleClassifier", ML)
def classifier(call: Call) -> list[Fact]:
    _need_sound_model(call)
    strings = call.attribute("classlabels_strings")
    labels = strings or call.attribute("classlabels_ints") or call.attribute("classlabels_int64s")
    # An SVM's scores may be by class or by pair of classes.
    is_by_class = call.operator.name != "SVMClassifier" and len(labels or ()) > 1
    columns = len(labels) if is_by_class else None
    element = TensorProto.STRING if strings else TensorProto.INT64
    rows = samples(call)
    return [call.result((rows,), element=element), call.result((rows, columns), output=1)]


@rule("TreeEnsemble", ML)
def tree_ensemble(call: Call) -> list[Fact]:
    _need_sound_model(call)
    return ask_onnx(call)


def _need_sound_model(call: Call) -> None:
    if call.operator.since >= 3:  # Until then, a vector is one sample.
        call.need_rank(0, 2)
    # Sets are matched with their nodes by data, so zeros cannot stand in for it.
    has_sets = "membership_values" in call.attributes
    if not (has_sets and any(map(is_external, call.attributes.values()))):
        rehearse(call, features(call))
