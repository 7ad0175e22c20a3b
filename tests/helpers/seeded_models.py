"""Small models of every architecture, which transformers saves itself. Nothing here uses the package."""

import numpy as np
import torch
import transformers as tf

torch.set_num_threads(1)  # more are slower for models of this size, and spin on the cores of other tests

VOCABULARY = 320
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
_DECODER = _SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
_CLIP = _SIZES | {"num_attention_heads": 4, "bos_token_id": VOCABULARY - 2, "projection_dim": 24}
_BERT = _SIZES | {"num_attention_heads": 4, "max_position_embeddings": 66}
_T5 = {"vocab_size": VOCABULARY, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 3, "num_heads": 4}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GEMMA = {"head_dim": 32, "sliding_window": 5, "sliding_window_pattern": 2, "query_pre_attn_scalar": 32}


def _clip(kind, **settings):
    return lambda **more: kind(tf.CLIPTextConfig(**_CLIP | settings | more))


def _decoder(family, **settings):
    config, model = getattr(tf, f"{family}Config"), getattr(tf, f"{family}ForCausalLM")
    return lambda **more: model(config(**_DECODER | settings | more))


def _bert(family, kind="Model", **settings):
    config, model = getattr(tf, f"{family}Config"), getattr(tf, family + kind)
    return lambda **more: model(config(**_BERT | settings | more))


def _qwen_vl(**more):
    text = _DECODER | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
    return tf.Qwen2_5_VLForConditionalGeneration(tf.Qwen2_5_VLConfig(text_config=text | more, vision_config=vision))


def _qwen3_vl(**more):
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    text = _DECODER | {"head_dim": 32, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
    vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 4, "patch_size": 2}
    return tf.Qwen3VLForConditionalGeneration(tf.Qwen3VLConfig(text_config=text | more, vision_config=vision))


def _mistral(**more):
    text = tf.MistralConfig(**_DECODER | {"head_dim": 32, "rope_theta": 1e9, "sliding_window": None} | more)
    vision = tf.PixtralVisionConfig(**_VISION)
    return tf.Mistral3ForConditionalGeneration(tf.Mistral3Config(text_config=text, vision_config=vision))


def _gemma(**more):
    text = tf.Gemma3TextConfig(**_DECODER | _GEMMA | more, rope_scaling={"rope_type": "linear", "factor": 8.0})
    return tf.Gemma3ForConditionalGeneration(tf.Gemma3Config(text_config=text, vision_config=_VISION))


BUILDERS = {
    "t5": lambda **more: tf.T5EncoderModel(tf.T5Config(**_T5 | more, feed_forward_proj="gated-gelu")),
    "umt5": lambda **more: tf.UMT5EncoderModel(tf.UMT5Config(**_T5 | more)),
    "clip-l": _clip(tf.CLIPTextModel, eos_token_id=2),
    "clip-g": _clip(tf.CLIPTextModelWithProjection, eos_token_id=VOCABULARY - 1, hidden_act="gelu"),
    "llama": _decoder("Llama", rope_parameters=_LLAMA_3),
    "one-key-head": _decoder("Llama", num_key_value_heads=1),
    "qwen2": _decoder("Qwen2", use_sliding_window=True, sliding_window=5, max_window_layers=1),
    "qwen3": _decoder("Qwen3", head_dim=32, rope_theta=1e6),
    "qwen2.5-vl": _qwen_vl,
    "qwen3-vl": _qwen3_vl,
    "mistral": _mistral,
    "gemma3": _gemma,
    "gemma3-text": lambda **more: tf.Gemma3TextModel(tf.Gemma3TextConfig(**_DECODER | _GEMMA | more)),
    "bert": _bert("Bert"),
    "roberta": _bert("Roberta", "ForMaskedLM", type_vocab_size=1),
    "xlm-roberta": _bert("XLMRoberta", type_vocab_size=1),
}


def seeded(name, **settings):
    torch.manual_seed(0)
    return randomised(BUILDERS[name](**settings))


def randomised(model):
    """Every norm and bias is random, and the matrices are large enough for each layer to matter."""
    for key, parameter in model.eval().named_parameters():
        if parameter.ndim == 1 or "relative_attention_bias" in key:
            parameter.data.normal_(0 if key.endswith(".bias") else 1, 0.3)
        elif "t5" not in model.config.model_type:
            parameter.data.normal_(0, 0.7 * parameter.shape[-1] ** -0.5)
    return model


def sample_batch(tokens=40):
    """Whole, padded on the right, and padded on the left. Each row has CLIP's end token."""
    ids, mask = np.random.default_rng(0).integers(3, VOCABULARY - 2, size=(3, tokens)), np.ones((3, tokens), int)
    ids[0, -1] = ids[1, 6:] = ids[2, -3] = VOCABULARY - 1
    mask[1, 7:] = mask[2, :11] = 0
    return ids, mask


@torch.inference_mode()
def reference(model, ids, mask=None):
    """What transformers computes, under the names of an Encoding's fields."""
    mask = None if mask is None else torch.tensor(mask)
    out = model(input_ids=torch.tensor(ids), attention_mask=mask, output_hidden_states=True)
    found = {name: out[name] for name in ("last_hidden_state", "pooler_output", "text_embeds") if name in out}
    found = {"last_hidden_state": out.hidden_states[-1], **found, "hidden_states": torch.stack(out.hidden_states)}
    return {name: tensor.float().numpy() for name, tensor in found.items()}
