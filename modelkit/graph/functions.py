"""Functions as blocks, and their nodes or those of a branch in the place of a call."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from onnx import FunctionProto, NodeProto

from modelkit.errors import BuildValueError, printable
from modelkit.graph import edit
from modelkit.graph.domains import Domains
from modelkit.graph.draft import Draft
from modelkit.graph.inference import follow, infer, slots_within, take_facts
from modelkit.graph.nodes import Block, Change, Node, Slot, in_order, is_in_graph
from modelkit.graph.queries import decoded, input_facts, is_output, known_values, label, result
from modelkit.graph.read import Reader, keep_unused
from modelkit.graph.write import Writer, in_dependency_order, proto_of
from modelkit.infer.facts import Fact
from modelkit.infer.flow import NOTHING, Flow
from modelkit.ops.schemas import find_operator
from modelkit.protos.functions import FunctionKey, bind_attributes, function_key, with_callees
from modelkit.protos.versions import canonical_domain, opsets_of
from modelkit.protos.walk import all_nodes, copy_of, defined_names, rename_all, subgraphs


class Signature(NamedTuple):
    """What a call gives a function."""

    inputs: tuple[Fact | None, ...]
    attributes: tuple[bytes, ...]

    @classmethod
    def of(cls, call: Node) -> Signature:
        return cls(input_facts(call), tuple(sorted(call.attributes)))


def open_function(main: Draft, function: FunctionProto, call: Signature | None = None) -> Draft:
    """The body as a call sees it. With none, its types are unknown and its references unbound."""
    draft = Draft(function.name, main.opset, main)
    imports = [*(main.opened.header.opset_import if main.opened else ()), *function.opset_import]
    draft.domains = Domains(opsets_of(imports), main.journal)
    draft.function, draft.allows_for_empty = function_key(function), main.allows_for_empty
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


# Put the nodes of a function, of a branch or of another model in the place of one node.

_OUTER = "caller__"


def inline_call(
    node: Node,
    body_for: Callable[[NodeProto], FunctionProto] | None = None,
    *,
    is_shared: bool = True,
) -> list[Node]:
    """Replace a node by the nodes of its function, which are returned without their types.

    `body_for` gives another body for the call. What a function that `is_shared` declares may be
    true of another call only.
    """
    block, draft = node.block, node.block.draft
    # A graph that the call passes in speaks of the caller's values, whatever their names.
    call, aliases = proto_of(node), {slot.name: _OUTER + slot.name for slot in node.reads()}
    for graph in subgraphs(call):
        rename_all(graph, _OUTER.__add__, aliases)
    function = (
        body_for(call) if body_for else bind_attributes(draft.functions[node.key], call.attribute)
    )
    for role, given, formal in (
        ("input", node.inputs, function.input),
        ("output", node.outputs, function.output),
    ):
        if any(given[len(formal) :]):
            raise BuildValueError(
                f"{label(node)} has {len(given)} {role}s, "
                f"but the function {printable(function.name)} has {len(formal)}"
            )
    prefix = f"{node.name or node.first_name or function.name}/"
    reader = Reader(
        block,
        outer=lambda _: None,
        naming=lambda slot, name: draft.names.suggest(slot, prefix + name.removeprefix(_OUTER)),
        origins=draft.origins,
        scope=(node.key,),
        has_comments=bool(node.comments),
    )
    reader.slots |= dict.fromkeys(function.input) | dict(
        zip(function.input, node.inputs, strict=False)
    )
    reader.slots |= {aliases[slot.name]: slot for slot in node.reads()}
    made = reader.nodes(function.node[:])
    for info in function.value_info:
        if (slot := reader.slots.get(info.name)) and slot.node and slot.is_generated:
            slot.info = slot.label = info
    for inner in made:
        _settle_in(
            inner,
            node,
            f"{node.name or function.name}/",
            Change.RANK if is_shared else Change.SIZES,
        )
    unused = [inner for inner in made if not any(slot.uses for slot in inner.outputs if slot)]
    results = [reader.slots.get(name) for name in function.output]
    if any(old and not new for old, new in zip(node.outputs, results, strict=False)):
        raise BuildValueError(f"{label(node)} returns an input that it omits")
    made += give_way(node, results, set(made))
    if any(node.outputs) and (maker := result(node).node):
        maker.comments = node.comments + maker.comments
    keep_unused(block, unused)
    return made


def give_way(node: Node, results: Sequence[Slot | None], made: Container[Node]) -> list[Node]:
    """Retire a node, whose outputs are now these results of `made`. Returns the copies it added."""
    copies, taken = [], dict[Slot, Slot]()
    for old, new in zip(node.outputs, results, strict=False):
        if old and new:
            if new in taken or new.node not in made:
                new = edit.add(node.block, "Identity", [taken.get(new, new)])
                assert new.node is not None
                new.node.origin = node.origin
                copies.append(new.node)
            taken[new] = old
            edit.redefine(old, new)
    edit.retire(node)
    return copies


def take_branch(node: Node, branch: Block) -> list[Slot]:
    """Move what a branch holds to the block of its If, and return its outputs."""
    block, journal = node.block, node.block.draft.journal
    nodes = list(in_dependency_order(branch))
    stored = [slot for slot in branch.loaded.values() if slot.block is branch and not slot.node]
    for slot in (*stored, *(slot for inner in nodes for slot in inner.outputs if slot)):
        journal.set(slot, "block", block)
        block.draft.names.lift(slot)
        if slot.info is None and slot.node and not is_output(slot):
            journal.set(slot, "info", slot.label)
    for inner in nodes:
        journal.set(inner, "block", block)
        for body in inner.bodies:
            journal.set(body, "parent", block)
        if inner.name:
            edit.free_name(inner, inner.name)
    journal.set(block, "nodes", [*block.nodes, *nodes])
    journal.set(branch, "nodes", [])
    results = [output.slot for output in in_order(branch.outputs)]
    for output in list(branch.outputs):
        edit.drop_output(output)
    return results


def drop_impossible_branches(draft: Draft) -> None:
    """Replace each If by its live branch, where the other cannot take the shapes.

    PyTorch guards a Squeeze with such an If. Once the size is fixed, the Squeeze never runs, but
    runtimes still infer it and refuse the model. A call that has one is inlined.
    """
    is_changed = True
    while is_changed:
        is_changed = False
        nodes = [
            node for node in draft.root.all_nodes() if node.op_type == "If" or not node.operator
        ]
        for node in reversed(nodes):  # An inner one may be all that is wrong with an outer one.
            if is_in_graph(node):
                is_changed |= _drop_impossible(node)


def _drop_impossible(node: Node) -> bool:
    draft = node.block.draft
    function = draft.functions.get(node.key)
    if function is None and (
        node.key != ("", "If", "") or not any(map(known_values, node.reads()[:1]))
    ):
        return False
    flow = Flow(draft.domains.current(), draft.functions)
    flow.tries_dead_branches = True
    found = [inner.is_impossible for inner in follow(node, flow=flow).inner.values()]
    if function is not None and flow.has_impossible_call:
        for inner in inline_call(node):
            take_facts(inner, infer(inner)[0])
        drop_functions(draft, [node.key])
    elif function is None and sorted(found) == [False, True]:
        branch = node.bodies[found.index(False)]
        made = set(branch.nodes)
        give_way(node, take_branch(node, branch), made)
    else:
        return False
    return True


def drop_functions(draft: Draft, keys: Iterable[FunctionKey]) -> None:
    """Remove those of these functions that nothing calls."""
    nodes = (node for block in draft.blocks() for node in block.nodes if node.is_alive)
    doomed = set(keys)
    staying = {node.key for node in nodes} | draft.functions.keys() - doomed
    for key in doomed - with_callees(draft.functions, staying):
        draft.journal.remove(draft.functions, key)


def _settle_in(node: Node, call: Node, prefix: str, change: Change) -> None:
    """Give a node of a function what it lacks outside it."""
    node.origin = node.origin or call.origin
    if node.name:
        edit.free_name(node, prefix + node.name)
    invalidate_within(node, change)


def invalidate_within(node: Node, change: Change) -> None:
    """For a node from elsewhere, where names of sizes had other meanings."""
    node.block.draft.edits.is_edited = True
    for slot in filter(None, (*node.outputs, *slots_within(node))):
        slot.invalidated = change
