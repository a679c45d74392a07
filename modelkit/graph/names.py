"""The names of a graph's values. Only the bodies of a loaded model may share one."""

from __future__ import annotations

from modelkit.errors import BuildError, BuildTypeError, BuildValueError, did_you_mean, printable
from modelkit.graph.journal import Journal
from modelkit.graph.nodes import Block, Node, Slot


class NameTable:
    def __init__(self, journal: Journal) -> None:
        self.prefix = ""
        self._slots: dict[str, Slot | None] = {}
        """Every name that was given out. An entry is stale once its slot has another name."""
        self._inner: dict[str, dict[Slot, None]] = {}
        """The values in loaded bodies, by the names that they came with."""
        self._counts: dict[str, int] = {}
        self._is_uncovered = False
        self._journal = journal

    def find(self, name: str) -> Slot | None:
        """The value with this name, unless it is in a loaded body."""
        slot = self._slots.get(name)
        return slot if slot is not None and slot.name == name else None

    def holds(self, slot: Slot) -> bool:
        return self._slots.get(slot.name) is slot or slot in self._inner.get(slot.name, ())

    def look_up(self, name: str) -> Slot:
        """The value that a user means by a name."""
        found = [slot] if (slot := self.find(name)) else self._in_bodies(name)
        if not found:
            known = [key for key in self._slots if self.find(key) or self._in_bodies(key)]
            raise BuildError(f"there is no value '{printable(name)}'{did_you_mean(name, known)}")
        if len(found) > 1:
            raise BuildError(
                f"{len(found)} bodies have a value '{printable(name)}'; "
                "reach the one that you mean through g.nodes(nested=True) or node.bodies"
            )
        return found[0]

    def generate(self, slot: Slot, stem: str) -> None:
        """Name a slot `prefix/stem_n`, counting for each stem so that edits move few names."""
        slot.name = self._numbered(self.prefix + stem, slot)
        slot.is_generated = True

    def suggest(self, slot: Slot, name: str) -> None:
        """Name a slot `prefix/name` if that is free, and number it otherwise."""
        slot.name, slot.is_generated = self.reserve(self.prefix + name), True
        self._journal.put(self._slots, slot.name, slot)

    def label(self, slot: Slot, name: str) -> None:
        """Rename a slot to something like `prefix/name`, which still makes way for a user's."""
        self._rename(slot, self.reserve(self.prefix + name), True)

    def reserve(self, name: str) -> str:
        """Take a name that is like `name`."""
        if name in self._slots:
            return self._numbered(name)
        self._journal.put(self._slots, name, None)
        return name

    def load(self, block: Block, slots: dict[str, Slot]) -> None:
        """Note the names that a block's values have in the model being opened."""
        if block.parent is None:
            self._slots.update(slots)
            return
        for name, slot in slots.items():
            self._slots.setdefault(name, None)
            self._inner.setdefault(name, {})[slot] = None

    def lift(self, slot: Slot) -> None:
        """Make the name of a value that leaves a loaded body the only one of its kind."""
        if self.find(slot.name) is not slot:
            is_shared = self.find(slot.name) or self._in_bodies(slot.name) != [slot]
            if is_shared:
                self.move_aside(slot)
            else:
                self._journal.put(self._slots, slot.name, slot)

    def require_free(self, name: str, slot: Slot | None = None) -> None:
        """Refuse a name that a user or a loaded model has given to a value other than `slot`."""
        if not isinstance(name, str):
            raise BuildTypeError(f"a name is a string, not {type(name).__name__}")
        if not name:
            raise BuildValueError("a name cannot be empty")
        holder = self.find(name)
        if holder is not None and holder is not slot and not holder.is_generated:
            role = "a value" if holder.node else "an input or initializer"
            raise BuildValueError(
                f"the name '{printable(name)}' is already used by {role} of type "
                f"{holder.fact.type}; choose another name"
            )

    def assign(self, slot: Slot, name: str) -> None:
        """Give a slot the name that a user chose. A generated or a body's name makes way."""
        self.require_free(name, slot)
        for holder in (self.find(name), *self._in_bodies(name)):
            if holder is not None and holder is not slot:
                self.move_aside(holder)
        self._rename(slot, name, False)

    def hand_over(self, old: Slot, new: Slot) -> None:
        """Give a new slot the name of one in the same block, which gets another."""
        name = old.name
        self.move_aside(old)
        self._set_name(new, name, False)
        if old in self._inner.get(name, ()):
            self._journal.put(self._inner[name], new, None)
        else:
            self._journal.put(self._slots, name, new)

    def move_aside(self, slot: Slot) -> None:
        """Free a slot's name for another."""
        self._rename(slot, self._numbered(slot.name), True)

    def release(self, slot: Slot) -> None:
        self._journal.remove(self._slots, slot.name)

    def uncover(self) -> None:
        """Rename each value in a loaded body that hides one which the body could be made to read.

        The outputs of the nodes around a body can never be read in it, so they do not count.
        """
        if self._is_uncovered:
            return
        self._journal.set(self, "_is_uncovered", True)
        for name in self._inner:
            holders = self._in_bodies(name)
            in_block = {slot.block: slot for slot in (self.find(name), *holders) if slot}
            for slot in holders:
                for body in slot.block.outward():
                    hidden = in_block.get(body.parent) if body.parent else None
                    if hidden and hidden.node is not body.owner:
                        self.move_aside(slot)
                        break

    def _in_bodies(self, name: str) -> list[Slot]:
        return [slot for slot in self._inner.get(name, ()) if slot.name == name]

    def _rename(self, slot: Slot, name: str, is_generated: bool) -> None:
        self._set_name(slot, name, is_generated)
        self._journal.put(self._slots, name, slot)

    def _set_name(self, slot: Slot, name: str, is_generated: bool) -> None:
        if slot.name:
            self._journal.on_undo(rename_slot, slot, slot.name, slot.is_generated)
        rename_slot(slot, name, is_generated)

    def _numbered(self, stem: str, slot: Slot | None = None) -> str:
        """Take the next free name of the form `stem_n`."""
        number = first = self._counts.get(stem, 0)
        while (name := f"{stem}_{number}") in self._slots:
            number += 1
        self._counts[stem], self._slots[name] = number + 1, slot
        if self._journal.depth:
            self._journal.on_undo(NameTable._give_back, self, name, stem, first)
        return name

    def _give_back(self, name: str, stem: str, count: int) -> None:
        del self._slots[name]
        self._counts[stem] = count


def rename_slot(slot: Slot, name: str, is_generated: bool = False) -> None:
    """Rename a value, whatever other has the name."""
    slot.name, slot.is_generated = name, is_generated
    for node in (slot.node, *slot.uses):
        if isinstance(node, Node) and node.is_intact:
            node.is_intact = False
