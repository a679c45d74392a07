"""Convert onnx's node cases to other opsets, with modelkit and with onnx.version_converter.

    python benchmarks/opsets.py [OPSET ...] [--list]

A converted case must pass onnx's full check if the original does, and give the case's expected
results on modelkit's engine and on onnxruntime, wherever the original does. onnxruntime has no
kernel for many pairs of an old version and a type, so its refusing to load is not held against it.
"""

import argparse
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import version_converter
from onnx.backend.test.loader import load_model_tests

from modelkit.errors import BuildValueError, ModelkitError
from modelkit.model import Model, Session
from modelkit.ops.traits import traits_of
from modelkit.protos.containers import to_value
from modelkit.protos.versions import NEWEST_OPSETS, opsets_of

OUTCOMES = (
    "same results",
    "refused",
    "invalid model",
    "fails to run",
    "different results",
    "no runtime",
)

CONVERTERS = {
    "modelkit": (lambda model, opset: Model(model).with_opset(opset).proto, BuildValueError),
    "onnx.version_converter": (version_converter.convert_version, Exception),
}


class Case:
    """A model with feeds and expected results, and the judges that accept it as it is."""

    def __init__(self, name, model, feeds, expected, rtol=1e-3, atol=1e-7):
        self.name, self.model, self.feeds, self.expected = name, model, feeds, expected
        self.rtol, self.atol = rtol, atol
        self.opset = opsets_of(model.opset_import).get("")
        self.is_valid = is_valid(model)
        runtimes = (on_engine, on_onnxruntime)
        self.judges = [run for run in runtimes if self.verdict(run, model) == "same results"]

    def verdict(self, run, model):
        results = run(model, self.feeds)
        if isinstance(results, str):
            return results
        return "same results" if self.is_close(results, self.expected) else "different results"

    def is_close(self, actual, expected):
        if isinstance(expected, list):
            is_alike = isinstance(actual, list) and len(actual) == len(expected)
            return is_alike and all(map(self.is_close, actual, expected))
        if expected is None or actual is None or isinstance(expected, dict):
            return actual is expected or (isinstance(actual, dict) and actual == expected)
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return False
        if "float" not in expected.dtype.name:
            return np.array_equal(actual, expected)
        rtol = 2**-6 if expected.dtype.name == "bfloat16" else self.rtol  # As onnx's runner has it.
        wide = actual.astype(np.float64), expected.astype(np.float64)
        return bool(np.allclose(*wide, rtol, self.atol, equal_nan=True))

    def outcome(self, converter, opset):
        convert, refusal = CONVERTERS[converter]
        try:
            converted = convert(self.model, opset)
        except refusal:
            return "refused"
        if self.is_valid and not is_valid(converted):
            return "invalid model"
        verdicts = [self.verdict(run, converted) for run in self.judges]
        worst_first = ("different results", "fails to run", "same results")
        return next((verdict for verdict in worst_first if verdict in verdicts), "no runtime")


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def on_engine(model, feeds):
    try:
        return Session(model).run(None, feeds)
    except ModelkitError:
        return "fails to run"


def on_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except Exception:  # Its errors share no base class.
        return "no runtime"
    try:
        return session.run(None, feeds)
    except Exception:
        return "fails to run"


def shipped_cases():
    """onnx's node cases that use the default domain, without those whose results are random."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    for case in cases:
        model = case.model or onnx.load(Path(case.model_dir, "model.onnx"))
        is_random = any(traits_of(node.domain, node.op_type).random for node in model.graph.node)
        if "" in opsets_of(model.opset_import) and not is_random:
            inputs, outputs = case.data_sets[0] if case.data_sets else _stored_data(case, model)
            names = [value.name for value in model.graph.input]
            feeds = dict(zip(names, map(_plain, inputs), strict=False))
            yield case.name, model, feeds, list(map(_plain, outputs)), case.rtol, case.atol


def _stored_data(case, model):
    """Older versions of onnx ship the data as files."""
    kinds = {"sequence_type": onnx.SequenceProto, "optional_type": onnx.OptionalProto}
    folder = Path(case.model_dir, "test_data_set_0")
    return [
        [
            kinds.get(value.type.WhichOneof("value"), onnx.TensorProto).FromString(
                (folder / f"{role}_{position}.pb").read_bytes()
            )
            for position, value in enumerate(getattr(model.graph, role))
        ]
        for role in ("input", "output")
    ]


def _plain(value):
    if hasattr(value, "SerializeToString"):
        return to_value(value)
    if isinstance(value, list):
        return list(map(_plain, value))
    if value is None or isinstance(value, dict):
        return value
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("opsets", nargs="*", type=int, default=[13, 18, NEWEST_OPSETS[""]])
    parser.add_argument("--list", action="store_true", help="name the cases that go wrong")
    arguments = parser.parse_args()
    cases = [Case(*parts) for parts in shipped_cases()]
    print(f"onnx {onnx.__version__}, onnxruntime {onnxruntime.__version__}\n")
    print("| To opset | Converter | Cases |", " | ".join(map(str.capitalize, OUTCOMES)), "|")
    print("|---" * (3 + len(OUTCOMES)) + "|")
    wrong = []
    for opset in arguments.opsets:
        chosen = [case for case in cases if case.opset != opset]
        for converter in CONVERTERS:
            outcomes = {case.name: case.outcome(converter, opset) for case in chosen}
            counts = Counter(outcomes.values())
            cells = [opset, converter, len(chosen), *(counts[outcome] for outcome in OUTCOMES)]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            wrong += [
                f"{converter} to {opset}: {name}: {outcome}"
                for name, outcome in outcomes.items()
                if outcome not in OUTCOMES[:2]
            ]
    if arguments.list:
        print("", *wrong, sep="\n")


if __name__ == "__main__":
    main()
