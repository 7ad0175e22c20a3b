"""PyTorch's tensor parallelism: pinned ranks over Gloo, with the same cuts as our `tensor` preset."""

import contextlib
import datetime
import os
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.contenders.pytorch import load_model


def _join(rank, ranks, cores, store, path, dtype):
    threads = len(cores) // ranks
    os.sched_setaffinity(0, cores[rank * threads : (rank + 1) * threads])
    torch.set_num_threads(threads)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(minutes=10), ranks, rank)
    mesh, model = init_device_mesh("cpu", (ranks,)), load_model(path, dtype)
    plan = {f"layer.0.SelfAttention.{name}": ColwiseParallel() for name in "qkv"}
    plan |= {f"layer.1.DenseReluDense.wi_{name}": ColwiseParallel() for name in "01"}
    plan |= {"layer.0.SelfAttention.o": RowwiseParallel(), "layer.1.DenseReluDense.wo": RowwiseParallel()}
    for block in model.encoder.block:
        parallelize_module(block, mesh, plan, src_data_rank=None)
        attention = block.layer[0].SelfAttention
        attention.n_heads //= ranks
        if attention.has_relative_attention_bias:
            table = attention.relative_attention_bias.weight
            table.data = table.data.chunk(ranks, 1)[rank].contiguous()

    @torch.no_grad()  # DTensor's views do not work under inference_mode
    def encode(ids=None):
        """Rank 0 gives the ids, and None ends the others."""
        message = [ids]
        dist.broadcast_object_list(message)
        return (
            None
            if message[0] is None
            else model(input_ids=torch.from_numpy(message[0])).last_hidden_state.float().numpy()
        )

    return encode


def _follow(index, *arguments):
    encode = _join(index + 1, *arguments)
    while encode() is not None:
        pass
    dist.destroy_process_group()


@contextlib.contextmanager
def load(path, threads, devices, dtype):
    with tempfile.TemporaryDirectory() as folder:
        arguments = (devices, sorted(os.sched_getaffinity(0))[: threads * devices], f"{folder}/store", path, dtype)
        followers = torch.multiprocessing.spawn(_follow, arguments, devices - 1, join=False, daemon=True)
        encode = _join(0, *arguments)
        yield encode
        encode(None)
        dist.destroy_process_group()
        followers.join(60)
