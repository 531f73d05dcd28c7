"""What a document is, in each form that people keep them in."""

import io
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.corpora import DOCUMENTS, expected_tokens, prepared, save, tokens_in
from training_code.data.tables import limits, text
from training_code.data.text import documents
from training_code.errors import SpeedrunError

MARKER = "<|endoftext|>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("documents")


def read(folder, name, content, *names, encoding=None):
    found = []
    for piece in documents.read(save(folder, {name: content}) / name, names, encoding):
        found.append(piece.text if piece.opens else found.pop() + piece.text)
    return found


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


LINES = st.lists(
    st.sampled_from(["", "a b", " c", f"a {MARKER}", MARKER, f" {MARKER}\t", MARKER * 2])
)


@given(LINES, st.sampled_from(["\n", "\r\n"]), st.integers(4, 60))
def test_only_a_line_of_nothing_but_the_marker_separates_documents(folder, rows, end, chunk_bytes):
    expected = [""]
    for row in rows:
        expected.append("" if row.strip() == MARKER else f"{expected.pop()}\n{row}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CHUNK_BYTES", chunk_bytes)
        found = read(folder, "a.txt", end.join(rows))
    assert [*filter(None, found)] == [each.strip("\n") for each in expected if each.strip()]


TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SHARE_GPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
PARTS = [{"role": "user", "content": [{"type": "image_url"}, {"type": "text", "text": "Hi"}]}]


def parquet(*records):
    pq.write_table(pa.Table.from_pylist(list(records)), out := io.BytesIO())
    return out.getvalue()


CONVERSATIONS = {
    "openai.jsonl": lines(*[{"messages": TURNS}] * 2),
    "parts.jsonl": lines(*[{"messages": PARTS + TURNS[1:], "tools": [{"type": "f"}]}] * 2),
    "sharegpt.json": json.dumps([{"id": "a", "conversations": SHARE_GPT}] * 2),
    "bare.json": json.dumps([TURNS] * 2),
    "wrapped.json": json.dumps({"data": [{"conversation": TURNS}] * 2}),
    "pandas.json": pd.DataFrame({"messages": [TURNS] * 2}).to_json(),
    "hub.parquet": parquet(*[{"prompt": "Hi", "messages": TURNS}] * 2),
}


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_a_conversation_is_one_document_with_its_roles(folder, name):
    assert read(folder, name, CONVERSATIONS[name]) == ["user: Hi\n\nassistant: Hello"] * 2


def test_a_file_of_one_conversation_keeps_its_calls_of_tools(folder):
    turns = [{"role": "assistant", "content": None, "tool_calls": [{"id": "a"}]}]
    assert read(folder, "a.json", lines({"messages": turns})) == ['assistant: [{"id": "a"}]']


LINKS = [{"text": "see also", "href": "a"}]


@pytest.mark.parametrize(
    ("name", "content", "field", "expected"),
    [
        ("a.jsonl", lines(*[{"article": "A b", "links": LINKS}] * 2), "article", ["A b"] * 2),
        ("a.json", lines({"article": "A longer one", "links": LINKS}), "article", ["A longer one"]),
        ("a.jsonl", lines(*[{"story": "A b" * 9, "items": LINKS}] * 2), "story", ["A b" * 9] * 2),
        ("a.jsonl", lines(*[{"story": "日本語", "links": LINKS}] * 2), "story", ["日本語"] * 2),
        ("a.json", lines({"stories": [{"story": "A"}]}), "story", ["A"]),
        ("a.json", pd.DataFrame({"id": [7, 8], "story": [*"AB"]}).to_json(), "story", ["A", "B"]),
        ("a.jsonl", lines({"turns": TURNS[:1]}), "turns", ["user: Hi"]),
        ("a.csv", "id,Full Story\n1,A\n", "Full Story", ["A"]),
        ("a.csv", "messages\n[{}]\n", "messages", ["[{}]"]),
        ("a.csv", "body,content\nA,B\n", "body", ["A"]),
        ("a.parquet", parquet({"id": 1, "story": "A"}), "story", ["A"]),
    ],
    ids=range(11),
)
def test_a_record_is_refused_with_its_fields_and_the_option_that_reads_it(
    folder, name, content, field, expected
):
    with pytest.raises(SpeedrunError, match=f"{name}.*'{field}'.*--text-column"):
        read(folder, name, content)
    assert read(folder, name, content, field) == expected


FRAME = pd.DataFrame(
    {"output": ["B", "E"], "n": [1.5e-9, 12345], "input": [None, "D"], "ask": ["A", "C"]}
)


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table", "lists"])
@given(st.integers(4, 40))
def test_each_of_pandas_layouts_is_read_and_columns_are_joined(folder, orient, chunk_bytes):
    content = lines(FRAME.to_dict("list")) if orient == "lists" else FRAME.to_json(orient=orient)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CHUNK_BYTES", chunk_bytes)
        assert read(folder, "a.json", content, "ask", "input", "output") == [
            "A\n\nB",
            "C\n\nD\n\nE",
        ]


MANY = [f"No. {n}" for n in range(400)]
RECORDS = [{"text": each} for each in MANY]


@pytest.mark.parametrize(
    "table",
    [
        {"about": "My set", "tags": ["a"], "stories": RECORDS, "count": 400},
        {"messages": RECORDS},
        {"texts": MANY},
        {"text": dict(enumerate(MANY))},
        dict(enumerate(MANY)),
        {f"id{n}": record for n, record in enumerate(RECORDS)},
    ],
    ids=range(6),
)
def test_a_table_in_one_object_is_never_held_whole(folder, monkeypatch, table):
    monkeypatch.setattr(limits, "RECORD_CHARS", 200)
    monkeypatch.setattr(text, "CHUNK_BYTES", 64)
    assert read(folder, "a.json", json.dumps(table)) == MANY


@pytest.mark.parametrize("other", [{"1": "D", "0": "B"}, {"0": "B"}])
def test_columns_that_do_not_line_up_are_refused(folder, other):
    with pytest.raises(SpeedrunError, match="do not have the same rows"):
        read(folder, "a.json", lines({"a": {"0": "A", "1": "C"}, "b": other}), "a", "b")


@pytest.mark.parametrize("records", [MANY, RECORDS], ids=["strings", "records"])
def test_pages_of_records_are_read_whatever_their_status_says(folder, records):
    page = {"status": "All OK", "results": records}
    assert read(folder, "a.jsonl", lines(page, page)) == MANY * 2


def test_records_under_two_keys_are_refused(folder):
    with pytest.raises(SpeedrunError, match="both 'train' and 'test'"):
        read(folder, "a.json", lines({"train": RECORDS, "test": RECORDS}))


def test_the_fields_are_told_and_change_the_version(tmp_path):
    path, root = save(tmp_path, {"a.csv": "Ask,Text\nA,B\n"}) / "a.csv", tmp_path / "root"
    plain, joined = prepared(path, root), prepared(path, root, text_column="ask, text")
    assert (plain.contents.fields, joined.contents.fields) == (("Text",), ("Ask", "Text"))
    assert plain.version != joined.version
    assert "Read 1 document from the fields 'Ask', 'Text'." in str(joined.contents)


@pytest.mark.parametrize(
    ("encoding", "words"),
    [("cp1252", "£5, “café”"), ("Shift-JIS", "東京"), ("utf-16-le", "Abc"), ("utf-32", "Café")],
)
@pytest.mark.parametrize("form", ["b.txt {}", "b.csv text\n{!s:.2}", 'b.jsonl {{"text": "{}"}}'])
def test_a_legacy_file_is_read_by_the_option_that_its_refusal_names(
    tmp_path, encoding, words, form
):
    name, content = form.format(words).split(" ", 1)
    files = {"a.txt": DOCUMENTS[3], name: content.encode(encoding), "c.txt": "é".encode("utf-16")}
    folder, root = save(tmp_path / "texts", files), tmp_path / "root"
    with pytest.raises(SpeedrunError, match=f"{name}, line.*--encoding"):
        prepared(folder, root)
    expected = [DOCUMENTS[3], words[:2] if name == "b.csv" else words, "é"]
    assert tokens_in(prepared(folder, root, encoding=encoding), root) == expected_tokens(expected)


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("ansi!", "Unknown encoding"), ("zip", "Unknown encoding"), ("cp1252", "0x81 is not CP1252")],
)
def test_a_wrong_encoding_is_refused(tmp_path, encoding, message):
    with pytest.raises(SpeedrunError, match=message):
        prepared(save(tmp_path, {"a.txt": b"\x81"}) / "a.txt", tmp_path / "root", encoding=encoding)
