import contextlib

import torch
import transformers


def load_model(path, dtype="float32", **options):
    kinds = {"t5": "T5EncoderModel", "qwen3": "Qwen3Model", "clip_text_model": "CLIPTextModel"}
    kind = getattr(transformers, kinds[transformers.AutoConfig.from_pretrained(path).model_type])
    return kind.from_pretrained(path, dtype=getattr(torch, dtype), **options).eval()


@contextlib.contextmanager
def load(path, threads, dtype):
    torch.set_num_threads(threads)
    model = load_model(path, dtype)
    model.config.use_cache = False
    with torch.inference_mode():
        yield lambda ids: model(input_ids=torch.from_numpy(ids)).last_hidden_state.float().numpy()
