"""The classifiers and regressors of `ai.onnx.ml`."""

from __future__ import annotations

from onnx import TensorProto

from modelkit.infer.call import Call, rule
from modelkit.infer.facts import Fact
from modelkit.infer.rehearsal import is_held, rehearse
from modelkit.infer.rules.ml_features import features, samples
from modelkit.infer.upstream import ask_onnx
from modelkit.protos.versions import ML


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
    if not (has_sets and any(map(is_held, call.attributes.values()))):
        rehearse(call, features(call))
