"""The classifiers and regressors of `ai.onnx.ml`."""

from __future__ import annotations

from onnx import TensorProto

from modelkit.infer.call import Call, rule
from modelkit.infer.facts import Fact
from modelkit.infer.rehearsal import is_held, rehearse
from modelkit.infer.rules.ml_features import features, samples
from modelkit.infer.upstream import ask_onnx
from modelkit.protos.schemas import ML


@rule("LinearRegressor SVMRegressor TreeEnsembleRegressor", ML)
def regressor(call: Call) -> Fact:
    rehearse(call, features(call))
    targets = call.attribute("n_targets", call.attribute("targets"))
    return call.result((samples(call), 1 if call.operator.name == "SVMRegressor" else targets))


@rule("LinearClassifier SVMClassifier TreeEnsembleClassifier", ML)
def classifier(call: Call) -> list[Fact]:
    rehearse(call, features(call))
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
    call.need_rank(0, 2)
    # Sets are matched with their nodes by data, so zeros cannot stand in for it.
    if "membership_values" not in call.attributes or not any(
        map(is_held, call.attributes.values())
    ):
        rehearse(call, features(call))
    return ask_onnx(call)
