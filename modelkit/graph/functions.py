"""A function of a model as a block, so that a pass can change it like any other."""

from __future__ import annotations

from typing import NamedTuple

from onnx import FunctionProto

from modelkit.graph.domains import Domains
from modelkit.graph.draft import Draft
from modelkit.graph.nodes import Node
from modelkit.graph.queries import decoded
from modelkit.graph.read import Reader
from modelkit.graph.write import Writer
from modelkit.infer.facts import Fact
from modelkit.infer.flow import NOTHING
from modelkit.ops.schemas import find_operator
from modelkit.protos.functions import function_key
from modelkit.protos.versions import canonical_domain, opsets_of
from modelkit.protos.walk import all_nodes, copy_of, defined_names


class Signature(NamedTuple):
    """What a call gives a function."""

    inputs: tuple[Fact | None, ...]
    attributes: tuple[bytes, ...]

    @classmethod
    def of(cls, call: Node) -> Signature:
        return cls(
            tuple([slot.fact if slot else None for slot in call.inputs]),
            tuple(sorted(call.attributes)),
        )


def open_function(main: Draft, function: FunctionProto, call: Signature | None = None) -> Draft:
    """The body as a call sees it. With none, its types are unknown and its references unbound."""
    draft = Draft(function.name, main.opset, main)
    imports = [*(main.opened.header.opset_import if main.opened else ()), *function.opset_import]
    draft.domains = Domains(opsets_of(imports), main.journal)
    draft.is_function, draft.allows_for_empty = True, main.allows_for_empty
    reader = Reader(draft.root, origins=main.origins, scope=(function_key(function),))
    if call is not None:
        given = (*function.attribute_proto, *map(decoded, call.attributes))
        reader.binding = {a.name: a for a in given if not a.ref_attr_name}
    reader.function(function, call.inputs if call else [NOTHING] * len(function.input))
    draft.uninferred = iter(draft.top_nodes())
    return draft


def write_function(draft: Draft, original: FunctionProto) -> FunctionProto:
    """A function with the nodes of its opened body, and what it declares of those that remain."""
    function = copy_of(original)
    for field in ("input", "output", "node", "value_info"):
        function.ClearField(field)
    Writer.of_needed(draft.root).function(draft.root, function)
    present = defined_names(function) - {info.name for info in function.value_info}
    function.value_info.extend(info for info in original.value_info if info.name in present)
    return function


def replace_function(main: Draft, function: FunctionProto, body: Draft) -> None:
    """Give a model a function that was written from an opened body, with its lines."""
    key = function_key(function)
    main.functions[key] = function
    main.origins.update(Writer.of_needed(body.root).origins(body.root, (key,)))
    for domain, version in body.domains.current().items():
        main.domains.pinned.setdefault(domain, version)


def fits_opset(function: FunctionProto, opset: int, domain: str = "") -> bool:
    """Whether a function's operators are the same at an opset, as onnx's checker requires."""
    own = opsets_of(function.opset_import).get(domain, opset)
    names = {n.op_type for n in all_nodes(function) if canonical_domain(n.domain) == domain}
    return all(find_operator(domain, n, own) is find_operator(domain, n, opset) for n in names)
