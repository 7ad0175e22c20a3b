"""A kind of model is one spec in one registry, and one request is a batch of one."""

import functools
import json

import numpy as np
import pytest
from support import relative_error

import meta_backend as mb
from meta_backend.cli.main import main
from meta_backend.io.outputs.model_card import CodecCard
from meta_backend.io.tensors.lazy_tensor import ArrayTensor
from meta_backend.ir.dtypes import F32, TensorType
from meta_backend.ir.tracing import trace
from meta_backend.service.config import ModelConfig
from meta_backend.service.introduction import introduce
from meta_backend.sharding.planning import partition
from meta_backend.tasks import registry, token_batch
from meta_backend.tasks.batching import Order
from meta_backend.tasks.model_spec import Capabilities, ModelSpec, Workload


def project(w, x):
    return x @ w["matrix"].T


class ProjectionSpec(ModelSpec):
    """One matrix in a NumPy file."""

    NOUN = "a projection"
    input_names, folder = ("x",), None

    def __init__(self, matrix):
        self.matrix = matrix
        self.weights = {"matrix": ArrayTensor.copy_of("matrix", matrix)}

    @classmethod
    def detect(cls, files):
        return cls(np.load(files.source)) if str(files.source).endswith(".npy") else None

    def workload(self, devices, tokens=None, batch=None, for_throughput=False):
        graph, _ = trace(project, self.types, {"x": TensorType((1, self.matrix.shape[1]), F32)})
        return Workload(graph, graph, functools.partial(partition, graph))

    def card(self):
        return CodecCard(sample_rate=1, samples_per_frame=len(self.matrix))

    def capabilities(self):
        return Capabilities([[0.0] * self.matrix.shape[1]])

    def bind(self, mesh, policy, options):
        return mesh.compile(project, {"matrix": self.matrix}, policy)

    def warm_up(self, model):
        model(self.capabilities().example)


def test_a_new_kind_is_loaded_planned_and_introduced_through_the_registry(meshes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(registry, "SPECS", (ProjectionSpec, *registry.SPECS))
    np.save(path := tmp_path / "matrix.npy", matrix := np.arange(32, dtype=np.float32).reshape(8, 4))

    model = mb.load(path, meshes(2), "tensor")
    np.testing.assert_array_equal(model(np.eye(4)), matrix.T)
    with pytest.raises(mb.InputError, match=r"quantize= is for text encoders, but .* is a projection"):
        mb.load(path, meshes(2), quantize="q8_0")

    assert main(["plan", str(path), "--devices", "2xcpu", "--policy", "tensor", "--json"]) == 0
    assert [device["weight_bytes"] for device in json.loads(capsys.readouterr().out)["devices"]] == [64, 64]

    config = ModelConfig(name="projection", source=str(path))
    introduction = introduce(registry.open_model(path), model._model.layout, meshes(2).devices, config)
    assert "matrix" in introduction.plan


@pytest.mark.parametrize("rows_per_call", [12, 4096], ids=["orders span calls", "one call"])
def test_orders_that_share_calls_get_what_they_would_alone(meshes, small, monkeypatch, rows_per_call):
    encoder = mb.load(small, meshes(1), precision="exact")
    prompts, batch = ["a fox", "snow on a far hill", "dusk"], encoder._spec.batch
    orders = [
        Order(batch(prompts[:1])),
        Order(batch(prompts), zero_padding=True),
        Order(batch(prompts[1:]), zero_padding=True, embed=True),
        Order(batch(prompts[::2], pad_to=6), mask_padding=False),
    ]
    expected = [
        vars(encoder.encode(prompts[:1])),
        vars(encoder.encode(prompts, zero_padding=True)),
        {"embeddings": encoder.embed(prompts[1:])},
        vars(encoder.encode(prompts[::2], pad_to=6, mask_padding=False)),
    ]
    monkeypatch.setattr(token_batch, "ROWS_PER_CALL", rows_per_call)
    for found, alone in zip(encoder._encode_together(orders, None), expected, strict=True):
        assert found.keys() == {name for name, array in alone.items() if array is not None}
        main_field = "embeddings" if "embeddings" in found else "last_hidden_state"
        assert relative_error(found[main_field], alone[main_field]) < 1e-5
    with pytest.raises(mb.DeviceError, match="the callers have left"):
        encoder._encode_together(orders, None, abandoned=lambda: True)
