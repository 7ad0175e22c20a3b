"""Weights from files and `quantize=`, for modules and for functions, and the captures on disk."""

import copy
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import quantize
from torch import nn
from torch_checks import Function, assert_alike, check

import meta_backend as mb
from meta_backend.frontends.torch import capture_cache

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FACTOR = 2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(32, 64), nn.BatchNorm1d(64), nn.Linear(64, 8, bias=False)
        self.register_buffer("order", torch.randperm(8, device="cpu"))
        self.eval()

    def forward(self, x):
        return self.down(self.norm(self.up(x)))[:, self.order] * FACTOR


@pytest.fixture
def net():
    torch.manual_seed(0)
    module = Net()
    module.norm.running_mean.normal_()
    return module


@pytest.fixture
def x():
    return torch.randn(3, 32, generator=torch.Generator().manual_seed(1))


def on_meta(module):
    return copy.deepcopy(module).to("meta")


def saved(path, tensors, prefix=""):
    path.parent.mkdir(exist_ok=True)
    save_file({prefix + name: each for name, each in tensors.items()}, path)
    return path


def rounded(module, type_name):
    """A copy whose linear layers have the values that the type can hold."""
    module = copy.deepcopy(module)
    for layer in (module.up, module.down):
        layer.weight.data = torch.tensor(quantize(layer.weight.detach().numpy(), type_name)[1])
    return module


@pytest.mark.parametrize("name", ["one.safetensors", "model.safetensors", "diffusion_pytorch_model.safetensors"])
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_a_module_on_the_meta_device(meshes, net, x, tmp_path, name, prefix):
    path = saved(tmp_path / name, net.state_dict(), prefix)
    fast = meshes(2).compile_torch(on_meta(net), "tensor", weights=path if name.startswith("one") else tmp_path)
    check(fast, net, x)


def test_the_weights_of_a_later_graph_do_not_pass_through_the_caller(meshes, x, tmp_path):
    layers = {"first": nn.Linear(32, 64), "second": nn.Linear(64, 8)}
    module = Function(lambda self, x: self.second(self.first(x).sort(-1).values), **layers)
    fast = meshes(1).compile_torch(on_meta(module), weights=saved(tmp_path / "two.safetensors", module.state_dict()))
    with pytest.warns(UserWarning, match="the devices lack aten.sort"):
        check(fast, module, x)
    first, second, _ = fast._runner.last.staged.stages
    assert len(first.results) == len(second.feeds) == 1


def test_a_gguf_keeps_its_blocks(meshes, net, x, tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "net.gguf", "net")
    for name, tensor in net.state_dict().items():
        if tensor.ndim == 2:
            writer.add_tensor(name, quantize(tensor.numpy(), "Q4_0")[0], raw_dtype=gguf.GGMLQuantizationType.Q4_0)
        else:
            writer.add_tensor(name, tensor.numpy().reshape(-1))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    check(meshes(2).compile_torch(on_meta(net), "tensor", weights=path, precision="exact"), rounded(net, "Q4_0"), x)
    with pytest.raises(mb.InputError, match="already Q4_0"):
        meshes(2).compile_torch(on_meta(net), quantize="q8_0", weights=path)(x)


def test_transformers_old_names_tied_weights_and_unsaved_buffers(meshes, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
    ids, images = torch.randint(50, (2, 6)), torch.randn(1, 3, 32, 32)
    for kind, config, x in [
        (
            transformers.LlamaForCausalLM,
            transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=True, **sizes),
            ids,
        ),
        (transformers.BertForMaskedLM, transformers.BertConfig(vocab_size=50, **sizes), ids),
        (transformers.ViTModel, transformers.ViTConfig(image_size=32, **sizes), images),
    ]:
        module = kind(config).eval()
        module.save_pretrained(folder := tmp_path / kind.__name__, max_shard_size="20KB")
        with torch.device("meta"):
            empty = kind(config).eval()
        check(meshes(2).compile_torch(empty, "tensor", weights=folder), module, x)
        assert all(each.is_meta for each in (*empty.parameters(), *empty.buffers()))


def test_a_file_that_does_not_fit_is_named(meshes, net, tmp_path):
    mesh, tensors, path = meshes(1), net.state_dict(), tmp_path / "net.safetensors"
    without = {name: each for name, each in tensors.items() if name != "up.bias"}
    twice = {prefix + name: each.clone() for prefix in ("a.", "b.") for name, each in tensors.items()}
    for given, message in [
        (without, r"lacks 'up\.bias'"),
        (tensors | {"up.bias": torch.ones(63)}, r"'up\.bias' has shape \(63,\)"),
        (twice, "equally well under 'a.' and under 'b.'"),
    ]:
        with pytest.raises(mb.ModelFileError, match=message):
            mesh.compile_torch(on_meta(net), weights=saved(path, given))
    with pytest.warns(UserWarning, match=r"lacks 'up\.bias', so the module's own"):
        mesh.compile_torch(net, weights=saved(path, without))
    with pytest.warns(UserWarning, match=r"'up\.lora', which the module has no place for"):
        mesh.compile_torch(net, weights=saved(path, tensors | {"up.lora": torch.ones(2)}))
    with pytest.raises(mb.ModelFileError, match=r"has no model\.safetensors"):
        mesh.compile_torch(net, weights=tmp_path)
    with pytest.raises(mb.InputError, match="on the meta device; give weights="):
        mesh.compile_torch(on_meta(net))
    net.register_buffer("table", torch.ones(2), persistent=False)
    with pytest.raises(mb.InputError, match=r"'table' is on the meta device.*init_empty_weights"):
        mesh.compile_torch(on_meta(net), weights=saved(path, tensors))


def test_quantize(meshes, net, x):
    check(meshes(2).compile_torch(net, "tensor", "q4_1", precision="exact"), rounded(net, "Q4_1"), x)
    with pytest.warns(UserWarning, match="changes nothing"):
        meshes(2).compile_torch(nn.Linear(3, 3), quantize="q8_0")(torch.ones(3))


def test_a_function_takes_a_file_and_quantize(meshes, net, x, tmp_path):
    def function(w, x):
        return mb.ops.take(mb.ops.linear(x, w["up.weight"], w["up.bias"]), w["order"], 1)

    path = saved(tmp_path / "net.safetensors", net.state_dict())
    for given, quantized, expected in [(path, None, net), (str(path), "q8_0", rounded(net, "Q8_0"))]:
        run = meshes(2).compile(function, given, "tensor", quantize=quantized, precision="exact")
        np.testing.assert_allclose(run(x), expected.up(x)[:, net.order].detach(), atol=1e-5)
    with pytest.raises(mb.ModelFileError, match="no file or folder"):
        meshes(2).compile(function, tmp_path / "other.safetensors")


@pytest.fixture
def exports(monkeypatch, tmp_path):
    """Grows with each capture. The cache on disk starts empty."""
    counted, export = [], torch.export.export
    monkeypatch.setattr(capture_cache, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(torch.export, "export", lambda *args, **options: counted.append(1) or export(*args, **options))
    return counted


def test_a_capture_on_disk_serves_only_a_module_that_does_the_same(meshes, net, x, exports, monkeypatch):
    def is_captured(module):
        before = len(exports)
        check(meshes(1).compile_torch(module), module, x)
        return len(exports) > before

    assert is_captured(net)
    assert not is_captured(Net())
    net.norm.eps = 0.5
    assert is_captured(net)
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 3)
    assert is_captured(net)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight.T + 1)
    assert is_captured(net)
    for table in (torch.ones(32), torch.randn(32)):
        assert is_captured(Function(lambda self, x: x * self.table, table=table))


def test_a_module_that_reads_its_environment_is_not_cached(meshes, x, monkeypatch):
    import os

    module = Function(lambda self, x: x * int(os.environ["FACTOR"]))
    for factor in (2, 3):
        monkeypatch.setenv("FACTOR", str(factor))
        assert_alike(meshes(1).compile_torch(module)(x), x * factor)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"captures 1\n", b"captures 2\n")),
        lambda path: path.chmod(0o666),
    ],
)
def test_a_capture_that_is_damaged_newer_or_anyones_is_passed_over(meshes, net, x, exports, tmp_path, spoil):
    meshes(1).compile_torch(net)(x)
    (path,) = tmp_path.glob("captures/*")
    spoil(path)
    check(meshes(1).compile_torch(net), net, x)
    assert len(exports) == 2


def test_the_oldest_captures_make_room(meshes, net, x, exports, tmp_path, monkeypatch):
    meshes(1).compile_torch(net)(x)
    (first,) = tmp_path.glob("captures/*")
    monkeypatch.setattr(capture_cache, "MOST_CACHE_BYTES", first.stat().st_size)
    meshes(1).compile_torch(net.up)(x)
    assert len(list(tmp_path.glob("captures/*"))) == 1 and not first.exists()
