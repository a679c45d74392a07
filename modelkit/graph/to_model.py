"""Write a whole model: its graph, then the functions, imports and IR version that follow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, TensorProto, ValueInfoProto

from modelkit.errors import BuildValueError
from modelkit.graph.declarations import Corrector, invalidate_measured, loosened
from modelkit.graph.draft import Draft, Opened
from modelkit.graph.nodes import Change, Node, Slot, describe
from modelkit.graph.read import TRAINING_GRAPHS
from modelkit.graph.write import Writer, name_now, named
from modelkit.protos.functions import (
    FunctionKey,
    Functions,
    called_functions,
    callee_key,
    function_key,
    function_table,
    with_callees,
)
from modelkit.protos.metadata import write_ranges
from modelkit.protos.origins import (
    Moves,
    Origin,
    Origins,
    Place,
    Scope,
    Table,
    first_output,
    scopes,
)
from modelkit.protos.tensors import tensor_type
from modelkit.protos.versions import (
    NEWEST_OPSETS,
    canonical_domain,
    lists_weights,
    opsets_of,
    required_ir_version,
)
from modelkit.protos.walk import Sample, all_nodes, bodies, copy_of, initializers
from modelkit.protos.weights import Bundle, Weights, to_bundle


class Written:
    """A model just as a graph was written. Its header may change until `bundle` is called."""

    def __init__(self, draft: Draft) -> None:
        self._draft, root, opened = draft, draft.root, draft.opened
        self._writer = writer = Writer.of_needed(root)
        if draft.edits.is_edited or (
            opened and not all(map(attrgetter("is_settled"), writer.nodes))
        ):
            invalidate_measured(writer.nodes)
            writer.corrector = Corrector(draft, [root, *writer.placed])
        self.proto = model = (
            copy_of(opened.header) if opened else ModelProto(producer_name="modelkit")
        )
        writer.graph(root, model.graph)
        if opened:
            self._write_training(opened)
            self._write_functions(opened)
        for domain, version in () if opened else draft.domains.listed.items():
            model.opset_import.add(domain=domain, version=version)
        self.calls = writer.calls
        self.has_bodies = len(writer.placed) > 1 or bool(draft.functions)
        calls = self.calls if writer.corrector or not opened else set()
        write_imports(model, draft, calls | draft.kept_functions.keys())
        if draft.assumed or opened:
            write_ranges(model, draft.assumed)
        self._sample = self._sampled()
        has_comments = opened and opened.has_comments
        self.moves = self._moves() if has_comments else None
        self._lines = [
            (scope, [*map(attrgetter("origin"), nodes)]) for scope, nodes in writer.scopes(root)
        ]

    def origins(self) -> Origins:
        return Origins(
            self.proto, partial(_table, self.proto, self._lines, dict(self._draft.origins))
        )

    def _moves(self) -> Moves:
        """Where the nodes and values that came with the model are now."""
        nodes: dict[Place, Place] = {}
        for scope, written in self._writer.scopes(self._draft.root):
            for node in written:
                for place in node.comments:
                    nodes.setdefault(place, (scope, node.first_name))
        loaded = (item for block in self._draft.blocks()[::-1] for item in block.loaded.items())
        return Moves(
            nodes, {old: s.name for old, s in loaded if old != s.name and not s.is_generated}
        )

    def bundle(self) -> Bundle:
        return to_bundle(self.proto, self._draft.constants.weights, self._sample)

    def set_ir_version(self, asked: int | None = None) -> None:
        """Set the lowest IR version. A loaded model keeps its own unless an edit needs more."""
        model, draft, opened = self.proto, self._draft, self._draft.opened
        if asked == 3:
            self.list_weights()
        sample = self._sample if asked is None else None
        needed, feature = required_ir_version(model, sample, counts_unused=False)
        if asked is None:
            if needed > model.ir_version and (
                not opened or needed > required_ir_version(opened.model, counts_unused=False)[0]
            ):
                model.ir_version = needed
        elif not isinstance(asked, int) or asked > onnx.IR_VERSION:
            raise BuildValueError(
                f"onnx {onnx.__version__} knows IR versions up to {onnx.IR_VERSION}, not {asked!r}"
            )
        elif asked < needed:
            raise BuildValueError(
                f"ir_version={asked} is too low: {feature} needs IR version {needed}"
            )
        else:
            model.ir_version = asked
        if draft.lists_weights and not lists_weights(model):
            unlist_weights(model)

    def list_weights(self) -> None:
        """Before IR version 4, each initializer is listed as an input, and none is a default."""
        draft, graph = self._draft, self.proto.graph
        for slot in draft.root.inputs:
            if slot.tensor is not None and not draft.is_constant(slot):
                raise BuildValueError(
                    f"ir_version=3 is too low: the default of {describe(slot)} needs IR version 4"
                )
        listed = {value.name for value in graph.input}
        for tensor in graph.initializer:
            if tensor.name not in listed:
                graph.input.add(name=tensor.name, type=tensor_type(tensor).proto)

    def _sampled(self) -> Sample:
        """Few nodes differ in more than their names, and few constants in more than their data.

        The notes of the nodes that came with a model are not seen.
        """
        root, graph = self._draft.root, self.proto.graph
        nodes = {
            node if node.bodies or (node.source and not node.is_intact) else node.attributes: i
            for i, node in enumerate(self._writer.placed[root])
        }
        dense = [s for s in self._writer.stored[root] if isinstance(s.tensor, TensorProto)]
        tensors = {
            s.fact.type.element if s.is_generated and not s.tensor.data_location else s: i  # type: ignore[attr-defined,union-attr]
            for i, s in enumerate(dense)
        }
        return Sample(
            [graph.node[i] for i in nodes.values()],
            [graph.initializer[i] for i in tensors.values()],
        )

    def _write_training(self, opened: Opened) -> None:
        for node, original in zip(self._draft.training, opened.model.training_info, strict=False):
            info = self.proto.training_info.add()
            info.CopyFrom(original)
            blocks = dict.fromkeys(TRAINING_GRAPHS, self._draft.root)
            for body in node.bodies:
                blocks[body.attribute] = body
                getattr(info, body.attribute).Clear()
                self._writer.graph(body, getattr(info, body.attribute))
            first, step = blocks.values()
            for bindings, block in (
                (info.initialization_binding, first),
                (info.update_binding, step),
            ):
                for entry in bindings:
                    entry.key, entry.value = name_now(step, entry.key), name_now(block, entry.value)

    def _write_functions(self, opened: Opened) -> None:
        """Those that came with the model, as they are now."""
        functions, corrector = self._draft.functions, self._writer.corrector
        least = Change.SIZES if self._draft.edits.is_pass else Change.NONE
        changes = dict.fromkeys(
            functions, max(least, corrector.suspicion) if corrector else Change.NONE
        )
        for called, change in self._draft.edits.invalidated_functions.items():
            for key in with_callees(functions, [called]) & functions.keys():
                changes[key] = max(changes[key], Change(change))
        for function in opened.model.functions:
            key = function_key(function)
            if key in functions:
                function = function if functions[key] is opened.functions[key] else functions[key]
                self.proto.functions.append(
                    loosened(function, changes[key]) if changes[key] else function
                )


def write_imports(model: ModelProto, draft: Draft, calls: set[FunctionKey]) -> None:
    """Add the functions and domains that these calls need, and that the model does not have yet."""
    if draft.functions:
        own = map(function_key, model.functions) if calls else ()
        calls = with_callees(draft.functions, [*calls, *own])
    opsets = draft.domains.imports(key[:2] for key in calls)

    def import_into(target: ModelProto | FunctionProto, keys: Iterable[FunctionKey]) -> None:
        missing = {key[0] for key in keys} - opsets_of(target.opset_import).keys()
        for domain in sorted(missing & opsets.keys()):
            target.opset_import.add(domain=domain, version=opsets[domain])

    if draft.functions and calls:
        new = calls.difference(map(function_key, model.functions))
        model.functions.extend(f for key, f in draft.functions.items() if key in new)
        for function in model.functions:
            import_into(function, map(callee_key, all_nodes(function)))
    import_into(model, calls)
    if not model.opset_import and (calls or not draft.opened):
        model.opset_import.add(domain="", version=draft.opset)


def submodel(
    draft: Draft, nodes: Sequence[Node], inputs: Iterable[Slot], outputs: Iterable[Slot]
) -> Bundle:
    """A model of some nodes, at any depth. Constants that are no inputs become its initializers."""
    graph, writer, given = GraphProto(), Writer.of_nodes(nodes), dict.fromkeys(inputs)
    graph.input.extend(named(slot, None) for slot in given)
    reads = dict.fromkeys(chain(outputs := list(outputs), *(node.reads() for node in nodes)))
    writer.initializers((slot for slot in reads if slot not in given), graph)
    writer.add_nodes(nodes, graph)
    graph.output.extend(ValueInfoProto(name=slot.name) for slot in outputs)
    # A pass makes one for each fold, so it cannot go through all the model's functions.
    calls = sorted(with_callees(draft.functions, map(callee_key, all_nodes(graph))))
    functions = {key: draft.functions[key] for key in calls if key in draft.functions}
    return model_of(graph, functions, draft.domains.current(), draft.constants.weights)


def model_of(
    graph: GraphProto,
    functions: Functions,
    opsets: Mapping[str, int],
    weights: Weights,
    header: ModelProto | None = None,
) -> Bundle:
    """A graph of some of a model's nodes, with the functions and the imports that they need.

    Given a `header`, it has the imports, IR version and metadata of that model instead.
    """
    called = called_functions(functions, all_nodes(graph))
    if header is not None:
        model = copy_of(header)
        del model.functions[:], model.training_info[:]
        model.graph.CopyFrom(graph)
        model.functions.extend(called)
        return to_bundle(model, weights)
    model = ModelProto(
        graph=graph, producer_name="modelkit", functions=function_table(called).values()
    )
    used = {"", *(canonical_domain(node.domain) for node in all_nodes(model))}
    for domain, version in opsets.items():
        if domain in used:
            model.opset_import.add(
                domain=domain, version=min(version, NEWEST_OPSETS.get(domain, version))
            )
    # From IR version 4, an initializer that is also an input is a default.
    model.ir_version = max(4, required_ir_version(model)[0])
    return to_bundle(model, weights)


def keep_imports(model: ModelProto, is_wanted: Callable[[str], bool]) -> None:
    """Drop the imports of other domains, unless none would be left."""
    kept = [copy_of(e) for e in model.opset_import if is_wanted(canonical_domain(e.domain))]
    if kept:
        del model.opset_import[:]
        model.opset_import.extend(kept)


def unlist_weights(model: ModelProto) -> None:
    """From IR version 4, an initializer that is listed as an input could be replaced by a feed."""
    for graph in bodies(model):
        if isinstance(graph, GraphProto):
            weights = initializers(graph)
            for position in reversed(range(len(graph.input))):
                if graph.input[position].name in weights:
                    del graph.input[position]


def _table(model: ModelProto, lines: list[tuple[Scope, list[Origin]]], table: Table) -> Table:
    """The lines by name, from those of each scope in the order of its nodes."""
    origins = defaultdict[Scope, list[Origin]](list)
    for scope, found in lines:
        origins[scope] += found
    nodes = defaultdict[Scope, list[str]](list)
    for scope, body in scopes(model):
        nodes[scope] += map(first_output, body.node)
    return table | {
        scope: dict(zip(nodes[scope], origins[scope], strict=False)) for scope in origins
    }
