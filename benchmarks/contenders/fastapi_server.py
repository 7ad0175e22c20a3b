"""transformers behind FastAPI, batching as our gateway does: whatever waits when the model is free, to 2,048 tokens."""

import asyncio
import contextlib
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pydantic
import safetensors.numpy
import torch
import transformers
import uvicorn
from fastapi import FastAPI, Response

from benchmarks.contenders.pytorch import load_model

BATCH_TOKENS = 2048


class Prompt(pydantic.BaseModel):
    input: str


def create_app(name, threads):
    model, tokenizer = load_model(name), transformers.AutoTokenizer.from_pretrained(name)
    queue, thread = asyncio.Queue(), ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=[threads])

    @torch.inference_mode()
    def encode(rows):
        states = model(**tokenizer.pad({"input_ids": rows}, return_tensors="pt")).last_hidden_state.numpy()
        return [states[index : index + 1, : len(row)] for index, row in enumerate(rows)]

    async def batches():
        while True:
            batch = [await queue.get()]
            while not queue.empty() and sum(len(row) for row, _ in batch) < BATCH_TOKENS:
                batch.append(queue.get_nowait())
            results = await asyncio.get_running_loop().run_in_executor(thread, encode, [row for row, _ in batch])
            for (_, answer), result in zip(batch, results, strict=True):
                answer.set_result(result)

    @contextlib.asynccontextmanager
    async def lifespan(_):
        task = asyncio.create_task(batches())
        yield
        task.cancel()

    app = FastAPI(lifespan=lifespan)

    @app.post("/v1/encode")
    async def route(prompt: Prompt):
        queue.put_nowait((tokenizer(prompt.input).input_ids, answer := asyncio.get_running_loop().create_future()))
        return Response(safetensors.numpy.save({"last_hidden_state": await answer}))

    return app


if __name__ == "__main__":
    app, listener = create_app(sys.argv[1], int(sys.argv[2])), socket.create_server(("127.0.0.1", 0))
    print(f"ready at http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])
