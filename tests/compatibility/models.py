"""Writes the small seeded models that the stored results belong to, byte for byte the same on any machine."""

import json
import os
import shutil

import numpy as np
from huggingface_hub import hf_hub_download

VOICE = "en_US-john-medium"
WORDS = ["a", "red", "fox", "in", "snow", "the", "old", "lighthouse", "at", "dusk", "system", "user", "think", "café"]
# A bulk job knows its weights by their file's size and time of change.
CHANGED_AT = 1_700_000_000
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}"
    "{% if enable_thinking is false %}think{% endif %}"
)


class Weights:
    def __init__(self):
        self.arrays = {}
        self._random = np.random.RandomState(0)  # NumPy never changes this generator's numbers

    def add(self, name, shape, spread=0.3, mean=0.0):
        self.arrays[name] = self._random.normal(mean, spread, shape).astype("<f4")

    def layer(self, name, *shape, bias=False):
        self.add(f"{name}.weight", shape, 0.7 / np.sqrt(np.prod(shape[1:])))
        if bias:
            self.add(f"{name}.bias", shape[0], 0.05)

    def transposed(self, name, inputs, outputs, taps):
        self.add(f"{name}.weight", (inputs, outputs, taps), 0.5 / np.sqrt(inputs))
        self.add(f"{name}.bias", outputs, 0.05)

    def norm(self, name, width, bias=False):
        self.add(f"{name}.weight", width, 0.2, mean=1)
        if bias:
            self.add(f"{name}.bias", width, 0.1)

    def snake(self, name, width):
        self.add(f"{name}.alpha", width)
        self.add(f"{name}.beta", width)

    def save(self, folder, config):
        """The safetensors library is free to change its header, and with it the file's size."""
        header, offset = {"__metadata__": {"format": "pt"}}, 0
        for name, array in self.arrays.items():
            header[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": [offset, offset + array.nbytes]}
            offset += array.nbytes
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        data = b"".join(array.tobytes() for array in self.arrays.values())
        write_json(folder / "config.json", config)
        (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
        os.utime(folder / "model.safetensors", (CHANGED_AT, CHANGED_AT))


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def write_tokenizer(folder, tokens, pre_tokenizer, around, **config):
    """One token for each word. `around` has the tokens that come before and after a text."""
    before, after = ([{"SpecialToken": {"id": token, "type_id": 0}} for token in side] for side in around)
    template = [*before, {"Sequence": {"id": "A", "type_id": 0}}, *after]
    added = {token: {"id": token, "ids": [tokens.index(token)], "tokens": [token]} for side in around for token in side}
    document = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": pre_tokenizer,
        "post_processor": {"type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": added},
        "model": {"type": "WordLevel", "vocab": {token: i for i, token in enumerate(tokens)}, "unk_token": "<unk>"},
    }
    write_json(folder / "tokenizer.json", document)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **config})


def write_t5(folder, tokenizer_folder):
    tokens = ["<pad>", "</s>", "<unk>", *(f"▁{word}" for word in WORDS)]
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    write_tokenizer(tokenizer_folder, tokens, metaspace, ([], ["</s>"]), pad_token="<pad>", eos_token="</s>")
    weights = Weights()
    weights.add("shared.weight", (len(tokens), 32), 1)
    weights.add("encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight", (32, 4))
    for block in ("encoder.block.0", "encoder.block.1"):
        for part in "qkvo":
            weights.layer(f"{block}.layer.0.SelfAttention.{part}", 32, 32)
        weights.layer(f"{block}.layer.1.DenseReluDense.wi_0", 96, 32)
        weights.layer(f"{block}.layer.1.DenseReluDense.wi_1", 96, 32)
        weights.layer(f"{block}.layer.1.DenseReluDense.wo", 32, 96)
        weights.norm(f"{block}.layer.0.layer_norm", 32)
        weights.norm(f"{block}.layer.1.layer_norm", 32)
    weights.norm("encoder.final_layer_norm", 32)
    config = {"model_type": "t5", "architectures": ["T5EncoderModel"], "feed_forward_proj": "gated-gelu"}
    sizes = {"vocab_size": len(tokens), "d_model": 32, "d_kv": 8, "d_ff": 96, "num_layers": 2, "num_heads": 4}
    weights.save(folder, config | sizes)


def write_clip(folder, tokenizer_folder):
    start, end = "<|startoftext|>", "<|endoftext|>"
    tokens = ["<unk>", *WORDS, start, end]
    special = {"bos_token": start, "eos_token": end, "pad_token": end, "model_max_length": 77}
    write_tokenizer(tokenizer_folder, tokens, {"type": "WhitespaceSplit"}, ([start], [end]), **special)
    weights = Weights()
    weights.add("text_model.embeddings.token_embedding.weight", (len(tokens), 32), 1)
    weights.add("text_model.embeddings.position_embedding.weight", (77, 32))
    for block in ("text_model.encoder.layers.0", "text_model.encoder.layers.1"):
        for part in ("q", "k", "v", "out"):
            weights.layer(f"{block}.self_attn.{part}_proj", 32, 32, bias=True)
        weights.layer(f"{block}.mlp.fc1", 64, 32, bias=True)
        weights.layer(f"{block}.mlp.fc2", 32, 64, bias=True)
        weights.norm(f"{block}.layer_norm1", 32, bias=True)
        weights.norm(f"{block}.layer_norm2", 32, bias=True)
    weights.norm("text_model.final_layer_norm", 32, bias=True)
    weights.layer("text_projection", 16, 32)
    config = {"model_type": "clip_text_model", "architectures": ["CLIPTextModelWithProjection"]}
    config |= {"hidden_act": "quick_gelu", "bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    sizes = {"vocab_size": len(tokens), "hidden_size": 32, "intermediate_size": 64, "projection_dim": 16}
    weights.save(folder, config | sizes | {"num_hidden_layers": 2, "num_attention_heads": 2})


def write_llama(folder):
    tokens = ["<unk>", "<s>", "</s>", *WORDS]
    special = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    write_tokenizer(folder, tokens, {"type": "WhitespaceSplit"}, (["<s>"], []), **special)
    weights = Weights()
    weights.add("model.embed_tokens.weight", (len(tokens), 32), 1)
    for block in ("model.layers.0", "model.layers.1"):
        for part in "qkvo":
            weights.layer(f"{block}.self_attn.{part}_proj", 32, 32)
        weights.layer(f"{block}.mlp.gate_proj", 64, 32)
        weights.layer(f"{block}.mlp.up_proj", 64, 32)
        weights.layer(f"{block}.mlp.down_proj", 32, 64)
        weights.norm(f"{block}.input_layernorm", 32)
        weights.norm(f"{block}.post_attention_layernorm", 32)
    weights.norm("model.norm", 32)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    config |= {"rope_theta": 10000.0, "rms_norm_eps": 1e-6, "bos_token_id": 1, "eos_token_id": 2}
    sizes = {"vocab_size": len(tokens), "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    weights.save(folder, config | sizes | {"num_attention_heads": 2, "num_key_value_heads": 2})


def _add_codec_attention(weights, block):
    for part in "qkv":
        weights.layer(f"{block}.self_attn.{part}_proj", 64, 16)
    weights.layer(f"{block}.self_attn.o_proj", 16, 64)
    weights.add(f"{block}.self_attn_layer_scale.scale", 16)
    weights.add(f"{block}.mlp_layer_scale.scale", 16)


def _add_codec_decoder(weights):
    for group, count in (("decoder.quantizer.rvq_first", 1), ("decoder.quantizer.rvq_rest", 15)):
        weights.layer(f"{group}.input_proj", 8, 16, 1)
        weights.layer(f"{group}.output_proj", 16, 8, 1)
        for index in range(count):
            weights.add(f"{group}.vq.layers.{index}._codebook.embedding_sum", (8, 8))
            weights.add(f"{group}.vq.layers.{index}._codebook.cluster_usage", 8, 0.1, mean=1)
    weights.layer("decoder.pre_conv.conv", 16, 16, 3, bias=True)
    weights.layer("decoder.pre_transformer.input_proj", 16, 16, bias=True)
    weights.layer("decoder.pre_transformer.output_proj", 16, 16, bias=True)
    weights.norm("decoder.pre_transformer.norm", 16)
    block = "decoder.pre_transformer.layers.0"
    _add_codec_attention(weights, block)
    weights.norm(f"{block}.input_layernorm", 16)
    weights.norm(f"{block}.post_attention_layernorm", 16)
    for part in ("gate", "up", "down"):
        weights.layer(f"{block}.mlp.{part}_proj", 16, 16)

    for stage in ("decoder.upsample.0", "decoder.upsample.1"):
        weights.transposed(f"{stage}.0.conv", 16, 16, 2)
        weights.layer(f"{stage}.1.dwconv.conv", 16, 1, 7, bias=True)
        weights.norm(f"{stage}.1.norm", 16, bias=True)
        weights.layer(f"{stage}.1.pwconv1", 64, 16, bias=True)
        weights.layer(f"{stage}.1.pwconv2", 16, 64, bias=True)
        weights.add(f"{stage}.1.gamma", 16)
    channels = 32
    weights.layer("decoder.decoder.0.conv", channels, 16, 7, bias=True)
    for index, rate in enumerate((8, 5, 4, 3), 1):
        block = f"decoder.decoder.{index}.block"
        weights.snake(f"{block}.0", channels)
        weights.transposed(f"{block}.1.conv", channels, channels // 2, 2 * rate)
        channels //= 2
        for unit in (f"{block}.2", f"{block}.3", f"{block}.4"):
            weights.snake(f"{unit}.act1", channels)
            weights.layer(f"{unit}.conv1.conv", channels, channels, 7, bias=True)
            weights.snake(f"{unit}.act2", channels)
            weights.layer(f"{unit}.conv2.conv", channels, channels, 1, bias=True)
    weights.snake("decoder.decoder.5", channels)
    weights.add("decoder.decoder.6.conv.weight", (1, channels, 7), 0.03)
    weights.add("decoder.decoder.6.conv.bias", 1, 0.01)


def _add_codec_encoder(weights):
    layers, channels = "encoder.encoder.layers", 2
    weights.layer(f"{layers}.0.conv", channels, 1, 7, bias=True)
    for index, rate in zip((1, 4, 7, 10), (4, 5, 6, 8), strict=True):
        weights.layer(f"{layers}.{index}.block.1.conv", channels // 2, channels, 3, bias=True)
        weights.layer(f"{layers}.{index}.block.3.conv", channels, channels // 2, 1, bias=True)
        weights.layer(f"{layers}.{index + 2}.conv", 2 * channels, channels, 2 * rate, bias=True)
        channels *= 2
    weights.layer(f"{layers}.14.conv", 16, channels, 3, bias=True)
    block = "encoder.encoder_transformer.layers.0"
    _add_codec_attention(weights, block)
    weights.norm(f"{block}.input_layernorm", 16, bias=True)
    weights.norm(f"{block}.post_attention_layernorm", 16, bias=True)
    weights.layer(f"{block}.mlp.fc1", 16, 16)
    weights.layer(f"{block}.mlp.fc2", 16, 16)
    weights.layer("encoder.downsample.conv", 16, 16, 4)
    for kind, count in (("semantic", 1), ("acoustic", 15)):
        group = f"encoder.quantizer.{kind}_residual_vector_quantizer"
        weights.layer(f"{group}.input_proj", 8, 16, 1)
        weights.layer(f"{group}.output_proj", 16, 8, 1)
        for index in range(count):
            weights.add(f"{group}.layers.{index}.codebook.embed_sum", (8, 8), 0.03)
            weights.add(f"{group}.layers.{index}.codebook.cluster_usage", 8, 0.1, mean=1)


def write_codec(folder):
    weights = Weights()
    _add_codec_decoder(weights)
    _add_codec_encoder(weights)
    shared = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "codebook_size": 8}
    shared |= {"head_dim": 64, "num_attention_heads": 1, "num_key_value_heads": 1, "num_quantizers": 16}
    decoder = {"codebook_dim": 16, "latent_dim": 16, "decoder_dim": 32}
    encoder = {"codebook_dim": 8, "vector_quantization_hidden_dimension": 8, "num_filters": 2, "upsample_groups": 16}
    parts = {"decoder_config": shared | decoder, "encoder_config": shared | encoder}
    weights.save(folder, {"model_type": "qwen3_tts_tokenizer_12hz", **parts})


def write_all(folder):
    """`pipeline` (CLIP, and T5 as its second encoder), `llama`, `codec`, and the hub's voice as `voice.onnx`."""
    pipeline = folder / "pipeline"
    write_clip(pipeline / "text_encoder", pipeline / "tokenizer")
    write_t5(pipeline / "text_encoder_2", pipeline / "tokenizer_2")
    parts = {"text_encoder": ["transformers", "CLIPTextModel"], "text_encoder_2": ["transformers", "T5EncoderModel"]}
    parts |= {name: ["transformers", "PreTrainedTokenizerFast"] for name in ("tokenizer", "tokenizer_2")}
    write_json(pipeline / "model_index.json", {"_class_name": "FluxPipeline", **parts})
    shutil.copytree(pipeline / "text_encoder_2", folder / "t5-without-tokenizer")
    write_llama(folder / "llama")
    write_codec(folder / "codec")
    for suffix in (".onnx", ".onnx.json"):
        file = hf_hub_download("rhasspy/piper-voices", f"en/en_US/john/medium/{VOICE}{suffix}")
        shutil.copyfile(file, folder / f"voice{suffix}")
