"""Runs qwen-tts's own codec, in a process of its own: it needs an older transformers than we test with.

    codec_reference.py SITE FOLDER real|small FRAMES SAMPLES [TIMED_CALLS [DEVICE]]
    codec_reference.py SITE FOLDER variants

The first saves a seeded model in FOLDER, and beside it reference.npz with random inputs and the results for them.
The second runs each model that is in a folder within FOLDER on its inputs.npz, and saves reference.npz.
"""

import gc
import importlib
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np

PACKAGES = ["qwen-tts==0.1.1", "transformers==4.57.3", "huggingface_hub==0.36.2", "tokenizers==0.22.2"]
SIZES = {
    "real": (
        {"codebook_dim": 512, "hidden_size": 512, "intermediate_size": 1024, "head_dim": 64},
        {"codebook_dim": 256, "vector_quantization_hidden_dimension": 256},
    ),
    "small": (
        {"codebook_dim": 32, "codebook_size": 64, "hidden_size": 24, "intermediate_size": 40, "head_dim": 64}
        | {"latent_dim": 40, "decoder_dim": 48, "num_attention_heads": 2, "num_key_value_heads": 2}
        | {"num_hidden_layers": 3, "upsample_rates": (3, 2, 2, 2)},
        {"codebook_dim": 16, "vector_quantization_hidden_dimension": 16, "codebook_size": 64, "hidden_size": 64}
        | {"num_filters": 4, "num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
        | {"intermediate_size": 32, "upsample_groups": 64},
    ),
}


def install(site):
    if not site.exists():
        command = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--no-compile",
            "--target",
            site,
            *PACKAGES,
        ]
        subprocess.run(command, check=True, timeout=280)
    return site


def run(site, folder, *arguments):
    subprocess.run([sys.executable, __file__, site, folder, *map(str, arguments)], check=True, timeout=1800)
    return dict(np.load(folder / "reference.npz"))


def _codec_module(site):
    # The package's own __init__ needs gradio and more.
    package = sys.modules["codec"] = types.ModuleType("codec")
    package.__path__ = [str(Path(site, "qwen_tts/core/tokenizer_12hz"))]
    return importlib.import_module("codec.modeling_qwen3_tts_tokenizer_v2")


def _run_variants(site, folder):
    import torch

    module, inputs, results = _codec_module(site), np.load(Path(folder, "inputs.npz")), {}
    codes, audio = torch.tensor(inputs["codes"][None]), torch.tensor(inputs["audio"][None])
    for variant in filter(Path.is_dir, Path(folder).iterdir()):
        model = module.Qwen3TTSTokenizerV2Model.from_pretrained(variant).eval()
        results[f"{variant.name} decoded"] = model.decode(codes).audio_values[0].numpy()
        results[f"{variant.name} encoded"] = model.encode(audio, torch.ones_like(audio).long()).audio_codes[0].numpy()
    np.savez(Path(folder, "reference.npz"), **results)


def _seeded_model(site, size):
    import torch

    module = _codec_module(site)
    decoder, encoder = SIZES[size]
    torch.manual_seed(0)
    model = module.Qwen3TTSTokenizerV2Model(module.Qwen3TTSTokenizerV2Config(encoder, decoder)).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("cluster_usage"):
            tensor.uniform_(0.5, 2)
        elif name.endswith(("embedding_sum", "embed_sum")):
            tensor.normal_(0, 0.25)
        elif name.endswith((".alpha", ".beta", ".bias", ".scale", ".gamma")):
            tensor.normal_(0, 0.05 if name.endswith(".bias") else 0.3)
        elif name.endswith(".weight"):
            is_transposed = ".block.1.conv." in name or (".upsample." in name and ".0.conv." in name)
            inputs = 2 * len(tensor) if is_transposed and name.startswith("decoder.") else tensor[0].numel()
            tensor.normal_(1, 0.2) if tensor.ndim == 1 else tensor.normal_(
                0, ({"real": 0.6, "small": 0.8}[size] if name[0] == "d" else 1) * inputs**-0.5
            )
    model.decoder.decoder[-1].conv.weight.data *= {"real": 0.4, "small": 0.1}[size]  # loud, but not clipped
    return model


def _main(site, folder, size, frames=None, samples=None, timed_calls="0", device="cpu"):
    gc.disable()  # it would only walk the growing imports, again and again
    sys.path.insert(0, site)
    sys.modules["sklearn"] = None  # that transformers would import it, with SciPy and pandas, for generating text
    import torch

    torch.set_grad_enabled(False)
    if not int(timed_calls):
        torch.set_num_threads(1)  # beside other tests, threads would mostly wait for each other
    if size == "variants":
        _run_variants(site, folder)
        return
    model, rng = _seeded_model(site, size), np.random.default_rng(0)
    model.save_pretrained(folder)
    codes = rng.integers(model.config.decoder_config.codebook_size, size=(int(frames), 16))
    audio = (rng.normal(size=int(samples)) * np.sin(np.arange(int(samples)) / 900) / 2).astype(np.float32)
    by_book, seconds = torch.tensor(codes.T[None]).to(device), []
    model.decoder.to(device)
    # cuDNN uses TF32 unless told not to. The last results, which are kept, are in F32.
    for tf32 in (True, False) if device == "cuda" else (False,):
        torch.backends.cudnn.allow_tf32 = tf32
        seconds.append([])
        for _ in range(1 + int(timed_calls)):
            start = time.perf_counter()
            whole = model.decoder(by_book)[0, 0].cpu().numpy()
            seconds[-1].append(time.perf_counter() - start)
    chunked = model.decoder.chunked_decode(by_book)[0, 0].cpu().numpy() if len(codes) > 300 else whole
    encoded = (
        model.encode(torch.tensor(audio[None]), torch.ones(1, len(audio), dtype=torch.long)).audio_codes[0].numpy()
    )
    np.savez(
        Path(folder, "reference.npz"),
        site=site,
        codes=codes,
        whole=whole,
        chunked=chunked,
        audio=audio,
        encoded=encoded,
        seconds=np.array(seconds)[:, 1:],
    )


if __name__ == "__main__":
    _main(*sys.argv[1:])
