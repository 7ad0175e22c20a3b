"""Prompt files as people save them."""

import csv
import io
import json
import warnings

import numpy as np
import pytest

import meta_backend as mb
from meta_backend.io.prompts import read_prompts

ONE_LINERS = ["café, one; two", 'a sign that says "stop"', "two\u2028halves", "雪"]
PROMPTS = [*ONE_LINERS, "first line\n\nsecond line", ""]


def read_with_warnings(tmp_path, name, text, column=None, **options):
    (tmp_path / name).write_text(text, **{"encoding": "utf-8"} | options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        prompts = [prompt for _, prompt in read_prompts(str(tmp_path / name), column)]
    return prompts, [str(warning.message) for warning in caught]


def read(*arguments, **options):
    return read_with_warnings(*arguments, **options)[0]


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
        ("p.csv", "caption\nlogo, caption\na, b", "caption", "header .* may be line 1 or line 2"),
        ("p.csv", "n,caption\n1,a\nn,caption,seed\n1,b,2", "caption", "line 3 .* give joined tables the same columns"),
        ("p", '{"caption": "a"}', None, r"is a JSON object; choose with --column among \['caption'\]"),
        ("p.jsonl", '{"caption": "a"}\n{"text": "b"}', "caption", "line 2 .* has no key 'caption'"),
        ("p.jsonl", '{"caption": null}', "caption", "line 1 .* has null where a prompt should be"),
        ("p.json", '[\n{"caption": "a"}\n]', "caption", "line 1 .* is not JSON.*one object on each line"),
    ],
)
def test_an_ambiguous_file_gets_its_cause(tmp_path, name, text, column, message):
    with pytest.raises(mb.InputError, match=message):
        read(tmp_path, name, text, column)


@pytest.mark.parametrize(
    "title",
    [
        "Prompts",
        "prompts",
        '"Prompts"',
        "Prompts,",
        "Prompts\n",
        "Prompts\nExported on 1 May\n",
        "Prompts, May",
        "sep=,\nPrompts",
    ],
)
@pytest.mark.parametrize("body", ["id,prompts\n1,a fox\n2,snow", "prompts;id\na fox;1\nsnow;2"])
def test_a_title_with_the_columns_name_is_not_the_header(tmp_path, title, body):
    assert read_with_warnings(tmp_path, "p.csv", f"{title}\n{body}", "prompts") == (["a fox", "snow"], [])


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("Text\n\ntext\na fox", ["a fox"]),
        ("Text\nid, text\n1, a fox", ["a fox"]),
        ("text\nwatermark, text\na fox", ["watermark, text", "a fox"]),
        ("text\nwatermark,text\na fox", ["watermark,text", "a fox"]),
        ("text\na fox\nText", ["a fox", "Text"]),
        ("kind,Text\ntext,a fox\ntext,snow", ["a fox", "snow"]),
    ],
)
def test_rows_and_titles_that_hold_the_columns_name(tmp_path, text, prompts):
    assert read(tmp_path, "p.csv", text, "text") == prompts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("id,prompt\n1,a fox\n", "id,prompt\n1,snow\n"),
        ("id,prompt\n1,a fox\n", '"ID","Prompt"\n"1","snow"\n'),
        ("id,prompt\n1,a fox\n", "prompt,id\nsnow,1\n"),
        ("May,\nprompt,id\na fox,1\n", "May,\nprompt,id\nsnow,1\n"),
        ("sep=;\nid;prompt\n1;a fox\n", "sep=;\nid;prompt\n1;snow\n"),
        ("prompt\na fox\n", "prompt\nsnow\n"),
    ],
)
def test_joined_tables_give_only_their_prompts(tmp_path, first, second, encoding):
    (tmp_path / "p.csv").write_bytes(first.encode(encoding) + second.encode(encoding))
    with warnings.catch_warnings(action="ignore"):
        assert [prompt for _, prompt in read_prompts(str(tmp_path / "p.csv"), "prompt")] == ["a fox", "snow"]


@pytest.mark.parametrize("delimiter", ",\t;")
@pytest.mark.parametrize("rows", ['1|"a fox\n2|snow\n3|a nail of 2"', 'fox.png|"a fox\n\nnail.png|a nail of 2"'])
def test_two_stray_quotes_do_not_merge_rows(tmp_path, delimiter, rows):
    with pytest.raises(mb.InputError, match=r"line 2 .* opens a quote that line 4 closes"):
        read(tmp_path, "p.tsv", f"id|prompt\n{rows}".replace("|", delimiter), "prompt")


@pytest.mark.parametrize(
    ("text", "prompts", "warning"),
    [
        ("id,prompt\n1,a\n2,\n3, \n4,b", ["a", "", "", "b"], "empty prompts (2, the first on line 3)"),
        ('{"prompt": "a"}\n{"prompt": ""}', ["a", ""], "empty prompts (1, the first on line 2)"),
        ('prompt\na\n""\nb\n\n', ["a", "b"], "line 3 of p is empty, and gets no row"),
        ("prompt\na\nprompt\nb", ["a", "b"], "line 3 of p repeats the header"),
        ("id,prompt\n1,a\nn,prompt\n1,b", ["a", "prompt", "b"], "line 3 of p has a cell 'prompt'"),
        ('by\tprompt\nAnn\t"a\nBo Li\tb"', ["a\nBo Li\tb"], "line 2 of p opens a quote around lines that may be rows"),
    ],
    ids=["cells", "json", "lone column", "lone header", "other header", "quotes"],
)
def test_a_doubtful_row_gets_one_warning(tmp_path, text, prompts, warning):
    found, (message,) = read_with_warnings(tmp_path, "p", text, "prompt")
    assert found == prompts
    assert warning in message.replace(f"{tmp_path}/", "")


def test_a_clean_table_gets_no_warning(tmp_path):
    text = 'id,prompt\n1,"a fox\n2, or 3, in snow"\n\n2,"a fox\nin snow, at dusk"\n,\n'
    expected = ["a fox\n2, or 3, in snow", "a fox\nin snow, at dusk"]
    assert read_with_warnings(tmp_path, "p.csv", text, "prompt") == (expected, [])


@pytest.mark.parametrize("encoding", ["cp1252", "mac_roman", "utf-16-le", "utf-32"])
def test_another_encoding_is_read_once_it_is_named(tmp_path, encoding):
    with pytest.raises(mb.InputError, match=r"not UTF-8 text.*--encoding"):
        read(tmp_path, "p.csv", "n;prompt\n1;“café”", "prompt", encoding=encoding, newline="\r\n")
    assert [prompt for _, prompt in read_prompts(str(tmp_path / "p.csv"), "prompt", encoding)] == ["“café”"]


@pytest.mark.parametrize(
    ("name", "encoding", "message"),
    [
        ("p.txt", "ansi-ish", "--encoding 'ansi-ish' is unknown"),
        ("p.txt", "base64", "--encoding 'base64' is unknown"),
        ("p.txt", "ascii", "is not ascii text"),
        ("p.xlsx", None, "export it as CSV"),
    ],
)
def test_bytes_that_cannot_be_decoded_get_their_cause(tmp_path, name, encoding, message):
    (tmp_path / name).write_bytes(b"PK\x03\x04\xe9")
    with pytest.raises(mb.InputError, match=message):
        list(read_prompts(str(tmp_path / name), None, encoding))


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
