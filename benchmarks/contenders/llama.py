"""llama.cpp, which pip builds for this CPU. Run as a program, it quantizes a GGUF."""

import contextlib
import ctypes
import sys

import llama_cpp as llama
import numpy as np

_MOST_TOKENS = 512


@contextlib.contextmanager
def load(path, threads, repack=True):
    llama.llama_backend_init()
    loading = llama.llama_model_default_params()
    loading.use_extra_bufts = repack
    model = llama.llama_model_load_from_file(path.encode(), loading)
    params = llama.llama_context_default_params()
    params.n_ctx = params.n_batch = params.n_ubatch = _MOST_TOKENS
    params.n_threads = params.n_threads_batch = threads
    params.embeddings, params.pooling_type = True, llama.LLAMA_POOLING_TYPE_NONE
    if is_encoder := llama.llama_model_has_encoder(model):
        params.attention_type = llama.LLAMA_ATTENTION_TYPE_NON_CAUSAL  # or T5's output is silently wrong
    context, width = llama.llama_init_from_model(model, params), llama.llama_model_n_embd(model)

    def encode_one(ids):
        tokens = (llama.llama_token * len(ids))(*ids)
        if not is_encoder:
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
        run = llama.llama_encode if is_encoder else llama.llama_decode
        if status := run(context, llama.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError(f"llama.cpp gave {status}")
        return np.ctypeslib.as_array(llama.llama_get_embeddings(context), (len(ids), width)).copy()

    # A prompt at a time: in one batch, its attention would span all prompts at once.
    yield lambda ids: np.stack([encode_one(row) for row in ids])


def quantize(source, target, type_name):
    params = llama.llama_model_quantize_default_params()
    mix = {"Q3_K": "Q3_K_S", "Q4_K": "Q4_K_S", "Q5_K": "Q5_K_S"}.get(type_name, type_name)
    params.ftype = getattr(llama, "LLAMA_FTYPE_ALL_F32" if type_name == "F32" else f"LLAMA_FTYPE_MOSTLY_{mix}")
    params.pure = not type_name.endswith("_M")
    return llama.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(params))


if __name__ == "__main__":
    sys.exit(quantize(*sys.argv[1:]))
