"""`op`: every standard operator as a function, and as a method of values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from modelkit.builder import eager, methods
from modelkit.builder.calls.dispatch import add_custom
from modelkit.builder.calls.literals import dtype_beside
from modelkit.builder.handles import find_draft
from modelkit.builder.value import Value
from modelkit.errors import BuildValueError
from modelkit.graph.draft import Draft
from modelkit.protos import nodes
from modelkit.protos.schemas import NEWEST_OPSETS, canonical_domain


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

    Inputs go by position or by name, and attributes by keyword. `outputs=n` asks for optional or
    variadic outputs. The graph comes from the operands; with arrays alone the result is computed
    at once. `op.ml`, `op.preview` and `op.training` hold the other standard domains.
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
        """Call an operator of any domain. `types` is its output's type, or a list of them.

        `version` is the domain's version to import, which is 1 unless given.
        """
        domain = canonical_domain(domain)
        specs = list(types) if isinstance(types, list | tuple) else [types] * (types is not None)
        if domain in NEWEST_OPSETS:
            counted = {"outputs": len(specs)} if specs else {}
            return eager.call(self._draft, domain, op_type, inputs, counted | attributes)
        if attributes.pop("outputs", len(specs)) != len(specs):
            raise BuildValueError(
                f"{op_type} has one output for each of types=; leave out outputs="
            )
        draft = self._draft or find_draft(inputs)
        proto = nodes.node(op_type, [], [], domain=domain, **attributes)
        dtypes = [dtype_beside(operand, inputs) for operand in inputs]
        if draft is None:
            values = [eager.as_data(*pair) for pair in zip(inputs, dtypes, strict=True)]
            opsets = eager.eager_domains().pinned | {domain: version or 1}
            results = eager.run(domain, op_type, values, proto.attribute, len(specs) or 1, opsets)
            return eager.one_or_tuple(results)
        arguments = draft, Value, proto, inputs, dtypes, specs, version
        return eager.one_or_tuple(list(map(Value, draft.journal.attempt(add_custom, *arguments))))


op = Operators()
