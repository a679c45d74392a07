"""Node cases with one thing changed: a shape, a constant, an attribute, an input or the opset.

Most are then invalid. Every input is a constant, so whatever is wrong with one is static.
"""

import random
from functools import cache

import numpy as np
from onnx import AttributeProto, TensorProto, helper, numpy_helper, parser

from modelkit.infer.facts import Fact, fact_of
from modelkit.ops.schemas import find_operator, versions_of
from modelkit.ops.signature import choices
from modelkit.protos.types import TensorType
from modelkit.protos.versions import opsets_of
from tests.support.engine import case_data
from tests.support.node_cases import node_cases

_MAX_ELEMENTS = 3000

_TREE = """nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [1, 0, 0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.5, 0.0, 0.0],
    nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0]"""

# Operators that have no node case, each with its opset.
_UNCOVERED = [
    (
        3,
        f"""<float[2,2] x = {{1, 2, 3, 4}}, int64[2] i = {{0, 1}}> {{
        y = ai.onnx.ml.Scaler<offset = [1.0, 2.0], scale = [2.0]>(x)
        y = ai.onnx.ml.Imputer<imputed_value_floats = [1.0, 2.0]>(x)
        y = ai.onnx.ml.Normalizer(x)
        y = ai.onnx.ml.FeatureVectorizer<inputdimensions = [2, 2]>(x, x)
        y = ai.onnx.ml.OneHotEncoder<cats_int64s = [0, 1]>(i)
        y = ai.onnx.ml.CategoryMapper<cats_int64s = [0, 1], cats_strings = ["a", "b"]>(i)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(x)
        y = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0], intercepts = [1.0]>(x)
        y, z = ai.onnx.ml.LinearClassifier<
            coefficients = [1.0, 2.0, 3.0, 4.0], classlabels_ints = [0, 1]>(x)
        y = ai.onnx.ml.SVMRegressor<
            n_supports = 1, support_vectors = [1.0, 2.0], coefficients = [1.0], rho = [0.5]>(x)
        y, z = ai.onnx.ml.SVMClassifier<
            classlabels_ints = [0, 1], vectors_per_class = [1, 1], coefficients = [1.0, -1.0],
            support_vectors = [1.0, 2.0, 3.0, 4.0], rho = [0.5]>(x)
        y = ai.onnx.ml.TreeEnsembleRegressor<{_TREE}, n_targets = 1, target_treeids = [0, 0],
            target_nodeids = [1, 2], target_ids = [0, 0], target_weights = [1.0, 2.0]>(x)
        y, z = ai.onnx.ml.TreeEnsembleClassifier<{_TREE}, classlabels_int64s = [0, 1],
            class_treeids = [0, 0], class_nodeids = [1, 2], class_ids = [0, 1],
            class_weights = [1.0, 1.0]>(x) }}""",
    ),
    (
        22,
        """<float[2,2] x = {1, 2, 3, 4}, float[1,1,2,2] image = {1, 2, 3, 4},
        float[1,5] regions = {0, 0, 0, 1, 1}> {
        y = RandomNormal<shape = [2, 3]>()
        y = RandomUniform<shape = [2, 3]>()
        y = RandomNormalLike(x)
        y = RandomUniformLike(x)
        y = Multinomial(x)
        y = SequenceConstruct(x, x)
        y = MaxRoiPool<pooled_shape = [1, 2]>(image, regions) }""",
    ),
]


@cache
def small_cases():
    """By operator, the cases of one node without subgraphs, whose inputs are small tensors."""
    found = {}
    for _, case in sorted(node_cases().items()):
        model, feeds, _ = case_data(case)
        [node, *others] = model.graph.node
        are_small = all(
            isinstance(array, np.ndarray | np.generic) and array.size <= _MAX_ELEMENTS
            for array in feeds.values()
        )
        if are_small and not others and not any(a.HasField("g") for a in node.attribute):
            inputs = {name: np.asarray(array) for name, array in feeds.items()}
            opset = opsets_of(model.opset_import)[node.domain]
            found.setdefault(node.op_type, []).append((node, inputs, opset))
    for opset, text in _UNCOVERED:
        graph = parser.parse_graph(f"g () => () {text}")
        inputs = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        for node in graph.node:
            found.setdefault(node.op_type, []).append((node, inputs, opset))
    return list(found.values())


class Perturbed:
    """One call, taken from a node case and then changed."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        groups = small_cases()
        node, inputs, self.opset = chance.choice(groups[seed % len(groups)])
        self.domain, self.name, self.outputs = node.domain, node.op_type, len(node.output)
        self.inputs = [inputs.get(name) for name in node.input]
        self.attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        if chance.random() < 0.4:
            self._go_back()
        changes = [self._reshape, self._set_element, self._set_attribute, self._recount, self._cast]
        for change in chance.choices(changes, [6, 2, 5, 2, 1], k=chance.choice([1, 1, 2])):
            change()

    @property
    def operator(self):
        return find_operator(self.domain, self.name, self.opset)

    @property
    def proto(self):
        """A model without outputs, so that it declares nothing."""
        names = [f"x{i}" if array is not None else "" for i, array in enumerate(self.inputs)]
        node = helper.make_node(
            self.name, names, [f"y{i}" for i in range(self.outputs)], domain=self.domain
        )
        for name, value in self.attributes.items():
            kind = self.operator.attributes[name].kind
            value = float(value) if kind == AttributeProto.FLOAT else value
            node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        stored = [
            numpy_helper.from_array(a, n) for n, a in zip(names, self.inputs, strict=True) if n
        ]
        graph = helper.make_graph([node], "perturbed", [], [], stored)
        imports = [
            helper.make_opsetid(*entry) for entry in {"": 21, self.domain: self.opset}.items()
        ]
        return helper.make_model(graph, opset_imports=imports)

    def blurred(self):
        """The inputs' facts, with some values, sizes and ranks forgotten, and the names' sizes."""
        facts, sizes = [], {}
        for array in self.inputs:
            fact = None if array is None else fact_of(array)
            if fact and self.chance.random() < 0.6:
                shape = tuple(self.chance.choice([n, n, f"N{n}", None]) for n in array.shape)
                sizes |= {f"N{n}": n for n in array.shape}
                fact = Fact(
                    TensorType(fact.type.element, shape if self.chance.random() < 0.8 else None)
                )
            facts.append(fact)
        return tuple(facts), sizes

    def __str__(self):
        inputs = [
            a
            if a is None
            else f"{a.dtype}{list(a.shape)}{a.ravel().tolist() if a.size < 9 else ''}"
            for a in self.inputs
        ]
        attributes = {k: v for k, v in self.attributes.items() if not isinstance(v, TensorProto)}
        return f"{self.operator}({', '.join(map(str, inputs))}) {attributes} -> {self.outputs}"

    def _go_back(self):
        """To an older version, at which an input may be an attribute."""
        formal = self.operator.inputs
        older = [v for v in versions_of(self.domain, self.name) if v.since <= self.opset]
        old = self.chance.choice(older)
        self.opset = old.since
        for parameter, array in zip(formal, self.inputs, strict=False):
            spec = old.attributes.get(parameter.name.lower())
            if spec and array is not None and array.size and array.dtype.kind in "if":
                items = array.ravel().tolist()
                is_list = spec.kind in (AttributeProto.INTS, AttributeProto.FLOATS)
                self.attributes[parameter.name.lower()] = items if is_list else items[0]
        if not (old.inputs and old.inputs[-1].variadic):
            del self.inputs[len(old.inputs) :]
        self.outputs = min(self.outputs, old.max_outputs)
        self.attributes = {
            name: value
            for name, value in self.attributes.items()
            if name in old.attributes and not (name == "to" and old.since == 1)
        }

    def _some_input(self, suits=lambda array: True):
        given = [i for i, array in enumerate(self.inputs) if array is not None and suits(array)]
        return self.chance.choice(given) if given else None

    def _reshape(self):
        if (position := self._some_input(lambda array: array.size)) is None:
            return
        array = self.inputs[position]
        shape, axis = list(array.shape), self.chance.randrange(max(array.ndim, 1))
        size = shape[axis] if shape else 1
        options = [[], [size + 1], [size - 1], [2 * size], [1], [0], [1, size], [size, 2]]
        shape[axis : axis + 1] = self.chance.choice(options)
        self.inputs[position] = np.resize(array, shape)

    def _set_element(self):
        position = self._some_input(lambda array: 0 < array.size <= 8 and array.dtype.kind in "if")
        if position is not None:
            array = self.inputs[position] = self.inputs[position].copy()
            array.flat[self.chance.randrange(array.size)] = self._number(1)

    def _set_attribute(self):
        if not self.operator.attributes:
            self._reshape()
            return
        chance = self.chance
        name, spec = chance.choice(sorted(self.operator.attributes.items()))
        old = self.attributes.pop(name, None)
        if old is not None and chance.random() < 0.15:
            return
        if spec.kind in (AttributeProto.INT, AttributeProto.FLOAT):
            number = self._number(int(old or 0))
            self.attributes[name] = number if spec.kind == AttributeProto.INT else float(number)
        elif spec.kind in (AttributeProto.INTS, AttributeProto.FLOATS):
            items = list(old or [1] * chance.randint(1, 4))
            place = chance.randrange(len(items))
            item = self._number(int(np.nan_to_num(items[place])))
            items[place : place + 1] = chance.choice([[], [item], [item], [items[place], item]])
            kind = int if spec.kind == AttributeProto.INTS else float
            self.attributes[name] = list(map(kind, items))
        elif spec.kind == AttributeProto.STRING:
            words = ["", *self.operator.schema.attributes[name].description.split()]
            known = choices(self.operator, name)
            self.attributes[name] = chance.choice(
                known if known and chance.random() < 0.8 else words
            )
        elif spec.kind == AttributeProto.STRINGS:
            self.attributes[name] = [*(old or []), b"Tanh"][chance.randrange(2) :]

    def _cast(self):
        """All the inputs of one element type get another."""
        position = self._some_input(lambda array: array.dtype.kind in "biuf")
        if position is not None:
            old = self.inputs[position].dtype
            new = self.chance.choice(["float16", "float32", "float64", "int32", "int64", "uint8"])
            with np.errstate(all="ignore"):
                self.inputs = [
                    a if a is None or a.dtype != old else a.astype(new) for a in self.inputs
                ]

    def _recount(self):
        choice, position = self.chance.randrange(3), self._some_input()
        if choice == 0 or position is None:
            self.outputs = max(1, self.outputs + self.chance.choice([-1, 1]))
        elif choice == 1:
            self.inputs[position] = None
        else:
            self.inputs.append(self.inputs[position])

    def _number(self, near):
        return self.chance.choice([-5, -2, -1, 0, 1, 2, 3, 7, near - 1, near + 1])
