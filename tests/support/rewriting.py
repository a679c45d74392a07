"""Small models, and what rewriting leaves of them."""

import numpy as np

import modelkit as mk
from modelkit.protos.walk import all_nodes


def parse(text, opset=18, ir_version=9):
    """The graph `g`, which may be followed by functions of the domain `local`."""
    imports = f'["" : {opset}, "local" : 1]'
    function = f'<domain: "local", opset_import: {imports}>'
    text = text.replace("FUNCTION", function)
    return mk.parse(f"<ir_version: {ir_version}, opset_import: {imports}>\ng {text}")


def operators(model):
    """The operators of all nodes but constants: in the main graph, its bodies, then functions."""
    nodes = all_nodes(model.bundle.proto)
    return " ".join(node.op_type for node in nodes if node.op_type != "Constant")


def floats(*values):
    return np.array(values, np.float32)
