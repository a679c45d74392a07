"""`op`: every standard operator as a function, and as a method of values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from modelkit.builder import eager, methods
from modelkit.builder.calls.custom import add_contrib, add_declared
from modelkit.builder.calls.literals import dtype_beside
from modelkit.builder.handles import find_draft
from modelkit.builder.value import Value
from modelkit.errors import BuildAttributeError, BuildValueError, printable
from modelkit.graph.draft import Draft
from modelkit.ops.contrib import contrib_hint, find_contrib
from modelkit.ops.schemas import Operator, versions_of
from modelkit.protos import nodes
from modelkit.protos.versions import NEWEST_OPSETS, canonical_domain


class _InGraph(methods.Namespace):
    def __init__(self, draft: Draft | None) -> None:
        self._draft = draft

    def _operate(
        self, domain: str, name: str, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        return eager.call(self._draft, domain, name, args, keywords)


class MlOperators(methods.MlOperators, _InGraph):
    """The operators of `ai.onnx.ml`."""


class PreviewOperators(methods.PreviewOperators, _InGraph):
    """The operators of `ai.onnx.preview`."""


class TrainingOperators(methods.TrainingOperators, _InGraph):
    """The operators of `ai.onnx.preview.training`."""


class Operators(methods.DefaultOperators, _InGraph):
    """The operators of ONNX, with its semantics and defaults: `op.Conv(x, w, pads=[1] * 4)`.

    Inputs go by position or by name, and attributes by keyword. `outputs` asks for optional or
    variadic outputs, by number or by a list of names. `name`, `doc` and `metadata` describe the
    node. The graph comes from the operands; with arrays alone the result is computed
    at once. `op.ml`, `op.preview` and `op.training` hold the other standard domains.

    An input is a value, an array, a list or a Python number, which takes the element type of the
    inputs beside it. `None` omits an optional one. `help(op.Conv)` describes an operator.

    Raises:
        BuildError: The operator does not exist at the graph's opset, or cannot take the arguments.

    Example:
        >>> x = mk.Graph("g").input("x", mk.float32["N", 4])
        >>> print(*(part.type for part in op.Split(x, [1, 3], axis=1)))
        float[N,1] float[N,3]
        >>> op.Relu(np.array([-1, 2], np.float32)).tolist()
        [0.0, 2.0]
    """

    def __init__(self, draft: Draft | None = None) -> None:
        super().__init__(draft)
        self.ml = MlOperators(draft)
        self.preview = PreviewOperators(draft)
        self.training = TrainingOperators(draft)

    def custom(
        self,
        op_type: str,
        /,
        *inputs: Any,
        domain: str = "",
        types: Any = None,
        version: int | None = None,
        **attributes: Any,
    ) -> Any:
        """Call an operator of any domain.

        onnxruntime's own operators, as far as the engine runs them, are checked and inferred like
        standard ones. Any other needs `types`.

        Args:
            op_type: The operator's name.
            *inputs: Its inputs. `None` omits one.
            domain: Its domain, such as `"com.microsoft"`.
            types: The type of its output, or a list with one for each, where `None` omits one.
                With it, a node of another domain is taken as written.
            version: The version of the domain to import, which is 1 unless given.
            **attributes: Its attributes, and the node's `name`, `doc` and `metadata`. For
                onnxruntime's operators, also inputs by name, and `outputs`: how many to return, or
                a list of their names.

        Returns:
            The output, or a tuple of them. On arrays alone, the engine computes them at once.

        Raises:
            BuildError: The operator cannot take the arguments, or is unknown and has no `types`.

        Example:
            >>> x = mk.Graph("g").input("x", mk.float16["N", 8])
            >>> print(op.custom("QuickGelu", x, domain="com.microsoft", alpha=1).type)
            float16[N,8]
        """
        domain = canonical_domain(domain)
        specs = list(types) if isinstance(types, list | tuple) else [types] * (types is not None)
        draft = self._draft or find_draft(inputs) or find_draft(attributes.values())
        pinned = (draft.domains if draft else eager.eager_domains()).pinned
        opsets = {domain: 1} | pinned | ({domain: version} if version and domain else {})
        contrib = find_contrib(domain, op_type, opsets[domain])
        if contrib and not specs and not (draft and (domain, op_type, "") in draft.functions):
            return eager.one_or_tuple(_call(draft, contrib, inputs, attributes, opsets, version))
        if domain in NEWEST_OPSETS and not contrib:
            hint = "" if versions_of(domain, op_type) else contrib_hint(domain, op_type)
            if hint:
                raise BuildAttributeError(f"there is no operator {printable(op_type)} here; {hint}")
            counted = {"outputs": len(specs)} if specs else {}
            return eager.call(self._draft, domain, op_type, inputs, counted | attributes)
        if attributes.pop("outputs", len(specs)) != len(specs):
            raise BuildValueError(
                f"{op_type} has one output for each of types=; leave out outputs="
            )
        proto = nodes.node(op_type, [], [], domain=domain, **attributes)
        dtypes = [dtype_beside(operand, inputs) for operand in inputs]
        if draft is None:
            values = [eager.as_data(*pair) for pair in zip(inputs, dtypes, strict=True)]
            results = eager.run(domain, op_type, values, proto.attribute, len(specs) or 1, opsets)
            return eager.one_or_tuple(results)
        arguments = draft, Value, proto, inputs, dtypes, specs, version
        slots = draft.journal.attempt(add_declared, *arguments)
        return eager.one_or_tuple([slot and Value(slot) for slot in slots])


def _call(
    draft: Draft | None,
    operator: Operator,
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    opsets: Mapping[str, int],
    version: int | None,
) -> list[Any]:
    """Add one of onnxruntime's operators to a graph, or compute it if there is none."""
    if draft is not None:
        slots = draft.journal.attempt(add_contrib, draft, operator, args, keywords, version)
        return list(map(Value, slots))
    return eager.compute(operator, args, keywords, opsets)


op = Operators()
