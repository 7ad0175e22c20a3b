"""Prompt files as people save them."""

import csv
import io
import json

import numpy as np
import pytest

import meta_backend as mb
from meta_backend.formats.prompts import read_prompts

ONE_LINERS = ["café, one; two", 'a sign that says "stop"', "two\u2028halves", "雪"]
PROMPTS = [*ONE_LINERS, "first line\n\nsecond line", ""]


def read(tmp_path, name, text, column=None, **options):
    (tmp_path / name).write_text(text, **{"encoding": "utf-8"} | options)
    return [prompt for _, prompt in read_prompts(str(tmp_path / name), column)]


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_same_prompts_in_every_form(tmp_path, encoding, newline):
    saved = {"encoding": encoding, "newline": newline}
    assert read(tmp_path, "p.txt", "\n" + " \n\n".join(ONE_LINERS), **saved) == ONE_LINERS
    records = "\n\n".join(json.dumps({"id": 1, "caption": prompt}, ensure_ascii=False) for prompt in PROMPTS)
    for name in ("p.jsonl", "p"):
        assert read(tmp_path, name, records, "caption", **saved) == PROMPTS
    rows = [["file", "Caption", "n"], [], *(["a.png", prompt, "1,5"] for prompt in PROMPTS), ["", "", ""]]
    for delimiter in ",;\t|":
        for title in ("", f"sep={delimiter}\n", "Captions of May\n\n"):
            assert read(tmp_path, "p.csv", title + table(rows, delimiter=delimiter), "caption", **saved) == PROMPTS
        alone = table([["caption"], *zip(PROMPTS[:-1])], delimiter=delimiter)
        assert read(tmp_path, "p.csv", alone, "caption", **saved) == PROMPTS[:-1]


def test_json_prompts_in_a_txt_file_are_text(tmp_path):
    assert read(tmp_path, "p.txt", '{"scene": "a fox"}') == ['{"scene": "a fox"}']


@pytest.mark.parametrize(
    ("name", "text", "column", "message"),
    [
        ("p.csv", "caption\na fox", None, "name its prompts' column with --column"),
        ("p.csv", "file,text\na,b", "caption", "no header with a column 'caption'; it starts 'file,text'"),
        ("p.csv", "caption,caption\na,b", "caption", "2 columns called"),
        (
            "p.csv",
            'file,caption\na,"b\nc"\na,a fox, in snow',
            "caption",
            "line 4 .* has 3 fields, but the header has 2",
        ),
        ("p.csv", "caption,file\na fox\nin snow,a", "caption", "line 2 .* has 1 fields"),
        ("p.csv", 'file,caption\na,b\na,"open\nb,c', "caption", "line 3 .* badly quoted"),
        ("p", '{"caption": "a"}', None, r"is a JSON object; choose with --column among \['caption'\]"),
        ("p.jsonl", '{"caption": "a"}\n{"text": "b"}', "caption", "line 2 .* has no key 'caption'"),
        ("p.jsonl", '{"caption": null}', "caption", "line 1 .* has null where a prompt should be"),
        ("p.json", '[\n{"caption": "a"}\n]', "caption", "line 1 .* is not JSON.*one object on each line"),
    ],
)
def test_an_ambiguous_file_gets_its_cause(tmp_path, name, text, column, message):
    with pytest.raises(mb.InputError, match=message):
        read(tmp_path, name, text, column)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_an_unmarked_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(mb.InputError, match="save it as UTF-8"):
        read(tmp_path, "p.txt", "café one", encoding=encoding)


def test_random_tables_come_back_and_random_text_never_crashes(tmp_path):
    rng, alphabet = np.random.default_rng(0), [*'ab é,;|\t"\n{}:[', '""', "caption"]
    for _ in range(400):
        cells = ["".join(rng.choice(alphabet, rng.integers(8))) for _ in range(6)]
        dialect = {"delimiter": str(rng.choice([*",;\t|"])), "quoting": int(rng.integers(2))}
        text = table([["n", "caption"], *enumerate(cells)], **dialect)
        assert read(tmp_path, "p.csv", text, "caption") == [cell.strip() for cell in cells]
        for name, column in (("p.csv", "caption"), ("p.jsonl", "caption"), ("p", None)):
            try:
                assert all(isinstance(prompt, str) for prompt in read(tmp_path, name, "".join(cells), column))
            except mb.InputError as error:
                assert name in str(error)
