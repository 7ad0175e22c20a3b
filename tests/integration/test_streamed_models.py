"""Loading models that do not fit. The devices are CPUs that claim to stream, and record what they are given."""

import json
import warnings

import numpy as np
import pytest
import torch
from seeded_pipelines import lora_for, picture, pipeline
from support import relative_error, save_seeded_t5

import meta_backend as mb
from meta_backend.backends.cpu.kind import CPU, CpuKind
from meta_backend.backends.cuda import workspace
from meta_backend.backends.kinds import KINDS
from meta_backend.cli.main import main
from meta_backend.runtime.device_runtime import Runtime
from meta_backend.runtime.worker import Worker

pytestmark = pytest.mark.filterwarnings("error:the model does not fit")
STREAMS = r"does not fit, so device 0 \(cpu\) streams [\d.]+ MB of its [\d.]+ MB of weights from host memory"
WEIGHTS = {f"w{seed}": np.random.default_rng(seed).normal(0, 0.09, (256, 256)).astype(np.float32) for seed in range(16)}
MATRIX_BYTES = 256 * 256 * 4


class StreamingKind(CpuKind):
    def scratch_bytes(self, matrices, streamed=()):
        return workspace.scratch_bytes(matrices, streamed)


class Card:
    """What the device has been told to hold: for each model and weight, its size and whether it is streamed."""

    def __init__(self):
        self.weights, self.loads = {}, 0

    def nbytes(self, streamed):
        return sum(size for size, is_streamed in self.weights.values() if is_streamed == streamed)

    @property
    def models(self):
        return {model for model, _ in self.weights}


@pytest.fixture
def card(monkeypatch):
    card, load, drop, unload = Card(), Runtime.load, Runtime.drop, Runtime.unload

    def loading(runtime, model, parts, rankings, precision, streamed):
        for key, part in parts.items():
            assert (model, key) not in card.weights
            card.weights[model, key] = part.type.dtype.nbytes(part.type.shape), key in streamed
        card.loads += len(parts)
        load(runtime, model, parts, rankings, precision)

    def dropping(runtime, model, keys):
        for key in keys:
            del card.weights[model, key]
        drop(runtime, model, keys)

    def unloading(runtime, model):
        card.weights = {key: held for key, held in card.weights.items() if key[0] != model}
        unload(runtime, model)

    kind = StreamingKind(name="cpu", is_accelerator=False, assumed_speed=CPU.assumed_speed, can_stream=True)
    monkeypatch.setitem(KINDS, "cpu", kind)
    for name, method in (("load", loading), ("drop", dropping), ("unload", unloading)):
        monkeypatch.setattr(Runtime, name, method)
    return card


def chain(weights, x):
    for name in WEIGHTS:
        x = mb.ops.relu(x @ weights[name].T)
    return x


def check(run, tokens):
    wanted = x = np.random.default_rng(0).normal(size=(tokens, 256)).astype(np.float32)
    for weight in WEIGHTS.values():
        wanted = np.maximum(wanted @ weight.T, 0)
    assert relative_error(run(x), wanted) < 1e-4


def test_a_function_streams_what_its_budget_lacks_and_says_so_once(card):
    with mb.Mesh("cpu", executor="inline", memory=12 * MATRIX_BYTES) as mesh:
        run = mesh.compile(chain, WEIGHTS)
        with pytest.warns(UserWarning, match=STREAMS):
            check(run, 4)
        assert "streams" in str(run.explain())
        held = dict(card.weights)
        assert card.nbytes(streamed=False) == (11 - workspace.STAGING_SLOTS) * MATRIX_BYTES
        run.sleep()
        assert not card.weights
        check(run, 4)
        assert card.weights == held

        check(run, 200)  # its activations take the room of one more matrix
        assert card.nbytes(streamed=False) == (10 - workspace.STAGING_SLOTS) * MATRIX_BYTES
        check(run, 4)
        check(run, 4000)  # no streaming could make room for it, and a budget refuses no call
        assert card.loads == 2 * len(WEIGHTS) + 1


def test_a_budget_does_not_make_a_resident_model_stream_for_a_larger_call(card):
    with mb.Mesh("cpu", executor="inline", memory=17 * MATRIX_BYTES) as mesh:
        run = mesh.compile(chain, WEIGHTS)
        check(run, 4)
        check(run, 400)
        assert not card.nbytes(streamed=True)


def test_a_call_that_the_free_memory_lacks_room_for_moves_weights_to_the_host(card, monkeypatch):
    monkeypatch.setattr(Worker, "free_bytes", lambda worker: 17 * MATRIX_BYTES - card.nbytes(streamed=False))
    with mb.Mesh("cpu", executor="inline") as mesh:
        run = mesh.compile(chain, WEIGHTS)
        check(run, 4)
        with pytest.warns(UserWarning, match=STREAMS):
            check(run, 400)
        assert card.nbytes(streamed=True) == (3 + workspace.STAGING_SLOTS) * MATRIX_BYTES


def test_the_host_must_have_the_memory_to_pin(card, monkeypatch):
    with mb.Mesh("cpu", executor="inline", memory=12 * MATRIX_BYTES) as mesh:
        run = mesh.compile(chain, WEIGHTS)
        with monkeypatch.context() as patch, pytest.raises(mb.DeviceError, match="from host memory, of which"):
            patch.setattr(Worker, "pinnable_bytes", lambda worker: 1000)
            check(run, 4)
        assert not card.weights
        with pytest.warns(UserWarning, match=STREAMS):
            check(run, 4)


@pytest.mark.filterwarnings("ignore:the devices lack")
@torch.no_grad()
def test_the_weights_of_every_graph_of_a_module_count(card):
    class Broken(torch.nn.Sequential):
        def forward(self, x):
            for index, layer in enumerate(self):
                x = layer(torch.special.bessel_j0(x) if index == 8 else x)
            return x

    module, x = Broken(*(torch.nn.Linear(256, 256, bias=False) for _ in range(16))).eval(), torch.randn(4, 256)
    with mb.Mesh("cpu", executor="inline", memory=12 * MATRIX_BYTES) as mesh:
        with pytest.warns(UserWarning, match=STREAMS):
            found = mesh.compile_torch(module)
            assert relative_error(found(x).numpy(), module(x).numpy()) < 1e-4
        assert len(card.weights) == 16
        assert card.nbytes(streamed=False) == (11 - workspace.STAGING_SLOTS) * MATRIX_BYTES


def test_an_encoder_streams_what_plan_says(card, tmp_path, capsys):
    folder = save_seeded_t5(tmp_path, d_model=256, d_kv=64, d_ff=512, num_heads=4, num_layers=4)
    command = ["plan", str(folder), "--devices", "cpu", "--memory", "9MB"]
    assert main([*command, "--json"]) == 0
    (device,) = json.loads(capsys.readouterr().out)["devices"]
    assert main(command) == 0
    assert "of its weights from host memory" in capsys.readouterr().out
    with mb.Mesh("cpu", executor="inline", memory="9MB") as mesh, pytest.warns(UserWarning, match=STREAMS):
        encoder = mb.load(folder, mesh)
        assert [key[0] for (_, key), (_, is_streamed) in card.weights.items() if is_streamed] == device["streamed"]
        assert card.nbytes(streamed=True) == device["streamed_bytes"]
        assert card.nbytes(streamed=False) + device["activation_bytes"] + device["scratch_bytes"] <= 9e6
        encoder.unload()


def test_a_denoiser_streams_once_the_other_parts_have_given_way_and_its_loras_stay(card):
    ours, theirs = pipeline("FLUX.1"), pipeline("FLUX.1")
    budget = 0.95 * sum(each.nbytes for each in ours.transformer.parameters())
    seen = []

    def note(*arguments):
        seen.append((len(card.models), card.nbytes(streamed=True), card.nbytes(streamed=False)))
        assert not any(is_streamed for (_, key), (_, is_streamed) in card.weights.items() if "adapter" in key[0])
        return {}

    options = {"output_type": "latent", "callback_on_step_end": note}
    lora = lora_for(theirs.transformer, "transformer")
    with mb.Mesh("cpu", executor="inline", memory=int(budget)) as mesh, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the model does not fit")
        mb.shard_pipeline(ours, mesh, ["text_encoder"], denoiser=True)
        for change in (lambda pipe: None, lambda pipe: pipe.load_lora_weights(lora)):
            change(ours)
            change(theirs)
            found, wanted = picture(ours, "FLUX.1", **options), picture(theirs, "FLUX.1", output_type="latent")
            assert relative_error(found.numpy(), wanted.numpy()) < 1e-4
    assert all(models == 1 and streamed and resident < budget for models, streamed, resident in seen)
    assert seen[-1][1] > seen[0][1]
