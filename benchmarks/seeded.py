"""Models in the shapes of published ones, with seeded weights and any number of layers."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import gguf
import torch
from safetensors.torch import load_file, save_file

_XXL = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "d_kv": 64, "vocab_size": 32128}
_QWEN3_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32, "num_key_value_heads": 8}
_CLIP_L = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
# So few that any logits which llama.cpp computes cost it nothing.
_QWEN_VOCABULARY = 256


def write_xxl(folder, layers):
    """With T5's own initial spreads, and stored as BF16 like the published T5-XXL encoders."""
    width, hidden = _XXL["d_model"], _XXL["d_ff"]
    folder.mkdir()

    def write_layer(layer):
        generator = torch.Generator().manual_seed(layer)

        def normal(*shape, std, mean=0.0):
            return torch.empty(shape).normal_(mean, std, generator=generator).bfloat16()

        tensors = {f"{part}.layer_norm": normal(width, std=0.1, mean=1) for part in "01"}
        tensors["0.SelfAttention.q"] = normal(width, width, std=(width * _XXL["d_kv"]) ** -0.5)
        tensors |= {f"0.SelfAttention.{part}": normal(width, width, std=width**-0.5) for part in "kvo"}
        tensors |= {f"1.DenseReluDense.wi_{part}": normal(hidden, width, std=width**-0.5) for part in "01"}
        tensors["1.DenseReluDense.wo"] = normal(width, hidden, std=hidden**-0.5)
        if layer == 0:
            tensors["0.SelfAttention.relative_attention_bias"] = normal(32, _XXL["num_heads"], std=1)
        tensors = {f"encoder.block.{layer}.layer.{name}.weight": value for name, value in tensors.items()}
        if layer == 0:
            tensors["shared.weight"] = normal(_XXL["vocab_size"], width, std=1)
            tensors["encoder.final_layer_norm.weight"] = normal(width, std=0.1, mean=1)
        shard = f"model-{layer + 1:05}-of-{layers:05}.safetensors"
        save_file(tensors, folder / shard, {"format": "pt"})
        return dict.fromkeys(tensors, shard)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        index = {name: shard for written in pool.map(write_layer, range(layers)) for name, shard in written.items()}
    config = _XXL | {"architectures": ["T5EncoderModel"], "model_type": "t5", "num_layers": layers}
    config |= {"feed_forward_proj": "gated-gelu", "layer_norm_epsilon": 1e-6, "relative_attention_num_buckets": 32}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


def write_qwen3(folder, layers):
    import transformers

    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        **_QWEN3_4B, num_hidden_layers=layers, vocab_size=_QWEN_VOCABULARY, rope_theta=1e6
    )
    transformers.AutoModel.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def write_clip(folder, layers):
    import transformers

    torch.manual_seed(0)
    transformers.CLIPTextModel(transformers.CLIPTextConfig(**_CLIP_L, num_hidden_layers=layers)).save_pretrained(folder)


def qwen3_to_gguf(folder, path):
    """Not by llama.cpp's converter, which needs a tokenizer that it knows."""
    config, writer = json.loads((folder / "config.json").read_text()), gguf.GGUFWriter(path, "qwen3")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        new_name = names.get_name(f"model.{name}", (".weight",))
        if tensor.ndim == 1:
            writer.add_tensor(new_name, tensor.float().numpy())
        else:
            writer.add_tensor(new_name, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


WRITERS = {"xxl": write_xxl, "qwen3": write_qwen3, "clip": write_clip}
