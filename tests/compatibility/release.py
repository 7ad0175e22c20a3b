"""What the release was given, and comparisons with what it gave. Additions to its results are always allowed."""

import functools
import inspect
import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

STORED = Path(__file__).parent / "stored"
PROMPTS = ["a red fox in snow", "the old lighthouse"]
ENCODING_FIELDS = [
    "last_hidden_state", "hidden_states", "pooler_output", "text_embeds", "input_ids", "attention_mask", "truncated",
]  # fmt: skip
SENTENCE = "A red fox."
CODES = np.random.RandomState(0).randint(8, size=(3, 16))
AUDIO = (np.sin(np.arange(5760) ** 1.3 / 60) * np.linspace(0.1, 0.9, 5760)).astype(np.float32)
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@functools.cache
def results():
    return load_file(STORED / "results.safetensors")


def document(name):
    return json.loads((STORED / name).read_text(encoding="utf-8"))


def assert_close(found, expected, tolerance=1e-4):
    """The same shape and type, and values that differ by at most `tolerance` of the largest."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * abs(expected).max())
    else:
        np.testing.assert_array_equal(found, expected)


def assert_result(name, found):
    assert_close(found, results()[name])


def assert_encoding(name, found):
    """`found` is an Encoding, or a dict of its arrays."""
    for field in ENCODING_FIELDS:
        array = found.get(field) if isinstance(found, dict) else getattr(found, field)
        if f"{name}.{field}" in results():
            assert_result(f"{name}.{field}", array)
        else:
            assert array is None, field


def assert_document(name, found, varying=()):
    """Every field of the stored JSON is there, with its value. Those called as in `varying` need only its form."""
    _assert_contains(found, document(name), varying, name)


def _assert_contains(found, expected, varying, where):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{where} lacks {key}"
            if key in varying:
                _assert_same_form(found[key], value, f"{where}.{key}")
            else:
                _assert_contains(found[key], value, varying, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, value in enumerate(expected):
            _assert_contains(found[index], value, varying, f"{where}[{index}]")
    elif isinstance(expected, float):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, err_msg=where)
    else:
        assert found == expected, where


def _assert_same_form(found, expected, where):
    """A list may have any length. Its first item stands for all."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{where} lacks {key}"
            _assert_same_form(found[key], value, f"{where}.{key}")
    elif isinstance(expected, list):
        assert isinstance(found, list), where
        if expected:
            assert found, f"{where} is empty"
            _assert_same_form(found[0], expected[0], f"{where}[0]")
    elif expected is not None:
        assert isinstance(found, int | float if type(expected) in (int, float) else type(expected)), where


def parameters_of(function):
    """As JSON holds them. A default that is a type goes by its name."""
    found = []
    for each in inspect.signature(function).parameters.values():
        found.append({"name": each.name, "kind": each.kind.name})
        if each.default is not each.empty:
            found[-1]["default"] = getattr(each.default, "__name__", each.default)
    return found


def assert_signatures(label, owner):
    """Whatever could be called on `owner` still takes each argument by its place and name, and needs no new one."""
    for name, before in document("signatures.json")[label].items():
        where = f"{label}.{name}"
        now = parameters_of(getattr(owner, name))
        by_name = {each["name"]: each for each in now}
        for place, old in enumerate(before):
            assert old["name"] in by_name, f"{where} lost {old['name']}"
            new = by_name.pop(old["name"])
            assert new["kind"] in (old["kind"], "POSITIONAL_OR_KEYWORD"), f"{where}: {new}"
            if old["kind"] in _POSITIONAL:
                assert now[place] is new, f"{where} moved {old['name']}"
            if "default" in old:  # None may come to stand for the old default
                assert "default" in new and new["default"] in (old["default"], None), f"{where}: {new}"
        for new in by_name.values():
            assert "default" in new or new["kind"].startswith("VAR_"), f"{where} now needs {new['name']}"
