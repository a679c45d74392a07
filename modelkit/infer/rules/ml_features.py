"""The operators of `ai.onnx.ml` that prepare features."""

from __future__ import annotations

from modelkit.infer import dims
from modelkit.infer.call import Call, rule
from modelkit.infer.facts import Fact
from modelkit.infer.rules.elementwise import same_shape
from modelkit.infer.upstream import improve_on_onnx
from modelkit.protos.schemas import ML
from modelkit.protos.types import Size

rule("Binarizer Imputer Normalizer Scaler", ML)(same_shape)


@rule("FeatureVectorizer", ML)
def feature_vectorizer(call: Call) -> Fact:
    widths = call.attribute("inputdimensions")
    return call.result((samples(call), sum(widths) if widths else None))


@rule("DictVectorizer", ML)
def dict_vectorizer(call: Call) -> list[Fact]:
    vocabulary = call.attribute("string_vocabulary") or call.attribute("int64_vocabulary")
    return improve_on_onnx(call, [(1, len(vocabulary) if vocabulary else None)])


@rule("CastMap", ML)
def cast_map(call: Call) -> list[Fact]:
    is_padded = call.attribute("map_form") == "SPARSE"
    return improve_on_onnx(call, [(1, max(call.attribute("max_map"), 0) if is_padded else None)])


@rule("ArrayFeatureExtractor", ML)
def array_feature_extractor(call: Call) -> Fact:
    shape, indices = call.shape(0), call.shape(1)
    count = None if indices is None else dims.product(indices)
    return call.result(None if shape is None else (*(shape[:-1] or (1,)), count))


def samples(call: Call) -> Size:
    """The number of samples. A vector is one sample."""
    shape = call.shape(0)
    return None if not shape else 1 if len(shape) == 1 else shape[0]
