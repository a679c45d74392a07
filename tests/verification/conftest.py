import pytest

import modelkit as mk
from modelkit.protos.walk import all_nodes
from modelkit.verification import peers


@pytest.fixture
def faulty_runtime(monkeypatch):
    """Makes onnxruntime compute Tanh for Erf."""
    load = peers.Loaded.__init__

    def load_wrongly(self, model, **options):
        proto = model.proto
        for node in all_nodes(proto):
            node.op_type = node.op_type.replace("Erf", "Tanh")
        load(self, mk.Model(proto), **options)

    monkeypatch.setattr(peers.Loaded, "__init__", load_wrongly)
