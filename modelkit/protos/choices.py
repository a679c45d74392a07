"""The words that a text attribute may be. Schemas list them only in prose."""

from __future__ import annotations

from functools import cache

from onnx import AttributeProto

from modelkit.errors import BuildValueError, did_you_mean, printable
from modelkit.protos.schemas import NEWEST_OPSETS, Operator, versions_of
from modelkit.protos.tensors import decode_text
from modelkit.protos.traits import REVIEWED_OPSET

_TEXT_KINDS = (AttributeProto.STRING, AttributeProto.STRINGS)

_COORDINATES = "half_pixel pytorch_half_pixel align_corners asymmetric tf_crop_and_resize"

# By attribute, or by operator and attribute: the choices from each version on.
_CHOICES: dict[str, dict[int, str]] = {
    "aggregate_function": {1: "AVERAGE SUM MIN MAX"},
    "approximate": {1: "none tanh"},
    "auto_pad": {1: "NOTSET SAME_UPPER SAME_LOWER VALID"},
    "case_change_action": {1: "LOWER UPPER NONE"},
    "cast_to": {1: "TO_FLOAT TO_STRING TO_INT64"},
    "direction": {1: "forward reverse bidirectional"},
    "keep_aspect_ratio_policy": {1: "stretch not_larger not_smaller"},
    "kernel_type": {1: "LINEAR POLY RBF SIGMOID"},
    "map_form": {1: "DENSE SPARSE"},
    "nearest_mode": {1: "round_prefer_floor round_prefer_ceil floor ceil"},
    "nodes_modes": {1: "BRANCH_LEQ BRANCH_LT BRANCH_GTE BRANCH_GT BRANCH_EQ BRANCH_NEQ LEAF"},
    "norm": {1: "MAX L1 L2"},
    "padding_mode": {1: "zeros border reflection"},
    "pixel_format": {1: "RGB BGR Grayscale"},
    "post_transform": {1: "NONE SOFTMAX LOGISTIC SOFTMAX_ZERO PROBIT"},
    "reduction": {1: "none add mul", 18: "none add mul max min", 29: "none add mul max min mean"},
    "round_mode": {1: "up down nearest"},
    "update_rule": {1: "linear gated delta gated_delta"},
    "BitShift.direction": {1: "LEFT RIGHT"},
    "CausalConvWithState.activation": {1: "none silu swish"},
    "DepthToSpace.mode": {1: "DCR CRD"},
    "GridSample.mode": {1: "bilinear nearest bicubic", 20: "linear nearest cubic"},
    "Momentum.mode": {1: "standard nesterov"},
    "NegativeLogLikelihoodLoss.reduction": {1: "none sum mean"},
    "Pad.mode": {1: "constant reflect edge", 19: "constant reflect edge wrap"},
    "Resize.coordinate_transformation_mode": {
        1: f"{_COORDINATES} tf_half_pixel_for_nn",
        13: _COORDINATES,
        19: f"{_COORDINATES} half_pixel_symmetric",
    },
    "Resize.mode": {1: "nearest linear", 11: "nearest linear cubic"},
    "RoiAlign.coordinate_transformation_mode": {1: "half_pixel output_half_pixel"},
    "RoiAlign.mode": {1: "avg max"},
    "SoftmaxCrossEntropyLoss.reduction": {1: "none sum mean"},
    "SpaceToDepth.mode": {1: "DCR CRD"},
    "TensorScatter.mode": {1: "linear circular"},
    "TfIdfVectorizer.mode": {1: "TF IDF TFIDF"},
    "Upsample.mode": {1: "nearest bilinear", 7: "nearest linear"},
}

# Exporters write the first for auto_pad, and the second is the default of GRU-1.
_SPELLINGS = {"": "NOTSET", "foward": "forward"}


@cache
def choices(operator: Operator, name: str) -> tuple[str, ...]:
    """The words that an attribute may be at this version. There are none if it is free text."""
    spec = operator.attributes.get(name)
    is_text = spec and spec.kind in _TEXT_KINDS
    if not is_text or operator.domain not in NEWEST_OPSETS or operator.since > REVIEWED_OPSET:
        return ()
    history = _CHOICES.get(f"{operator.name}.{name}") or _CHOICES.get(name) or {1: ""}
    return tuple(history[max(since for since in history if since <= operator.since)].split())


def check_choice(operator: Operator, attribute: AttributeProto, *, exact: bool = True) -> None:
    """Refuse text that is not one of the choices at this version or, unless `exact`, at any."""
    name = attribute.name
    if attribute.ref_attr_name or attribute.type not in _TEXT_KINDS:
        return
    versions = versions_of(operator.domain, operator.name)
    lists = [choices(other, name) for other in ([operator] if exact else versions)]
    words = list(dict.fromkeys(word for words in lists for word in words))
    given = attribute.strings if attribute.type == AttributeProto.STRINGS else [attribute.s]
    for word in map(decode_text, dict.fromkeys(given)) if words else ():
        if _SPELLINGS.get(word, word) in words:
            continue
        having = [other.since for other in versions if word in choices(other, name)]
        later = [since for since in having if since > operator.since]
        when = ""
        if having:
            when = f" before opset {later[0]}" if later else " at this opset"
        hint = did_you_mean(word, words) or f"; it may be {', '.join(words[:-1])} or {words[-1]}"
        raise BuildValueError(f"{operator.name}: {name} cannot be '{printable(word)}'{when}{hint}")
