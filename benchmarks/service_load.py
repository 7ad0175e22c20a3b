"""Prompts with transformers' answers, and clients that check every answer against them."""

import asyncio
import itertools
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import aiohttp
import numpy as np
import safetensors.numpy

MODEL = "google/flan-t5-base"
_WORDS = (
    "a the red old quiet golden fox house river city portrait street forest snow night morning light painting "
    "photo of in on with under near , detailed soft bright dark woman man child dog mountain sea"
)


def _answers(prompts):
    import torch
    from transformers import AutoTokenizer, logging

    from benchmarks.contenders.pytorch import load_model

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    model, batch = load_model(MODEL), AutoTokenizer.from_pretrained(MODEL)(prompts, padding=True, return_tensors="pt")
    with torch.inference_mode():
        states = model(**batch).last_hidden_state.numpy()
    return [state[None, :length] for state, length in zip(states, batch.attention_mask.sum(1).tolist(), strict=True)]


def cases(fewest_words, most_words, count=127):
    rng = np.random.default_rng(0)
    prompts = [" ".join(rng.choice(_WORDS.split(), size)) for size in rng.integers(fewest_words, most_words + 1, count)]
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # so that torch's threads do not stay
        return list(zip(prompts, pool.submit(_answers, prompts).result(300), strict=True))


def session():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(120))


async def ask(client, url, prompt, expected):
    """What became of one request: "right", "wrong", a status, or the client's error."""
    try:
        async with client.post(f"{url}/v1/encode", json={"input": prompt}) as response:
            body = await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        return type(error).__name__
    if response.status != 200:
        return str(response.status) if "Retry-After" in response.headers else f"{response.status} without Retry-After"
    found = safetensors.numpy.load(body)["last_hidden_state"]
    is_right = found.shape == expected.shape and np.square(found - expected).sum() < 1e-8 * np.square(expected).sum()
    return "right" if is_right else "wrong"


async def throughput(url, work, seconds, clients=32, warm_seconds=2):
    """Right answers in a second, to clients that each send again as soon as they are answered."""
    turns = itertools.cycle(work)

    async def keep_asking(client, until):
        count = 0
        while time.perf_counter() < until:
            assert (outcome := await ask(client, url, *next(turns))) == "right", outcome
            count += 1
        return count

    async with session() as client:
        for duration in (warm_seconds, seconds):
            start = time.perf_counter()
            counts = await asyncio.gather(*(keep_asking(client, start + duration) for _ in range(clients)))
    return sum(counts) / (time.perf_counter() - start)
