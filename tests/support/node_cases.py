"""The node cases that the installed onnx ships."""

import warnings
from functools import cache

from onnx.backend.test.loader import load_model_tests


@cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}
