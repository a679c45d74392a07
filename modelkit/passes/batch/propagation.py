"""Follow the batch through a graph and its bodies, going back where a choice proves wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import attrgetter

from modelkit.graph.nodes import Block, Node, Slot, in_order
from modelkit.graph.queries import operand, passed_in, passed_out
from modelkit.passes.batch.layouts import IN_FRONT, Example, Layout
from modelkit.passes.batch.operators import follow_node
from modelkit.passes.batch.plan import DeadEnds, NoOption, Plan, Refusal
from modelkit.protos.types import SequenceType

_PATIENCE = 500
"""How many dead ends in a row may get no further through the graph."""


def find_plan(
    root: Block, example: Example, batch: int, inputs: Mapping[Slot, Sequence[Layout | None]]
) -> Plan:
    """Take the likeliest options. After a refusal, change the last choice that has a part in it."""
    order = {node: position for position, node in enumerate(root.all_nodes())}
    dead_ends: DeadEnds = {}
    furthest, failures = None, 0
    while failures < _PATIENCE:
        plan = Plan(example, batch, dead_ends)
        try:
            # Which inputs have it comes first, so that none is shared to suit another's axis.
            batched = [s for s in inputs if None not in inputs[s] or plan.choose(s, [True, False])]
            plan.layouts.update((s, plan.choose(s, [*filter(None, inputs[s])])) for s in batched)
            _follow(plan, root)
            plan.finish(root)
            return plan
        except NoOption as error:
            (blamed,) = error.args
        except Refusal as refusal:
            blamed = plan.blame(refusal.node)
            if furthest is None or order[refusal.node] > order[furthest.node]:
                furthest, failures = refusal, 0
        if not blamed:
            break
        last = max(blamed, key=plan.taken.__getitem__)
        dead_ends.setdefault(last, []).append(blamed - {last})
        failures += 1
    assert furthest is not None
    if failures == _PATIENCE:
        furthest.reason += f"; the search for other axes gave up after {failures} tries"
    raise furthest


def _follow(plan: Plan, block: Block) -> None:
    for node in filter(attrgetter("is_alive"), block.nodes):
        plan.edits.pop(node, None)  # The body of a loop may be followed again.
        plan.causes.update(dict.fromkeys(node.outputs, frozenset()))
        (follow_node if not node.bodies else _branch if node.op_type == "If" else _loop)(plan, node)
        _carry_forward(plan, node)


def _carry_forward(plan: Plan, node: Node) -> None:
    """Give a node's results the choices and the sizes that they come from."""
    nodes = {earlier: None for slot in node.needs() for earlier in plan.measured.get(slot, ())}
    causes = frozenset() if node.traits.reads_shape else plan.blame(node)
    if node.traits.elementwise:
        # Any one operand settles the layout. The earliest lets the search skip whole layers.
        each = (plan.causes[slot] for slot in node.inputs if slot in plan.layouts)
        causes = min(each, key=plan.latest, default=causes)
    for slot in filter(None, node.outputs):
        plan.causes[slot] = plan.causes[slot] or causes
        if slot not in plan.layouts and (nodes or (node.traits.reads_shape and node in plan.edits)):
            plan.measured[slot] = [*nodes, node]


def _branch(plan: Plan, node: Node) -> None:
    condition = operand(node)
    if condition in plan.layouts:
        raise Refusal(node, f"takes one branch for all samples, by '{condition.name}'")
    known = condition.fact.values
    taken = (
        None if not known or known[0] is None else ("else_branch", "then_branch")[bool(known[0])]
    )
    bodies = [body for body in node.bodies if taken in (None, body.attribute)]
    for body in bodies:
        _follow(plan, body)
    ends = zip(*(in_order(body.outputs) for body in bodies), strict=True)
    for slot, outputs in zip(node.outputs, ends, strict=True):
        found = {plan.layouts[out.slot] for out in outputs if out.slot in plan.layouts}
        if len(found) > 1:
            raise Refusal(node, "has the batch on another axis in each branch")
        if slot and found:
            layout = plan.layouts[slot] = found.pop()
            for output in outputs:
                plan.edits.pop(output, None)
                if output.slot not in plan.layouts:
                    plan.spread(node, output, 0, layout)


def _loop(plan: Plan, node: Node) -> None:
    """Loop, Scan and SequenceMap. A state that gains the batch in the body must start with it."""
    body, layouts, call = node.bodies[0], plan.layouts, plan.example.call(node)
    entering, ends = passed_in(node, body), in_order(body.outputs)
    if node.op_type == "Loop":
        count = len(node.inputs) - 2
        states, controls, ends = entering[len(entering) - count :], [ends[0].slot], ends[1:]
        controls += filter(None, node.inputs[:2])
    else:
        count = len(entering) - call.attribute("num_scan_inputs", len(entering))
        states, controls = entering[:count], []
    is_scan = node.op_type == "Scan"
    layouts.update((inner, layouts[outer]) for outer, inner in entering if outer in layouts)
    for i, (outer, inner) in enumerate(entering[count:] if is_scan else ()):
        if layout := layouts.get(outer):
            axis = (call.attribute("scan_input_axes") or [0] * (i + 1))[i]
            axis %= len(plan.shape(node, outer))
            if layout.axis in (axis, IN_FRONT.axis):
                plan.refuse_mixing(node, outer)
            layouts[inner] = layout.at(layout.axis - (axis < layout.axis))
    carried = [(*state, end) for state, end in zip(states, ends, strict=False)]
    gained: dict[Slot, Layout] | None = None
    while gained is None or gained:
        plan.causes.update(dict.fromkeys(body.inputs, plan.blame(node)))
        _follow(plan, body)
        gained = {
            inner: layouts[end.slot]
            for _, inner, end in carried
            if inner not in layouts and end.slot in layouts
        }
        layouts.update(gained)
    for slot in controls:
        if slot in layouts:
            raise Refusal(node, f"runs equally long for all samples, by '{slot.name}'")
    for outer, inner, end in carried:
        plan.edits.pop(end, None)
        if layout := layouts.get(inner):
            if outer not in layouts:
                from_end = in_order(body.inputs).index(inner) - len(body.inputs)
                plan.spread(node, node, len(node.inputs) + from_end, layout)
            if end.slot not in layouts:
                plan.spread(node, end, 0, layout)
            elif layouts[end.slot].axis != layout.axis:
                plan.refuse_mixing(node, end.slot)
    for (_, inner, _), last in zip(carried, node.outputs, strict=False):
        if last and inner in layouts:
            layouts[last] = layouts[inner]
    for inner, outer in passed_out(node, body):
        if (i := node.outputs.index(outer) - count) >= 0 and (layout := layouts.get(inner)):
            axis = (call.attribute("scan_output_axes") or [0] * (i + 1))[i]
            axis %= len(plan.shape(node, inner)) + 1
            if layout == IN_FRONT:
                plan.refuse_mixing(node, inner)
            is_moved = axis <= layout.axis and not isinstance(outer.fact.type, SequenceType)
            layouts[outer] = layout.at(layout.axis + is_moved)
