import contextlib

import meta_backend as mb


@contextlib.contextmanager
def load(path, threads, devices=1, precision="default", kernel=None):
    with mb.Mesh(f"{devices}xcpu", threads=threads) as mesh:
        encoder = mb.load(path, mesh, "tensor", precision=precision, kernel=kernel)
        yield lambda ids: encoder.encode(input_ids=ids, mask_padding=False).last_hidden_state
