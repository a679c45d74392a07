"""Take the nodes of a model through the versions of their operators, or say why not."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache, partial

import numpy as np
from onnx import FunctionProto, ModelProto, NodeProto, TensorProto

from modelkit.builder.value import Value
from modelkit.errors import BuildError, BuildTypeError, BuildValueError, CheckError, printable
from modelkit.graph import edit
from modelkit.graph.declarations import retyped
from modelkit.graph.draft import Draft
from modelkit.graph.functions import (
    Signature,
    give_way,
    inline_call,
    open_function,
    replace_function,
    write_function,
)
from modelkit.graph.inference import infer, infer_until, take_facts
from modelkit.graph.nodes import Block, Node
from modelkit.graph.queries import attributes_of, element_of, input_facts, label, result
from modelkit.graph.read import read_model
from modelkit.graph.to_model import Written
from modelkit.graph.write import needed, proto_of
from modelkit.infer.call import bind_facts
from modelkit.infer.facts import Conflict, is_complete, map_sizes, shapeless
from modelkit.infer.flow import MAX_DEPTH
from modelkit.model import Model, as_written, open_graph
from modelkit.ops.schemas import Operator, explain_missing, find_operator, schema_body, versions_of
from modelkit.ops.signature import allowed_types, attribute_faults, choices
from modelkit.ops.traits import REVIEWED_OPSET
from modelkit.passes.opset import operators  # noqa: F401  # It fills the tables of adapters.
from modelkit.passes.opset.adapter import (
    DOWN,
    LOWERINGS,
    OLDEST_WRITTEN,
    UP,
    Adapter,
    Results,
    Rewrite,
    Unconvertible,
)
from modelkit.protos.functions import FunctionKey, function_table
from modelkit.protos.nodes import KIND_NAMES, attribute_value
from modelkit.protos.types import UNKNOWN, TensorType, from_proto
from modelkit.protos.versions import (
    NEWEST_OPSETS,
    canonical_domain,
    min_ir_version,
    opsets_of,
    required_ir_version,
)
from modelkit.protos.walk import Names, all_nodes, copy_of
from modelkit.protos.weights import Bundle

# Take one node through the versions of its operator, as far as the target opset.

OLDEST_TARGET = 7
"""Nothing is taken down past this opset, in which broadcasting took today's form."""

# Attributes that can go in any direction without changing a result, given that the types fit.
_IDLE = {"consumed_inputs", "output_sequence", "broadcast", "saturate", "sorted"}


def step_through(node: Node, target: int) -> Results | None:
    """Convert a node in place, or add other nodes and return the values that stand for it."""
    operator = node.operator
    assert operator is not None
    while (opset := _next_opset(operator, target)) is not None:
        for name, proto in attributes_of(node).items():  # Adapters rely on the schema's kinds.
            spec = operator.attributes.get(name)
            if spec and proto.type and proto.type != spec.kind:
                raise Unconvertible(f"{name} must be {KIND_NAMES[spec.kind]}")
        call = Rewrite(node, opset, target)
        if opset < operator.since <= OLDEST_TARGET and operator.domain == "":
            raise Unconvertible(f"it cannot be taken below opset {operator.since}")
        _keep_defaults(call)
        adapter = _adapter(operator, opset)
        if adapter and (results := adapter(call)) is not None:
            return results
        if (new := call.new) is None:
            raise Unconvertible(explain_missing(operator.domain, node.op_type, target))
        _fit_signature(call, new)
        edit.set_operator(node, node.op_type, operator := new)
    if operator.deprecated:
        raise Unconvertible(f"it is deprecated from opset {operator.since}")
    _check_types(node, operator)
    return None


@cache
def has_adapter(operator: Operator, target: int) -> bool:
    """Whether a step on the way depends on more than a node's attributes and element types."""
    if (opset := _next_opset(operator, target)) is None:
        return False
    new = find_operator(operator.domain, operator.name, opset)
    return new is None or _adapter(operator, opset) is not None or has_adapter(new, target)


def _adapter(operator: Operator, opset: int) -> Adapter | None:
    table = UP if opset > operator.since else DOWN
    return None if operator.domain else table.get((operator.name, max(opset, operator.since)))


def _check_types(node: Node, operator: Operator) -> None:
    try:
        bind_facts(operator, input_facts(node), len(node.outputs))
    except Conflict as conflict:
        raise Unconvertible(conflict.summary) from None  # The hint is for builders.
    for position, slot in enumerate(node.outputs):
        if not slot or not is_complete((fact := slot.fact).type):
            continue
        type = shapeless(fact.type)
        allowed = allowed_types(operator.output_at(position))
        # The first Constant holds only floats. Others become initializers.
        if operator.name == "Constant" and operator.since == 1:
            allowed = tuple(TensorType(code, None) for code in range(1, TensorProto.BFLOAT16))
        if type not in allowed:
            raise Unconvertible(f"{operator} cannot give {fact.type}")


@cache
def _next_opset(operator: Operator, target: int) -> int | None:
    """Where the neighbouring version starts (up) or ends (down), or None if there is no step."""
    if target < operator.since:
        return operator.since - 1
    later = (other.since for other in versions_of(operator.domain, operator.name))
    return next((since for since in later if operator.since < since <= target), None)


def _keep_defaults(call: Rewrite) -> None:
    """Spell out each default that the next version changes."""
    new = call.new
    for name, spec in call.old.attributes.items():
        if not new or name not in new.attributes or spec.default is None:
            continue
        if spec.default != new.attributes[name].default and call.given(name) is None:
            edit.set_attributes(call.node, **{name: spec.default})


def _fit_signature(call: Rewrite, new: Operator) -> None:
    """Drop what the next version lacks and the node does not use. Refuse what it does use."""
    old, node = call.old, call.node
    later = max(old.since, new.since)
    because = f"needs opset {later}" if old.since == later else f"was removed in opset {later}"
    if later > REVIEWED_OPSET and _description(old) != _description(new):
        raise Unconvertible(f"it changed in opset {later}, which is newer than this converter")
    for name in old.attributes:
        lost = set(choices(old, name)) - set(choices(new, name))
        if lost and name in new.attributes and call.given(name) and call.get(name) in lost:
            raise Unconvertible(f"{name}={call.get(name)} {because}")
    for name, kind in [(name, proto.type) for name, proto in call.written().items()]:
        if name not in old.attributes or (
            name in new.attributes and new.attributes[name].kind == kind
        ):
            continue
        if not _is_idle(call, name):
            value = call.get(name)
            raise Unconvertible(
                f"{name}{f'={value}' if isinstance(value, str | int) else ''} {because}"
            )
        call.drop(name)
    for name, spec in new.attributes.items():
        if spec.required and name not in call.written():
            raise Unconvertible(f"{new} needs the attribute {name}")
    for role, slots, formal, own, change in (
        ("input", node.inputs, new.inputs, old.inputs, edit.link),
        ("output", node.outputs, new.outputs, old.outputs, edit.set_outputs),
    ):
        if len(slots) > len(formal) and not (formal and formal[-1].variadic):
            for position in reversed(range(len(formal), len(slots))):
                if slots[position] is not None:
                    name = own[min(position, len(own) - 1)].name
                    raise Unconvertible(f"its {role} {name} {because}")
            change(node, slots[: len(formal)])


def _is_idle(call: Rewrite, name: str) -> bool:
    if name in _IDLE or call.given(name) is None:
        return True
    default, value = call.old.attributes[name].default, call.get(name)
    if name == "dilations":
        return set(value) <= {1}
    return default is not None and value == attribute_value(default)


def _description(operator: Operator) -> list[str]:
    schema = operator.schema
    parts = [*schema.inputs, *schema.outputs, *(a for _, a in sorted(schema.attributes.items()))]
    return [schema.doc or "", *(part.description for part in parts)]  # type: ignore[attr-defined]


# Convert the blocks and functions of a model, and name all that cannot be converted.

_NAMES_SHOWN = 5
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_FLOATS = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)

# onnxruntime has these in the default domain at any opset. They mean what the standard ones do.
_FROM_ONNXRUNTIME = {
    "LayerNormalization": ("LayerNormalization", 17),
    "SimplifiedLayerNormalization": ("RMSNormalization", 23),
    "ThresholdedRelu": ("ThresholdedRelu", 10),
}


def with_opset(model: Model, opset: int, domain: str = "") -> Model:
    """The same computation at another opset, or an error that names all that prevents it."""
    if isinstance(opset, bool) or not isinstance(opset, int | np.integer):
        raise BuildTypeError(f"an opset is an int, not {opset!r}")
    opset, domain, proto = int(opset), canonical_domain(domain), model.bundle.proto
    if domain not in NEWEST_OPSETS:
        raise BuildValueError(f"{domain!r} is not a standard domain, so it cannot be converted")
    min_ir_version({domain: opset})
    imports = [proto.opset_import, *(function.opset_import for function in proto.functions)]
    versions = [opsets_of(entries).get(domain) for entries in imports]
    if versions[0] == opset and set(versions) <= {opset, None}:
        return model
    try:
        draft = open_graph(model)
        draft.allows_for_empty = True
        _Conversion(draft, domain, opset).run()
    except CheckError as error:
        raise BuildValueError(f"cannot convert to opset {opset}: {error}") from None
    written = Written(draft)
    if domain not in opsets_of(written.proto.opset_import):
        written.proto.opset_import.add(domain=domain)
    _set_import(written.proto, domain, opset)
    if opset < (versions[0] or 0):  # The IR version goes down too, for older runtimes.
        written.set_ir_version(max(required_ir_version(written.proto)[0], min(proto.ir_version, 4)))
    else:
        written.proto.ir_version = max(proto.ir_version, min_ir_version({domain: opset}))
        written.set_ir_version()
    return as_written(written, model)


class _Conversion:
    """Each node has the version of its operator, so that a graph can hold several for a while."""

    def __init__(self, main: Draft, domain: str, target: int) -> None:
        self._main, self.domain, self.target = main, domain, target
        self._functions = function_table(main.functions.values())
        self._refused: dict[tuple[str, str], dict[str, None]] = {}
        """The nodes that cannot be converted, by operator and reason."""
        self._unchanged: set[Hashable] = set()
        """The calls that are known to be the same at the target."""
        self._function_names = Names(key[1] for key in self._functions)
        self._imports: dict[Draft, Mapping[str, int]] = {}
        """The versions that each graph and function came with."""
        self._depth = 0
        self._calls: dict[tuple[FunctionKey, Signature | None], str] = {}
        self._variants: dict[FunctionKey, dict[bytes, tuple[FunctionProto, Draft]]] = {}

    def run(self) -> None:
        main = self._main
        self._convert_draft(main)
        for key in reversed(self._functions):  # Callers come first.
            if key not in self._variants:
                self._variant(key, None)
        if self._refused:
            raise BuildValueError(self._report())
        for variants in self._variants.values():
            for function, body in variants.values():
                replace_function(main, function, body)
        main.edits.is_edited = main.edits.is_pass = True

    def _convert_draft(self, draft: Draft) -> None:
        opened = draft.opened
        self._imports[draft] = (
            opsets_of(opened.header.opset_import) if opened else draft.domains.pinned
        )
        infer_until(draft)
        _resolve(draft.top_nodes())
        with draft.domains.at(
            "", max(OLDEST_WRITTEN, self.target) if not self.domain else draft.opset
        ):
            for block in draft.top_blocks():
                self._convert_block(block)
        if self.domain == "" and self.target < 9:
            self._store_constants(draft)

    def _convert_block(self, block: Block) -> None:
        for node in edit.sweep(block):
            try:
                self._convert(node)
            except Unconvertible as refusal:
                self._refuse(node, str(refusal))

    def _convert(self, node: Node, *, is_new: bool = False) -> None:
        operator = node.operator
        if node.key in self._functions:
            is_bound = not any(proto.ref_attr_name for proto in attributes_of(node).values())
            edit.set_operator(
                node, self._variant(node.key, Signature.of(node) if is_bound else None)
            )
        elif node.domain != self.domain:
            if operator and node.traits.has_true_body and self._outgrows_target(node):
                self._by_its_body(node)
        elif operator is None or operator is not find_operator(
            self.domain, node.op_type, operator.since
        ):
            self._adopt(node)
        elif is_new or operator is not find_operator(self.domain, node.op_type, self.target):
            self._rewrite(node, operator)
        for body in node.bodies if node.is_alive else ():
            self._convert_block(body)
            if node.op_type == "Scan" and not body.draft.function:
                _declare_outputs(body)

    def _rewrite(self, node: Node, operator: Operator) -> None:
        kinds = (
            slot and getattr(slot.fact.type, "element", slot)
            for slot in (*node.inputs, *node.outputs)
        )
        call = operator, node.attributes, len(node.inputs), *kinds
        if call in self._unchanged:
            return
        journal, before = node.block.draft.journal, (node.attributes, node.inputs, node.outputs)
        try:
            journal.attempt(self._replace, node, partial(step_through, node, self.target))
        except Unconvertible as refusal:
            journal.attempt(self._lower, node, refusal)
        except (ArithmeticError, LookupError, TypeError, ValueError):
            # Adapters take a valid node for granted. If this one is valid, the fault is ours.
            _require_valid(node)
            raise
        is_same = node.is_alive and before == (node.attributes, node.inputs, node.outputs)
        if is_same and not node.references and not has_adapter(operator, self.target):
            self._unchanged.add(call)

    def _replace(self, node: Node, write: Callable[[], Results | None]) -> None:
        """Let `write` change a node or stand others in for it, and convert what it has added."""
        nodes = node.block.nodes
        start = len(nodes)
        try:
            results = write()
        except BuildError as error:
            _require_valid(node)
            raise Unconvertible(error.summary) from None
        made = nodes[start:]
        if results is not None:
            values = [results] if isinstance(results, Value) else results
            slots = [None if value is None else value._slot for value in values]
            give_way(node, slots, set(made))
        self._convert_new(node, made)

    def _convert_new(self, old: Node, made: list[Node]) -> None:
        maker = result(old).node if any(old.outputs) else None
        if maker and not old.is_alive and not any(new.name == old.name != "" for new in made):
            edit.take_notes(maker, old)
        inner = (node for new in made for body in new.bodies for node in body.all_nodes())
        ends = old.needs() if old.is_alive else filter(None, old.outputs)
        needs, _ = needed(ends, {*made, *inner})
        for new in made:
            new.origin = old.origin
            if new in needs:
                self._convert(new, is_new=True)

    def _lower(self, node: Node, refusal: Unconvertible) -> None:
        """Write a node with simpler operators."""
        assert node.operator is not None
        operator, traits = node.operator, node.traits
        call = Rewrite(node, operator.since, self.target)
        is_widened = call.has_element(0, *_HALVES) and traits.rounds_once
        is_widened = is_widened and call.get("stash_type") in (None, TensorProto.FLOAT)
        lowering = _in_float32 if is_widened else LOWERINGS.get(operator.name)
        if self.target >= operator.since or not (lowering or traits.has_true_body):
            raise refusal
        _require_valid(node)
        try:
            if lowering:
                call.element(0)  # Numbers take their type from the values beside them.
                self._replace(node, partial(lowering, call))
            else:
                self._by_its_body(node)
        except Unconvertible as inner:
            if find_operator(operator.domain, operator.name, self.target):
                raise refusal from None
            if is_widened:  # It has been through all this in float32.
                raise
            raise Unconvertible(f"{refusal}, and it cannot be written out: {inner}") from None

    def _by_its_body(self, node: Node) -> None:
        """Put the nodes that its schema gives in a node's place."""
        if (body := self._body(node, proto_of(node))) is None:
            raise Unconvertible("onnx has no function body for these types")
        draft, facts = node.block.draft, {slot: slot.fact for slot in node.outputs if slot}
        own = self._imports[draft]
        # A node's subgraphs are at its own opset, which the body's operators also fit.
        imports = own if node.bodies else {**own, **opsets_of(body.opset_import)}
        with draft.domains.at("", imports.get("", self.target)):
            made = inline_call(node, lambda call: self._body(node, call) or body)
            _resolve(made)
            for new in made:
                take_facts(new, infer(new)[0])
        for slot, fact in facts.items():
            slot.fact = fact
        self._convert_new(node, made)

    def _body(self, node: Node, call: NodeProto) -> FunctionProto | None:
        assert node.operator is not None
        types = [slot.fact.type if slot else UNKNOWN for slot in node.inputs]
        return schema_body(node.operator, call, types, self.target)

    def _outgrows_target(self, node: Node) -> bool:
        """Whether a body that is read at the model's opset uses what the target lacks."""
        body = self._body(node, proto_of(node))
        if body is None or self.domain in opsets_of(body.opset_import):
            return False
        for part in (part for part in all_nodes(body) if part.domain == self.domain):
            new = find_operator(self.domain, part.op_type, self.target)
            if not new or any(attribute_faults(new, part.attribute)):
                return True
        return False

    def _adopt(self, node: Node) -> None:
        """Convert a node that its opset lacks, if it is one that onnxruntime's optimizer writes."""
        opset = self._imports[node.block.draft].get(self.domain)
        if opset is None:
            raise Unconvertible("the model does not import its domain")
        if self.domain or node.op_type not in _FROM_ONNXRUNTIME:
            raise Unconvertible(explain_missing(self.domain, node.op_type, opset))
        name, since = _FROM_ONNXRUNTIME[node.op_type]
        edit.set_operator(node, name, find_operator("", name, since))
        _require_valid(node)
        self._convert(node, is_new=True)

    def _store_constants(self, draft: Draft) -> None:
        """Before opset 9 a Constant holds only floats, so the others become initializers."""
        nodes, stored = needed(draft.root.ends())
        constants = [node for node in nodes if node.key == ("", "Constant", "")]
        misfits = [node for node in constants if element_of(result(node)) not in _FLOATS]
        if not draft.function:
            for node in misfits:
                if "value" in attributes_of(node):
                    edit.store_as_initializer(node)
            return
        stored = [slot for slot in stored if slot.tensor and element_of(slot) not in _FLOATS]
        readers = (use for slot in stored for use in slot.uses if isinstance(use, Node))
        for node in (*misfits, *filter(nodes.__contains__, readers)):
            self._refuse(node, "a function's constants must be floats before opset 9")

    def _variant(self, key: FunctionKey, call: Signature | None) -> str:
        """The name of the converted function for a call, or for none.

        A conversion may depend on ranks and attributes. Calls that get the same body share it.
        """
        if (key, call) not in self._calls:
            if self._depth >= MAX_DEPTH:
                raise Unconvertible(f"it is more than {MAX_DEPTH} calls deep")
            self._depth += 1
            function, body = self._convert_function(self._functions[key], call)
            self._depth -= 1
            variants, content = self._variants.setdefault(key, {}), function.SerializeToString()
            if content not in variants:
                if variants:
                    function.name = self._function_names.fresh(function.name)
                variants[content] = function, body
            self._calls[key, call] = variants[content][0].name
        return self._calls[key, call]

    def _convert_function(
        self, original: FunctionProto, call: Signature | None
    ) -> tuple[FunctionProto, Draft]:
        body = open_function(self._main, original, call)
        self._convert_draft(body)
        function = write_function(body, original) if body.edits.is_edited else copy_of(original)
        for default in function.attribute_proto:
            for graph in [default.g] if default.HasField("g") else default.graphs:
                alone = ModelProto(graph=graph, opset_import=original.opset_import)
                self._convert_draft(draft := read_model(Bundle(alone, {})))
                graph.CopyFrom(Written(draft).proto.graph)
        _set_import(function, self.domain, self.target)
        return function, body

    def _refuse(self, node: Node, reason: str) -> None:
        draft = node.block.draft
        place = f" in function {draft.root.name}" if draft.function else ""
        self._refused.setdefault((node.op_type, reason), {})[label(node) + place] = None

    def _report(self) -> str:
        lines = [f"cannot convert to {f'{self.domain} opset {self.target}'.strip()}:"]
        for (_, reason), nodes in self._refused.items():
            listed = ", ".join(list(nodes)[:_NAMES_SHOWN])
            more = f" and {len(nodes) - _NAMES_SHOWN:,} more" if len(nodes) > _NAMES_SHOWN else ""
            lines.append(printable(f"  {listed}{more}: {reason}"))
        return "\n".join(lines)


def _set_import(part: ModelProto | FunctionProto, domain: str, version: int) -> None:
    for entry in part.opset_import:
        if canonical_domain(entry.domain) == domain:
            entry.version = version


def _resolve(nodes: Iterable[Node]) -> None:
    """Give nodes, and those in their bodies, the versions that their graph now imports."""
    for node in nodes:
        node.operator = node.block.draft.resolve(node)
        for body in node.bodies:
            _resolve(body.nodes)


def _require_valid(node: Node) -> None:
    draft = node.block.draft
    if node.bodies:  # They may be at other versions by now, so it is not inferred again.
        faults: Iterable[str] = draft.edits.inherited.get(node, ())
    else:
        with draft.domains.at(node.domain, node.operator.since if node.operator else 1):
            faults = [fault.message for fault in infer(node)[1]]
    for fault in faults:
        raise Unconvertible(f"it is not valid: {fault}") from None


def _in_float32(call: Rewrite) -> list[Value | None]:
    """All the floats that these operators take and give are of one type."""
    half, positions = call.element(0), range(len(call.node.inputs))
    wide = [
        call.cast(x, TensorProto.FLOAT) if call.has_element(x, half) else x
        for x in map(call.input, positions)
    ]
    return [None if y is None else call.cast(y, half) for y in call.itself(*wide)]


def _declare_outputs(body: Block) -> None:
    """onnxruntime needs the shapes that a Scan's body gives, and infers less at older opsets."""
    for output in body.outputs:
        type = output.slot.fact.type
        if output.info and from_proto(output.info.type) is UNKNOWN and is_complete(type):
            sized = map_sizes(type, lambda size: size if isinstance(size, int) else None)
            output.info = retyped(copy_of(output.info), sized)
