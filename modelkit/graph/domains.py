"""Which version of each domain a graph imports, and so which version of each operator it calls."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

from modelkit.errors import BuildAttributeError, BuildError, BuildTypeError
from modelkit.graph.journal import Journal
from modelkit.ops.contrib import known_operator
from modelkit.ops.schemas import Operator, explain_missing, find_operator, versions_of
from modelkit.protos.versions import DEFAULT_OPSET, NEWEST_OPSETS, canonical_domain, min_ir_version

NAMESPACES = {
    "": "",
    "ai.onnx.ml": "ml.",
    "ai.onnx.preview": "preview.",
    "ai.onnx.preview.training": "training.",
}
"""What comes between `op.` and the name of an operator, in each standard domain."""


class Domains:
    """A domain is pinned by the user, or else gets the lowest version that its operators need."""

    def __init__(self, opset: int | Mapping[str, int], journal: Journal) -> None:
        self.listed: dict[str, int] = {}
        """Those of a dict, which are imported even if no node needs them."""
        if not isinstance(opset, int) and isinstance(opset, Mapping):
            self.listed = {canonical_domain(domain): version for domain, version in opset.items()}
            opset = DEFAULT_OPSET
        self.pinned = {"": opset} | self.listed
        for version in self.pinned.values():
            if isinstance(version, bool) or not isinstance(version, int):
                raise BuildTypeError(f"an opset is an int, not {version!r}")
        self._journal = journal
        self._chosen: dict[tuple[str, str], Operator] = {}

    def operator(self, domain: str, name: str, keywords: Collection[str] = ()) -> Operator:
        """The version of a standard operator that a call with these keywords means."""
        version = self.pinned.get(domain)
        if version is None:
            return self._chosen.get((domain, name)) or self._choose(domain, name, keywords)
        operator = find_operator(domain, name, version)
        if operator is None:
            later = versions_of(domain, name)
            fix = f"; build with {_format_opset(domain, later[0].since)}" if later else ""
            kind = BuildError if later else BuildAttributeError
            raise kind(explain_missing(domain, name, version) + fix)
        if operator.deprecated:
            usable = [other.since for other in versions_of(domain, name) if not other.deprecated]
            raise BuildError(
                f"{name} is deprecated at opset {version}; "
                f"it needs {_format_opset(domain, usable[-1])}"
            )
        return operator

    def require(self, domain: str, name: str, version: int) -> None:
        """Admit a node that was written for `version` of its domain."""
        operator = find_operator(domain, name, version)
        pinned = self.pinned.get(domain)
        if pinned is None and operator is not None:
            self._admit(operator)
        elif pinned is None:
            self._journal.put(self.pinned, domain, version)
        elif pinned != version and not (
            operator and operator is find_operator(domain, name, pinned)
        ):
            raise BuildError(
                f"{name} needs version {version} of the domain '{domain}', "
                f"but this graph uses version {pinned}"
            )

    def imports(self, calls: Iterable[tuple[str, str]]) -> dict[str, int]:
        """The opsets to import for nodes with these domains and operators."""
        versions: dict[str, int] = {}
        for domain, name in sorted(calls):
            chosen = self._chosen.get((domain, name))
            # A loaded node may be of a domain that its model does not import.
            if needed := self.pinned.get(domain) or (chosen and chosen.since):
                versions[domain] = max(needed, versions.get(domain, 0))
        return versions or {"": self.pinned[""]}

    def imported(self, domain: str, name: str) -> Operator | None:
        """The version of an operator that a node of this graph calls, if it is known."""
        version = self.pinned.get(domain) or self.current().get(domain)
        return known_operator(domain, name, version) if version else None

    @contextmanager
    def at(self, domain: str, version: int) -> Iterator[None]:
        """Make new nodes at another version of a domain."""
        pinned, self.pinned = self.pinned, self.pinned | {domain: version}
        try:
            yield
        finally:
            self.pinned = pinned

    def current(self) -> dict[str, int]:
        return self.imports(self._chosen) | self.pinned

    def _choose(self, domain: str, name: str, keywords: Collection[str]) -> Operator:
        """The newest version that does not raise the IR version, if that one serves the call."""
        versions = [other for other in versions_of(domain, name) if not other.deprecated]
        if not versions:
            raise BuildAttributeError(explain_missing(domain, name, NEWEST_OPSETS[domain]))
        ir_version = min_ir_version({"": self.pinned[""]} | self.listed)
        fitting = [v for v in versions if min_ir_version({domain: v.since}) <= ir_version]
        operator = versions[-1]
        if fitting and not any(
            key in operator.attributes and key not in fitting[-1].attributes for key in keywords
        ):
            operator = fitting[-1]
        self._admit(operator)
        return operator

    def _admit(self, operator: Operator) -> None:
        domain = operator.domain
        peers = [operator, *(other for other in self._chosen.values() if other.domain == domain)]
        newest = max(peers, key=lambda peer: peer.since)
        for peer in peers:
            if find_operator(domain, peer.name, newest.since) is not peer:
                raise BuildError(
                    f"no version of {domain} has both {newest} and {peer}; "
                    f"choose one with {_format_opset(domain, newest.since)}"
                )
        self._journal.put(self._chosen, (domain, operator.name), operator)


def _format_opset(domain: str, version: int) -> str:
    return f'opset={{"{domain}": {version}}}' if domain else f"opset={version}"
