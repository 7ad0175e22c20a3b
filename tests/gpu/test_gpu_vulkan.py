"""Denoisers and VAEs on one Vulkan device, with no op left to the host."""

import ggml_gpu_checks
import pytest
import value_checks
from support import relative_error
from test_gpu import needing

import meta_backend as mb
from meta_backend.backends.ggml import common

pytestmark = [pytest.mark.gpu, needing("vulkan")]


@pytest.fixture(scope="module")
def card():
    with mb.Mesh("vulkan:0", executor="inline") as mesh:
        yield mesh


@pytest.fixture(autouse=True)
def only_on_the_card(monkeypatch):
    ggml_gpu_checks.forbid_the_host(monkeypatch)


@pytest.mark.parametrize("precision", ["exact", "default"])
@pytest.mark.parametrize(("family", "type_name"), [("FLUX.1", "Q4_0"), ("SD", "Q8_0"), ("Qwen-Image", "Q5_1")])
def test_a_pipeline_from_a_quantized_gguf_equals_diffusers(card, family, type_name, precision, tmp_path):
    found, wanted = ggml_gpu_checks.pictures_from_a_gguf(card, family, type_name, tmp_path, precision=precision)
    assert wanted.std() > 0.02
    assert relative_error(found, wanted) < 1e-4


def test_choices_keep_infinity_and_nan(card):
    ggml_gpu_checks.check_choices_keep_infinity_and_nan(card)


def test_convolutions_with_uneven_padding(card):
    ggml_gpu_checks.check_convolutions(card)


@pytest.mark.parametrize(("heads", "tokens"), [(6, 4608), (1, 16384)])
def test_long_attention_holds_one_block_of_scores(card, heads, tokens):
    ggml_gpu_checks.check_attention_holds_one_block_of_scores(card, heads, tokens)


def test_masks_and_biases_in_blocks_of_queries(card, monkeypatch):
    monkeypatch.setattr(common, "MOST_SCORE_BYTES", 1 << 20)
    value_checks.check_long_attention(card)
