"""All that the nodes of ComfyUI do without it. tests/system/test_comfyui.py runs them inside it."""

import json
import threading
import weakref

import pytest
import torch
from safetensors.torch import save_file
from support import relative_error

import meta_backend as mb
from meta_backend.cli.main import main
from meta_backend.integrations import stand_ins
from meta_backend.integrations.comfyui import loras, options
from meta_backend.integrations.comfyui.meshes import mesh_for, plan_text
from meta_backend.integrations.comfyui.sharded_module import MeshSettings, ModuleUse, ShardedModule, sharded_modules
from meta_backend.integrations.comfyui.state_dicts import NoAllocation, read_headers
from meta_backend.runtime.calls import PendingCall
from meta_backend.runtime.device_runtime import Runtime


@torch.library.custom_op("meta_backend_tests::swish", mutates_args=())
def swish(x: torch.Tensor) -> torch.Tensor:
    return x * x.sigmoid()


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fused = torch.nn.Conv2d(4, 32, 3, padding=1), torch.nn.Linear(32, 96)
        self.table, self.spare = torch.nn.Embedding(50, 32), torch.nn.Linear(2, 2)

    def forward(self, x):
        return self.fused(swish(self.conv(x)).flatten(2).mT)


X = torch.randn(2, 4, 6, 6, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def plain():
    torch.manual_seed(0)
    return Net().requires_grad_(False)


def loaded(tensors, path):
    save_file(tensors, path, {"note": "kept"})
    with torch.no_grad(), NoAllocation():
        net = Net()
        for each in net.parameters():  # unlike ComfyUI's layers, these have initialised themselves
            each.data = stand_ins.StandIn.blank(each.shape, each.dtype)
        net.load_state_dict(read_headers(str(path)).tensors, strict=False)
    return net


def test_a_model_is_built_and_loaded_without_reading_a_weight(plain, tmp_path, meshes, monkeypatch):
    with NoAllocation():
        assert torch.empty(1 << 20, 1 << 20).is_blank
    read, read_floats = [], stand_ins.read_floats
    monkeypatch.setattr(stand_ins, "read_floats", lambda weight: read.append(weight.type.shape) or read_floats(weight))
    net = loaded(plain.state_dict(), tmp_path / "net.safetensors")
    module = ShardedModule(net, "net", MeshSettings(meshes(2), "tensor", "exact"), ModuleUse())
    assert "It has not run yet" in plan_text([module])
    with torch.inference_mode():
        assert relative_error(net.to("cpu", torch.float32)(X).numpy(), plain(X).numpy()) < 1e-5
        assert not read
        ids = torch.tensor([[7, 3, 7], [49, 0, 3]])
        assert torch.equal(net.table(ids), plain.table(ids))
    assert read == [(4, 32)]
    text = plan_text(sharded_modules(net).values())
    assert "Device 1 (cpu) holds" in text and "2 devices, policy tensor" in text
    assert "Left in PyTorch" not in text, "the custom op is written in PyTorch"
    alive = weakref.ref(net)
    del net
    assert alive() is None


def test_an_input_that_was_made_in_inference_mode_is_changed_in_place(meshes):
    class Residual(torch.nn.Linear):
        def forward(self, x):
            x += super().forward(x)
            return x

    net, x = Residual(6, 6).requires_grad_(False), X.clone()
    expected = net(x)
    ShardedModule(net, "net", MeshSettings(meshes(1)), ModuleUse())
    with torch.inference_mode():
        net(given := X.clone())
    assert relative_error(given.numpy(), expected.numpy()) < 1e-5


def test_a_missing_weight_is_an_error_only_if_it_is_used(plain, tmp_path, meshes):
    def without(prefix, use):
        tensors = {name: each for name, each in plain.state_dict().items() if not name.startswith(prefix)}
        net = loaded(tensors, tmp_path / f"{prefix}.safetensors")
        ShardedModule(net, "the file", MeshSettings(meshes(1)), use)
        return net(X).numpy()

    assert relative_error(without("spare", ModuleUse()), plain(X).numpy()) < 1e-5
    with pytest.raises(mb.ModelFileError, match=r"the file lacks 'fused\.bias'"):
        without("fused.bias", ModuleUse())
    net = loaded({"x": X}, tmp_path / "none")
    ShardedModule(net, "the file", MeshSettings(meshes(1)), ModuleUse())
    with pytest.raises(mb.ModelFileError, match=r"the file lacks 'table\.weight'"):
        net.to(torch.float16).table(torch.tensor([3, 5]))  # which ComfyUI runs itself
    found = without("fused.bias", ModuleUse(optional=["fused.bias"]))
    assert relative_error(found, (plain(X) - plain.fused.bias).numpy()) < 1e-5


def test_loras_and_changed_weights_are_followed_and_changed_code_is_refused(plain, tmp_path, meshes):
    net = loaded(plain.state_dict(), tmp_path / "net.safetensors")
    module = ShardedModule(net, "net", MeshSettings(meshes(2), "tensor", "exact"), ModuleUse())
    before = plain(X).numpy()
    net(X)
    up, down, filters = torch.randn(32, 2), torch.randn(2, 32), torch.randn(2, 4, 3, 3)
    wide_up, narrow_down = torch.randn(96, 2), torch.randn(2, 8)
    shape = net.fused.weight.shape
    terms = [
        loras.side_term(shape, up, down, 0.5, (0, 32, 32)),
        loras.side_term(shape, wide_up, narrow_down, 1, (1, 8, 8)),
    ]
    of_conv = loras.side_term(net.conv.weight.shape, up[..., None, None], filters, 0.1, None)
    module.set_adapters({"fused.weight": terms, "conv.weight": [of_conv]})
    assert loras.side_term(shape, up, down, 1, None) is None
    expected = Net().requires_grad_(False)
    expected.load_state_dict(plain.state_dict())
    expected.fused.weight[32:64] += 0.5 * up @ down
    expected.fused.weight[:, 8:16] += wide_up @ narrow_down
    expected.conv.weight += 0.1 * (up @ filters.flatten(1)).view(32, 4, 3, 3)
    assert relative_error(net(X).numpy(), expected(X).numpy()) < 1e-5

    module.set_adapters({})
    assert relative_error(net(X).numpy(), before) < 1e-5
    net.fused.bias.data = plain.fused.bias + 1
    assert relative_error(net(X).numpy(), before + 1) < 1e-5
    net.conv.register_forward_hook(lambda *_: None)
    with pytest.raises(mb.InputError, match="changed the code of conv in net"):
        net(X)


def test_a_repeated_call_looks_for_changes_only_after_it_has_reached_the_devices(plain, tmp_path, meshes, monkeypatch):
    net = loaded(plain.state_dict(), tmp_path / "net.safetensors")
    ShardedModule(net, "net", MeshSettings(meshes(1)), ModuleUse())
    net(X)
    events, send, walk = [], PendingCall.__init__, net.named_modules
    monkeypatch.setattr(PendingCall, "__init__", lambda *arguments: events.append("send") or send(*arguments))
    monkeypatch.setattr(net, "named_modules", lambda *args, **kwargs: events.append("walk") or walk(*args, **kwargs))
    net(X)
    assert list(dict.fromkeys(events)) == ["send", "walk"]


def test_a_caller_that_cancels_leaves_during_the_call_and_the_weights_stay(plain, tmp_path, meshes, monkeypatch):
    has_begun, may_end, run = threading.Event(), threading.Event(), Runtime.run

    def raise_if_cancelled():
        if has_begun.is_set() and not may_end.is_set():
            raise KeyboardInterrupt

    def held_up(*arguments):
        has_begun.set()
        assert may_end.wait(60)
        return run(*arguments)

    net = loaded(plain.state_dict(), tmp_path / "net.safetensors")
    ShardedModule(net, "net", MeshSettings(meshes(1)), ModuleUse(raise_if_cancelled=raise_if_cancelled))
    net(X)
    monkeypatch.setattr(Runtime, "run", held_up)
    monkeypatch.setattr(Runtime, "load", None)
    with pytest.raises(KeyboardInterrupt):
        net(X)
    may_end.set()
    assert relative_error(net(X).numpy(), plain(X).numpy()) < 1e-5


def test_a_file_keeps_its_marks_and_integers_and_hides_its_scales(tmp_path):
    weight, path = torch.tensor([[1.0, -2.0]]).to(torch.float8_e4m3fn), tmp_path / "model.safetensors"
    extras = {"v_pred": torch.tensor([]), "spiece_model": torch.tensor([1, 2], dtype=torch.uint8)}
    save_file({"a.weight": weight, "a.scale_weight": torch.tensor(3.0), **extras}, path, {"config": "{}"})
    tensors, metadata = read_headers(str(path))
    assert metadata == {"config": "{}"}
    assert {name: each.cpu().clone().add(0).tolist() for name, each in tensors.items()} == {
        "a.weight": [[3, -6]], "v_pred": [], "spiece_model": [1, 2]
    }  # fmt: skip


def test_options_are_passed_on_withheld_or_found_to_be_code():
    plain = {"rope_options": {"scale_x": 2.0}, "sigmas": torch.ones(1), "patches": {}}
    around = {"wrappers": {"apply_model": {None: [print]}}, "callbacks": {"on_load": [print]}, "uuids": [object()]}
    assert not options.patches_in(plain | around)
    passed = options.for_devices(plain | around)
    assert isinstance(passed.pop("uuids"), options.Withheld)
    assert passed == plain
    inside = {"patches_replace": {"dit": {("double_block", 0): Net()}}, "wrappers": {"diffusion_model": {"": [len]}}}
    assert [(each.option, each.author) for each in options.patches_in(inside)] == [
        ("patches_replace", "Net"), ("wrappers", "len")
    ]  # fmt: skip


def test_equal_settings_share_a_mesh_and_a_new_one_frees_the_models_of_the_old(plain, tmp_path, running_ray):
    with mesh_for("cpu", "") as mesh:
        assert mesh_for(" cpu ", "") is mesh
        net = loaded(plain.state_dict(), tmp_path / "net.safetensors")
        ShardedModule(net, "net", MeshSettings(mesh), ModuleUse())
        net(X)
        assert mesh._dispatcher._executor.held
        with pytest.raises(mb.InputError, match="memory"):
            mesh_for("cpu", "8GB, 8GB")
        assert not mesh._dispatcher._executor.held


def test_install_writes_the_folder_again_and_leaves_others_alone(tmp_path, capsys):
    assert main(["comfyui", "install", str(tmp_path)]) == 2
    assert "has no folder custom_nodes" in capsys.readouterr().err
    (folder := tmp_path / "custom_nodes/meta-backend").mkdir(parents=True)
    (folder / "__init__.py").write_text("theirs")
    assert main(["comfyui", "install", str(tmp_path)]) == 2
    assert (folder / "__init__.py").read_text() == "theirs"
    folder.rename(tmp_path / "elsewhere")

    assert main(["comfyui", "install", str(tmp_path)]) == 0
    (folder / "web/plan.js").unlink()
    (folder / "example_workflows/mine.json").write_text("{}")
    assert main(["comfyui", "install", str(tmp_path)]) == 0
    assert (folder / "web/plan.js").is_file()
    workflows = {path.stem: json.loads(path.read_text()) for path in folder.glob("example_workflows/*")}
    assert workflows.keys() == {"FLUX.1", "SDXL", "mine"}
    assert {"MetaBackendMesh", "KSampler"} <= {each["type"] for each in workflows["SDXL"]["nodes"]}
