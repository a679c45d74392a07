"""The names of a graph's values, which are unique across all its bodies."""

from __future__ import annotations

from modelkit.builder.journal import Journal
from modelkit.builder.records import Slot
from modelkit.errors import BuildTypeError, BuildValueError, printable


class Names:
    def __init__(self, journal: Journal) -> None:
        self.prefix = ""
        self.slots: dict[str, Slot | None] = {}
        """None marks a name that is used inside a subgraph proto. Entries may be stale."""
        self.displaced: dict[str, str] = {}
        """New names for those inside subgraph protos that a user has since chosen."""
        self._journal = journal
        self._counts: dict[str, int] = {}

    def find(self, name: str) -> Slot | None:
        slot = self.slots.get(name)
        return slot if slot is not None and slot.name == name else None

    def generate(self, slot: Slot, stem: str) -> None:
        """Name a slot `prefix/stem_n`, counting for each stem so that edits move few names."""
        slot.name, slot.is_generated = self._numbered(self.prefix + stem), True
        self._journal.put(self.slots, slot.name, slot)

    def suggest(self, slot: Slot, name: str) -> None:
        """Name a slot `prefix/name` if that is free, and number it otherwise."""
        slot.name, slot.is_generated = self.reserve(self.prefix + name), True
        self._journal.put(self.slots, slot.name, slot)

    def reserve(self, name: str) -> str:
        """Take a name that is like `name`."""
        free = self._numbered(name) if name in self.slots else name
        self._journal.put(self.slots, free, None)
        return free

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
        """Give a slot the name that a user chose. A generated or a subgraph's name makes way."""
        self.require_free(name, slot)
        holder = self.find(name)
        if holder is not None and holder is not slot:
            self.move_aside(holder)
        elif self.slots.get(name, slot) is None:
            self._journal.put(self.displaced, name, self.reserve(name))
        self._rename(slot, name, False)
        if self.slots.get(name) is not slot:
            self._journal.put(self.slots, name, slot)

    def move_aside(self, slot: Slot) -> None:
        """Free a slot's name for another."""
        self._rename(slot, self._numbered(slot.name), True)
        self._journal.put(self.slots, slot.name, slot)

    def _rename(self, slot: Slot, name: str, is_generated: bool) -> None:
        def restore(earlier: tuple[str, bool] = (slot.name, slot.is_generated)) -> None:
            slot.name, slot.is_generated = earlier

        if slot.name:
            self._journal.on_undo(restore)
        slot.name, slot.is_generated = name, is_generated

    def _numbered(self, stem: str) -> str:
        number = self._counts.get(stem, 0)
        while (name := f"{stem}_{number}") in self.slots:
            number += 1
        self._journal.put(self._counts, stem, number + 1)
        return name
