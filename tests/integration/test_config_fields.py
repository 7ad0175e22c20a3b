"""Changes every field of each architecture's config in turn. We equal transformers, or refuse the field by name."""

import copy
import dataclasses
import json
import warnings

import pytest
import torch
import transformers
from safetensors.torch import save_file
from seeded_models import BUILDERS, randomised, reference, sample_batch, seeded
from support import relative_error
from transformers.initialization import no_init_weights

import meta_backend as mb

IDS, MASK = sample_batch(24)
ABSENT = object()
_LINEAR = {"rope_type": "linear", "factor": 3.0}
_LLAMA_3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

# transformers reads these from any config, though few classes list them.
SHARED_FIELDS = {
    "is_causal": [False],
    "is_decoder": [True],
    "sliding_window": [3, None],
    "layer_types": [["sliding_attention", "full_attention", "sliding_attention"]],
    "rope_theta": [50.0],
    "rope_scaling": [_LINEAR, _LLAMA_3, {"rope_type": "dynamic", "factor": 2.0}],
    "partial_rotary_factor": [0.5],
    "original_max_position_embeddings": [16],
    "per_layer_config": [{"1": {"rms_norm_eps": 0.5}}],
    "attention_bias": [True],
    "head_dim": [8],
}
# The other fields are changed by their type.
VALUES = SHARED_FIELDS | {
    **{name: ["gelu", "relu", "quick_gelu"] for name in ("hidden_act", "hidden_activation", "dense_act_fn")},
    "projector_hidden_act": ["relu"],
    **{name: [0.3] for name in ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon")},
    **{name: [30.0] for name in ("final_logit_softcapping", "attn_logit_softcapping")},
    **{name: [7] for name in ("bos_token_id", "pad_token_id")},
    "eos_token_id": [int(IDS[0, 2])],
    "feed_forward_proj": ["relu", "gated-silu", "gelu"],
    "rope_type": ["linear", "yarn"],
    "rope_parameters": [_LINEAR | {"rope_theta": 70.0}],
    "max_position_embeddings": [32],
    "relative_attention_max_distance": [12],
    "dtype": ["bfloat16"],
    "id2label": [{"0": "cat"}],
    "label2id": [{"cat": 0}],
    "problem_type": ["regression"],
    "architectures": [["Other"]],
    "transformers_version": ["4.40.0"],
    "_name_or_path": ["other"],
    "mrope_section": [[4, 2, 2]],
}
# A change of these would make it another architecture, or leave the text model as it is.
KEPT = ("model_type", "text_config", "vision_config")


def other_values(key, value):
    if key in VALUES:
        return VALUES[key]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [2 * value or type(value)(1)]
    assert isinstance(value, dict) or value is None, f"give {key} a value to try"
    return [] if value else [2]


def changes(document, config):
    """The path of each field, with each value to try there."""
    defaults = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    is_text = "text_config" not in document
    fields = dict.fromkeys(SHARED_FIELDS if is_text else ["is_causal"]) | defaults | document
    yield from leaves({key: value for key, value in fields.items() if key not in KEPT}, document)
    if not is_text:
        for path, value in changes(document["text_config"], config.text_config):
            yield ("text_config", *path), value


def leaves(fields, document):
    for key, value in fields.items():
        for other in other_values(key, value) + [ABSENT] * (key in document):
            yield (key,), other
        if key in ("rope_parameters", "full_attention", "sliding_attention") and key in document:
            for path, other in leaves(value, value):
                yield (key, *path), other


def changed(document, path, value):
    part = document = copy.deepcopy(document)
    for key in path[:-1]:
        part = part[key]
    if value is ABSENT:
        del part[path[-1]]
    else:
        part[path[-1]] = value
    # transformers would refuse the change unless these follow it.
    if path[-1] == "num_hidden_layers":
        part.pop("layer_types", None)
    if path[-1] == "rope_scaling" and (sections := part.get("rope_parameters", {}).get("mrope_section")):
        part["rope_scaling"] = value | {"mrope_section": sections}
    return document


def shapes(model):
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def is_resized(config, original):
    """Whether any whole number of the text model's config differs."""
    found, before = config.get_text_config().to_dict(), original.get_text_config().to_dict()
    return any(type(value) is int and value != before.get(key) for key, value in found.items())


def model_of(folder, original, may_resize):
    """transformers' model for the config in `folder`, with the original's weights if they fit. None if it has none."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder)
        kind = type(original) if type(config) is type(original.config) else None
        # An absent size can make a model of billions of weights.
        if not may_resize and is_resized(config, original.config):
            with torch.device("meta"):
                if shapes(kind(config)) != shapes(original):
                    return None
        with no_init_weights():
            model = kind(config).eval()
        if shapes(model) == shapes(original):
            model.load_state_dict(original.state_dict())
        elif may_resize:
            model = randomised(kind(config))
        else:
            return None
        return model, reference(model, IDS, MASK)
    except Exception:  # it refuses a config with any of a dozen exception types
        return None


@pytest.mark.parametrize("name", [name for name in BUILDERS if name not in ("one-key-head", "clip-l", "roberta")])
def test_each_field_is_used_or_refused_by_name(meshes, tmp_path, name):
    # These have no setting that differs between layers, and one layer is quicker.
    original = seeded(name, num_hidden_layers=1) if "bert" in name else seeded(name)
    original.save_pretrained(tmp_path)
    document, unchanged = json.loads((tmp_path / "config.json").read_text()), reference(original, IDS, MASK)
    faults, mattered = [], set()
    for path, value in changes(document, original.config):
        case = f"{'.'.join(path)} = {'absent' if value is ABSENT else value}"
        (tmp_path / "config.json").write_text(json.dumps(changed(document, path, value)))
        if not (built := model_of(tmp_path, original, may_resize=value is not ABSENT)):
            continue
        model, expected = built
        save_file({key: x.clone() for key, x in model.state_dict().items()}, tmp_path / "model.safetensors")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                encoder = mb.load(tmp_path, meshes(1), "mirrored")
        except mb.ModelFileError as error:
            if repr(path[-1]) not in str(error):
                faults.append(f"{case}: {error}")
            continue

        found = encoder.encode(input_ids=IDS, attention_mask=MASK)
        encoder.unload()
        for field in expected.keys() - {"hidden_states"}:
            if (error := relative_error(getattr(found, field), expected[field])) > 1e-4:
                faults.append(f"{case}: {field} is off by {error:.2g}")
            if expected[field].shape != unchanged[field].shape or (expected[field] != unchanged[field]).any():
                mattered.add(path[-1])
        if path[-1] not in SHARED_FIELDS:
            faults += [f"{case}: {warning.message}" for warning in caught if warning.category is UserWarning]
    assert not faults, "\n".join(faults)
    assert len(mattered) >= 7, mattered
