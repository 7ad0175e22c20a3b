"""Byte-level tokenizers of a few hundred tokens, as transformers' own classes and as diffusers stores them."""

import functools
import json

import tokenizers
import transformers
from seeded_models import VOCABULARY

CORPUS = ["a red fox in the snow, at dusk!", "the old lighthouse's keeper isn't there in 2024", "fox fox snow snow"] * 3
CHAT = (
    "{% for m in messages %}\n<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\n"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    "{% if enable_thinking is false %}<think>{% endif %}"
)


@functools.cache  # training breaks its ties at random
def _train(size, suffix=""):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    split = tokenizers.pre_tokenizers.Whitespace() if suffix else tokenizers.pre_tokenizers.ByteLevel(False)
    tokenizer.pre_tokenizer = split
    options = {"end_of_word_suffix": suffix} if suffix else {}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False, **options)
    tokenizer.train_from_iterator(CORPUS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"] | {f"<spare{i}>": i for i in range(len(model["vocab"]), size)}, list(
        map(tuple, model["merges"])
    )


def _save(tokenizer, vocabulary, merges, folder):
    if folder:
        tokenizer.save_pretrained(folder)
        (folder / "vocab.json").write_text(json.dumps(vocabulary))
        (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, merges), ""]), encoding="utf-8")
    return tokenizer


def clip_tokenizer(folder=None, pad_token="<|endoftext|>"):
    vocabulary, merges = _train(VOCABULARY - 2, "</w>")
    vocabulary = vocabulary | {"<|startoftext|>": VOCABULARY - 2, "<|endoftext|>": VOCABULARY - 1}
    tokenizer = transformers.CLIPTokenizer(vocabulary, merges, pad_token=pad_token, model_max_length=77)
    return _save(tokenizer, vocabulary, merges, folder)


def qwen_tokenizer(folder=None):
    vocabulary, merges = _train(VOCABULARY - 1)
    vocabulary = vocabulary | {"<|endoftext|>": VOCABULARY - 1}
    return _save(transformers.Qwen2Tokenizer(vocabulary, merges, chat_template=CHAT), vocabulary, merges, folder)
