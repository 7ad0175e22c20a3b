"""Guidance branches and pictures that run at once, on replicas or through a pipeline of layers."""

import contextlib
import threading
import types

import numpy as np
import pytest
import seeded_pipelines
import torch
from seeded_pipelines import PROMPT, denoiser_of, lora_for, picture
from support import relative_error

import meta_backend as mb
from meta_backend.backends.kinds import kind_of
from meta_backend.integrations import guidance
from meta_backend.integrations.generation import ImageGenerator
from meta_backend.integrations.image_request import ImageRequest
from meta_backend.integrations.pipeline_files import PipelineFiles
from meta_backend.runtime import profiling
from meta_backend.runtime.device_runtime import Runtime
from meta_backend.sharding.hardware import Link, joined
from meta_backend.sharding.search import auto

TWO_BRANCHES = {"negative_prompt": "dusk", "true_cfg_scale": 3.0}


@pytest.fixture(autouse=True)
def far_apart(monkeypatch):
    """`auto` is told of slow devices and a slower link, on which even a tiny model is worth a replica."""
    link = types.SimpleNamespace(latency=0.05)

    def profile(executor, work, options):
        kinds = [kind_of(name) for name in executor.names]
        speeds = [kind.assumed_speed.times(1e-3) for kind in kinds]
        return joined("described", executor.names, kinds, range(len(kinds)), speeds, [], Link(link.latency, 1e8))

    monkeypatch.setattr(profiling, "profile_hardware", profile)
    monkeypatch.setattr(auto, "_LEAST_FLOPS", 0)
    return link


@pytest.fixture
def guesses(monkeypatch):
    """Whether each guess was right."""
    found, was_right = [], guidance._Guess.was_right
    monkeypatch.setattr(guidance._Guess, "was_right", lambda *args: found.append(was_right(*args)) or found[-1])
    return found


def sharded(family, mesh, policy="auto"):
    return mb.shard_pipeline(
        seeded_pipelines.pipeline(family), mesh, (), denoiser=True, policy=policy, precision="exact"
    )


def replicas_of(pipe):
    return denoiser_of(pipe).forward.runner().model._replicas


def loading_is_free(pipe):
    for replica in replicas_of(pipe):
        replica.weight_store.load_seconds = 0


def free_loading(pipe, step, timestep, tensors):
    loading_is_free(pipe)
    return {}


@contextlib.contextmanager
def devices_must_meet(monkeypatch):
    """Each device's call goes on only once the other device has begun one too."""
    meeting, run = threading.Barrier(2, timeout=30), Runtime.run

    def after_meeting(runtime, request, outbox=None):
        meeting.wait()
        return run(runtime, request, outbox)

    with monkeypatch.context() as patches:
        patches.setattr(Runtime, "run", after_meeting)
        yield


@pytest.mark.parametrize("family", ["FLUX.1", "Qwen-Image", "Wan"])
def test_branches_that_a_pipeline_calls_in_turn_run_on_two_replicas(meshes, guesses, family):
    options = {"num_inference_steps": 4} | (TWO_BRANCHES if family == "FLUX.1" else {})
    expected, pipe = picture(seeded_pipelines.pipeline(family), family, **options), sharded(family, meshes(2))
    assert relative_error(picture(pipe, family, **options, callback_on_step_end=free_loading), expected) < 1e-4
    assert [each.layout.working_ranks for each in replicas_of(pipe)] == [(0,), (1,)]
    assert guesses[-2:] == [True, True]
    assert "for 2 calls at a time, 2 replicas" in str(mb.sharded_parts(pipe)["transformer"].explain())


def test_the_replicas_work_at_the_same_time_and_give_way_to_one_copy(meshes, monkeypatch, far_apart):
    far_apart.latency = 0.002  # so that one call is still worth splitting
    plain, pipe = seeded_pipelines.pipeline("FLUX.1"), sharded("FLUX.1", meshes(2))
    options = {**TWO_BRANCHES, "num_inference_steps": 3}
    picture(pipe, "FLUX.1", **options, callback_on_step_end=free_loading)
    for replica in replicas_of(pipe):  # so that either has both prompts' preludes, which run alone
        with monkeypatch.context() as patches:
            patches.setattr(replica, "calls_under_way", -9)
            picture(pipe, "FLUX.1", **options)
    with devices_must_meet(monkeypatch):
        assert relative_error(picture(pipe, "FLUX.1", **options), picture(plain, "FLUX.1", **options)) < 1e-5

    lora = lora_for(plain.transformer, "transformer")
    for each in (plain, pipe):
        each.load_lora_weights(dict(lora))
    assert relative_error(picture(pipe, "FLUX.1", **options), picture(plain, "FLUX.1", **options)) < 1e-4

    stores = [each.weight_store for each in replicas_of(pipe)]
    found = picture(pipe, "FLUX.1", num_inference_steps=4, callback_on_step_end=free_loading)
    assert relative_error(found, picture(plain, "FLUX.1", num_inference_steps=4)) < 1e-4
    assert len(replicas_of(pipe)) == 1
    assert not any(store.is_on(meshes(2)._dispatcher._executor) for store in stores)


def test_a_wrong_guess_is_never_used(meshes, guesses):
    """The hook changes the negative prompt between a step's two calls, after the guess has been started."""

    def made(pipe):
        calls = []

        def change(module, args, kwargs):
            calls.append(None)
            if len(calls) == 6:
                kwargs["encoder_hidden_states"].mul_(-2)

        with pipe.transformer.register_forward_pre_hook(change, with_kwargs=True):
            return picture(pipe, "FLUX.1", **TWO_BRANCHES, num_inference_steps=4)

    expected = made(seeded_pipelines.pipeline("FLUX.1"))
    assert relative_error(made(sharded("FLUX.1", meshes(2), "layers")), expected) < 1e-4
    assert guesses == [True, False, True]


@pytest.mark.parametrize(("family", "policy"), [("FLUX.1", "auto"), ("SD", "layers"), ("DDPM", "auto")])
def test_pictures_in_flight_are_those_of_their_seeds(ray_meshes, tmp_path, far_apart, family, policy):
    far_apart.latency = 0.5 if family == "FLUX.1" else 0.05  # `generate` gives it 512 tokens of text
    plain = seeded_pipelines.pipeline(family)
    plain.save_pretrained(tmp_path)
    generator = ImageGenerator(PipelineFiles(tmp_path), ray_meshes(2), policy, precision="exact")
    size, prompt = ({}, {}) if family == "DDPM" else ({"width": 32, "height": 32}, {"prompt": PROMPT})
    request, steps = ImageRequest(**prompt, **size, steps=2, seed=5, count=3), []
    pictures = generator.generate(request, lambda done, total: steps.append((done, total)))
    assert steps == [(0, 6), (2, 6), (4, 6), (4, 6), (5, 6), (6, 6)], "two together, and then the last"
    for seed, found in enumerate(pictures, 5):
        (expected,) = plain(**prompt, **size, num_inference_steps=2, generator=torch.Generator().manual_seed(seed))[0]
        assert np.abs(np.asarray(found, int) - np.asarray(expected, int)).max() <= 1

    def stop(done, total):
        if done:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        generator.generate(request, stop)
    assert not [each for each in threading.enumerate() if each.name == "meta-backend-picture"]
