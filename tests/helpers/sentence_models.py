"""Tiny folders that sentence-transformers saves itself. Nothing here uses the package."""

import torch
from seeded_models import seeded
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tiny_tokenizers import qwen_tokenizer

WIDTH = 64


def save_sentence_model(folder, pooling="lasttoken", steps=None, chat=False, include_prompt=True, **options):
    """A Qwen3 with `pooling`, and then `steps`: by default a dense layer of 24 and normalising."""
    base = folder.with_name(f"{folder.name}-base")
    seeded("qwen3").model.save_pretrained(base)
    tokenizer = qwen_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template if chat else None
    tokenizer.save_pretrained(base)

    torch.manual_seed(1)
    steps = [modules.Dense(WIDTH, 24), modules.Normalize()] if steps is None else steps
    pool = modules.Pooling(WIDTH, pooling, include_prompt=include_prompt)
    model = SentenceTransformer(modules=[modules.Transformer(str(base)), pool, *steps], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")
