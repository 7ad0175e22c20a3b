import contextlib

import torch
import transformers


def load_model(path, dtype="float32", **options):
    return transformers.T5EncoderModel.from_pretrained(path, dtype=getattr(torch, dtype), **options).eval()


@contextlib.contextmanager
def load(path, threads, dtype):
    torch.set_num_threads(threads)
    model = load_model(path, dtype)
    with torch.inference_mode():
        yield lambda ids: model(input_ids=torch.from_numpy(ids)).last_hidden_state.float().numpy()
