"""Text encoders in ComfyUI, and on two devices from a GGUF. Run it in ComfyUI's folder, with its Python.

ComfyUI knows them only at the published sizes, so these are the smallest of their kinds. It prints a JSON line each.
"""

import base64
import importlib
import io
import json
import sys
import tempfile
from pathlib import Path

import gguf
import sentencepiece
import torch
from sentencepiece import sentencepiece_model_pb2

sys.path.insert(0, ".")
importlib.import_module("comfy.cli_args").args.cpu = True

import comfy.sd  # noqa: E402
from comfy.sd1_clip import SDClipModel  # noqa: E402

import meta_backend as mb  # noqa: E402
from meta_backend.integrations.comfyui import loading  # noqa: E402
from meta_backend.integrations.comfyui.sharded_module import MeshSettings  # noqa: E402

PROMPT = "a red fox in snow, café"
FFN_NORM = "model.layers.0.post_attention_layernorm.weight"
MINISTRAL_HEADS, MINISTRAL_HEAD_WIDTH = 32, 128


def as_tensor(data):
    return torch.tensor(list(data), dtype=torch.uint8)


def qwen3():
    """Each of these gives the tensors by which ComfyUI knows the model, its CLIPType, and the GGUF's metadata."""
    marks = {FFN_NORM: torch.ones(1024), "model.layers.0.self_attn.q_norm.weight": torch.ones(128)}
    return marks, "STABLE_DIFFUSION", gguf.MODEL_ARCH.QWEN3, lambda writer: None


def umt5():
    written, settings = io.BytesIO(), {"vocab_size": 280, "hard_vocab_limit": False, "byte_fallback": True}
    lines = iter(["a red fox in snow"] * 9)
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=written, minloglevel=2, **settings)
    model = sentencepiece_model_pb2.ModelProto.FromString(written.getvalue())

    def describe(writer):
        writer.add_token_list([each.piece for each in model.pieces])
        writer.add_token_scores([each.score for each in model.pieces])
        writer.add_token_types([each.type for each in model.pieces])
        writer.add_precompiled_charsmap(model.normalizer_spec.precompiled_charsmap)
        writer.add_remove_extra_whitespaces(True)

    marks = {"encoder.block.0.layer.0.SelfAttention.k.weight": torch.ones(768, 768)}
    return marks | {"spiece_model": as_tensor(written.getvalue())}, "ACE", gguf.MODEL_ARCH.T5ENCODER, describe


def ministral():
    special = [f"<SPECIAL_{rank}>" for rank in range(20)]
    pieces = [bytes([byte]) for byte in range(256)] + [b"ox", b" f", b" fox", "é".encode()]
    tekken = {
        "config": {"default_vocab_size": len(special) + len(pieces), "default_num_special_tokens": len(special)},
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(special)],
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(each).decode()} for rank, each in enumerate(pieces)],
    }

    def describe(writer):
        letters = gguf.vocab.bytes_to_unicode()
        writer.add_head_count(MINISTRAL_HEADS)
        writer.add_tokenizer_pre("tekken")
        writer.add_token_list(special + ["".join(letters[byte] for byte in each) for each in pieces])
        writer.add_token_types([gguf.TokenType.CONTROL] * len(special) + [gguf.TokenType.NORMAL] * len(pieces))

    marks = {FFN_NORM: torch.ones(3072), "tekken_model": as_tensor(json.dumps(tekken).encode())}
    return marks, "FLUX2", gguf.MODEL_ARCH.MISTRAL3, describe


def seed(module):
    """Drawing billions of numbers would take minutes, so each tensor is some of the same rows."""
    noise = torch.randn(1 << 10, 1 << 14, generator=torch.Generator().manual_seed(0)).half()
    for name, each in module.named_parameters():
        if each.ndim == 1:
            each.copy_(1 + 0.1 * torch.randn(each.shape))
            continue
        width = each.shape[1]
        scale = width**-0.5 / (8 if name.endswith(".q.weight") else 1)  # T5 does not scale its scores
        each.copy_((scale * noise[:, :width].float()).half()[torch.randint(len(noise), each.shape[:1])])


def write_gguf(path, module, architecture, describe):
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    names = gguf.get_tensor_name_map(architecture, 99)
    describe(writer)
    for name, each in module.state_dict().items():
        if architecture is gguf.MODEL_ARCH.MISTRAL3 and name.endswith(("q_proj.weight", "k_proj.weight")):
            each = each.unflatten(0, (-1, 2, MINISTRAL_HEAD_WIDTH // 2)).swapaxes(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, (".weight",)), (each if each.ndim > 1 else each.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def encoded(clip):
    return clip.encode_from_tokens(clip.tokenize(PROMPT))


@torch.no_grad()
def error_of(model, mesh, path):
    marks, kind, architecture, describe = model()
    kind = comfy.sd.CLIPType[kind]
    stock = comfy.sd.load_text_encoder_state_dicts([marks], None, kind, {"dtype": torch.float16})
    (module,) = (each.transformer for each in stock.cond_stage_model.modules() if isinstance(each, SDClipModel))
    seed(module)
    write_gguf(path, module, architecture, describe)
    expected = encoded(stock)
    found = encoded(loading.load_text_encoders([str(path)], kind, MeshSettings(mesh, precision="exact")))
    return float(torch.dist(found, expected) / expected.norm())


if __name__ == "__main__":
    for each in (qwen3, umt5, ministral):
        with mb.Mesh("2xcpu", executor="inline") as mesh, tempfile.TemporaryDirectory() as folder:
            error = error_of(each, mesh, Path(folder) / "model.gguf")
        print(json.dumps({"name": each.__name__, "error": error}), flush=True)
