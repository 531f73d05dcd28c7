import bz2
import csv
import gzip
import io
import json
import lzma
import math

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xopen import xopen

from tests.support.corpora import DOCUMENTS, expected_tokens, jsonl, prepared, tokens_in
from training_code.data.tables import limits, read_rows, text
from training_code.data.text import documents
from training_code.errors import SpeedrunError

LINES = jsonl(DOCUMENTS)
ONE_COLUMN = "\n".join('"' + document.replace('"', '""') + '"' for document in DOCUMENTS)
RECORDS = [{"id": i, "text": document} for i, document in enumerate(DOCUMENTS)]


def sheet(texts=DOCUMENTS, column="text", **dialect):
    out = io.StringIO()
    rows = [("id", column), *enumerate(texts)]
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return out.getvalue()


def parquet(columns, **options):
    out = io.BytesIO()
    pq.write_table(pa.table(columns), out, **options)
    return out.getvalue()


def feather(columns):
    out = io.BytesIO()
    pa.feather.write_feather(pa.table(columns), out, chunksize=3)
    return out.getvalue()


def zstd(content):
    out = io.BytesIO()
    with xopen(out, "wb", format="zst", threads=0) as file:
        file.write(content)
    return out.getvalue()


def save(folder, name, content):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def texts_in(path):
    return [row.values["text"] for row in read_rows(path, documents.COLUMNS)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


SAVED = {
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "lines.NDJSON": LINES,
    "no-extension": LINES,
    "mes données [1]/crème brûlée.jsonl": LINES,
    "array.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(DOCUMENTS),
    "wrapped.json": json.dumps({"version": 2, "data": RECORDS}),
    "indented-records.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n" + LINES.replace("\n", "\n\n  \n"),
    "no-final-newline.jsonl": LINES.rstrip(),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "joined-boms.jsonl": jsonl(DOCUMENTS[:2]).encode("utf-8-sig")
    + jsonl(DOCUMENTS[2:]).encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-big-endian.jsonl": ("\ufeff" + LINES).encode("utf-16-be"),
    "bom-array.json": json.dumps(RECORDS).encode("utf-8-sig"),
    "nan.jsonl": "\n".join(json.dumps(record | {"score": math.nan}) for record in RECORDS),
    "nan-array.json": json.dumps([record | {"score": math.nan} for record in RECORDS]),
    "capital.jsonl": jsonl(DOCUMENTS, "Text"),
    "content.jsonl": jsonl(DOCUMENTS, "content"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed-unannounced.jsonl": gzip.compress(LINES.encode()),
    "packed.jsonl.zst": zstd(LINES.encode()),
    "two-frames.jsonl.zst": zstd(LINES[:99].encode()) + zstd(LINES[99:].encode()),
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\4\0\0\0size" + zstd(LINES.encode()),
    "two-members.jsonl.gz": gzip.compress(LINES[:99].encode()) + gzip.compress(LINES[99:].encode()),
    "packed.jsonl.bz2": bz2.compress(LINES.encode()),
    "packed.jsonl.xz": lzma.compress(LINES.encode()),
    "commas.csv": sheet(),
    "semicolons.csv": sheet(delimiter=";", column="Content"),
    "all-quoted.csv": sheet(quoting=csv.QUOTE_ALL),
    "excel.csv": ("sep=;\n" + sheet(delimiter=";") + ";\n;\n")
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "titled.csv": "My corpus\n\n" + sheet(),
    "one-column-titled.csv": 'My corpus, 2024\n""\ntext\n' + ONE_COLUMN,
    "one-column.csv": "text\n" + ONE_COLUMN,
    "tabs.csv": sheet(delimiter="\t"),
    "spreadsheet.tsv": sheet(delimiter="\t"),
    "all-quoted.tsv": sheet(delimiter="\t", quoting=csv.QUOTE_ALL),
    "unicode.tsv.gz": gzip.compress(sheet(delimiter="\t").replace("\n", "\r\n").encode("utf-16")),
    "plain.parquet": parquet({"id": range(7), "Text": DOCUMENTS}, row_group_size=3),
    "bytes.parquet": parquet({"text": [document.encode() for document in DOCUMENTS]}),
    "plain.feather": feather({"id": range(7), "text": DOCUMENTS}),
    "parquet-without-extension": parquet({"content": DOCUMENTS}),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_tokens(tmp_path, name):
    data = prepared(save(tmp_path, name, SAVED[name]), tmp_path / "root")
    assert tokens_in(data, tmp_path / "root") == expected_tokens(DOCUMENTS)
    assert data.notes == ()


@pytest.mark.parametrize(
    "texts",
    [
        ['"Opens and never closes', "plain", 'closes it"', 'He said "hi".'],
        ['"Hello," she said.', '"Wrapped"'],
        ['"Wrapped"', 'a 5" nail'],
    ],
)
def test_bare_quotes_in_a_tsv_file_are_text(tmp_path, texts):
    content = "text\tid\n" + "".join(f"{text}\t{i}\n" for i, text in enumerate(texts))
    assert texts_in(save(tmp_path, "bare.tsv", content)) == texts


def test_excel_quotes_a_tsv_field_for_its_comma(tmp_path):
    assert texts_in(save(tmp_path, "a.tsv", 'id\ttext\n1\t"a, b"\n2\tc\n')) == ["a, b", "c"]


@pytest.mark.parametrize(
    ("name", "rows", "paraphrases"), [("train", 3668, 2474), ("dev", 408, 279)]
)
def test_mrpc_is_read_whole(real_data, name, rows, paraphrases):
    path = real_data / "mrpc" / f"{name}.tsv"
    found = [row.values for row in read_rows(path, {"label": ["quality"], "b": ["#2 String"]})]
    assert (len(found), sum(row["label"] == "1" for row in found)) == (rows, paraphrases)
    lines = path.read_text(encoding="utf-8").rstrip("\n").split("\n")[1:]
    assert [row["b"] for row in found] == [line.split("\t")[4] for line in lines]


def test_a_columns_own_name_wins(tmp_path):
    path = save(tmp_path, "a.csv", "content,text\nno,yes\n")
    rows = read_rows(path, {"text": ["content"]})
    assert [(row.number, row.values) for row in rows] == [(2, {"text": "yes"})]


BROKEN = {
    "syntax.jsonl": ('{"text": "a"}\n\n{"text": oops}\n', "line 3: this is not valid JSON"),
    "cut.jsonl": ('{"text": "a"}\n{"text": "b', "line 2: this is not valid JSON"),
    "unclosed.jsonl": ('{"text": "a"\n{"text": "b"}\n', "line 1: this is not valid JSON"),
    "cut.json": ('[{"text": "a"},\n{"text": "b"}', "line 2: the file ends inside its array"),
    "two-arrays.json": ('["a"]\n["b"]', "line 2: more follows"),
    "no-column.jsonl": ('{"text": "a"}\n{"txet": "b"}', "line 2: no column is called 'text'.*txet"),
    "rivals.jsonl": ('{"text": "a", "Text": "b"}', "line 1: both 'text' and 'Text'"),
    "repeated.jsonl": ('{"text": "a", "text": "b"}', "line 1: both"),
    "number.jsonl": ('{"text": "a"}\n{"text": 5}', "line 2: its text is 5"),
    "scalar.jsonl": ('{"text": "a"}\n5', "line 2: 5 is not a record"),
    "huge-number.jsonl": ('{"text": "a", "n": ' + "9" * 5000 + "}", "line 1: a number is too long"),
    "nested.jsonl": ('{"text": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "line 1: .*limit of 100"),
    "abyss.json": ("\n" + "[" * 100_000, "line 2: .*limit of 100"),
    "latin1.csv": ("text\nfine\ncafé\n".encode("latin-1"), "line 3: byte 0xe9 is not UTF-8"),
    "utf16-no-mark.jsonl": ('"a"'.encode("utf-16-be"), "line 1: it holds NUL bytes.*UTF-8"),
    "utf32.jsonl": ('"a"'.encode("utf-32"), "line 1: it holds NUL bytes.*UTF-8"),
    "binary.txt": (b"one\ntwo\0three", "line 2: it holds NUL bytes"),
    "no-header.csv": ("1,hello\n2,world\n", "line 1: no column is called 'text'"),
    "text-in-a-row.csv": (",kind,words\n0,text,hello\n", "line 1: no column is called 'text'"),
    "rivals.csv": ("body,content\na,b\n", "line 1: both 'body' and 'content'"),
    "wide.csv": ('id,text\n1,"a\nb"\n2,c, d\n', "line 4: it has 3 fields, and the header has 2"),
    "narrow.tsv": ("id\ttext\n1\ta\n2\n", "line 3: it has 1 field,"),
    "unclosed.csv": ('id,text\n1,a\n2,"b\n3,c\n', "line 3: a quote is never closed"),
    "stray.csv": ('id,text\n1,"a" b\n', "line 2: text follows a closing quote"),
    "cut.tsv": ('id\ttext\n1\t"a ""b"""\n2\t"c', "line 3: a quote is never closed"),
    "ambiguous.tsv": ('id\ttext\n1\ta\n2\t"Hello"\n', "line 3: a field's quotes could be"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-20], "line 1: it is damaged or cut short"),
    "cut.jsonl.zst": (
        zstd(LINES.encode())[:-5],
        "line 1: it is damaged or cut short",
    ),
    "cut.jsonl.bz2": (SAVED["packed.jsonl.bz2"][:-5], "line 1: it is damaged or cut short"),
    "cut.jsonl.xz": (SAVED["packed.jsonl.xz"][:-5], "line 1: it is damaged or cut short"),
    "bad-sum.jsonl.gz": (SAVED["packed.jsonl.gz"][:-8] + bytes(8), "line 1: it is damaged"),
    "cut.parquet": (SAVED["plain.parquet"][:-30], "not a whole parquet file"),
    "number.parquet": (parquet({"text": [7]}), "row 1: its text is 7"),
    "no-column.parquet": (parquet({"words": ["a"]}), "no column is called 'text'.*words"),
    "book.xlsx": (b"PK\3\4....", "If it is a workbook"),
    "empty.jsonl": ("", "holds no text"),
    "header-only.csv": ("id,text\n", "holds no text"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_name_line_and_cause(tmp_path, name):
    content, cause = BROKEN[name]
    with pytest.raises(SpeedrunError, match=f"{name}.*{cause}"):
        prepared(save(tmp_path, name, content), tmp_path / "root")
    assert not list(tmp_path.rglob("*.bin"))


def test_half_a_character_in_an_array_leaves_its_neighbours_alone(tmp_path):
    path = save(tmp_path, "a.json", r'["\ud83d\u0041", "\ude00"]')
    assert texts_in(path) == ["\ud83dA", "\ude00"]


def test_nesting_up_to_the_limit_is_read(tmp_path):
    content = '{"text": "a", "x": ' + "[" * 99 + "]" * 99 + "}"
    assert texts_in(save(tmp_path, "a.jsonl", content)) == ["a"]


@pytest.mark.parametrize(
    ("name", "save_texts", "place"),
    [
        ("a.jsonl", jsonl, "line 2"),
        ("a.csv", sheet, "line 3"),
        ("lines.csv", lambda texts: sheet([t.replace("xx", "x\n") for t in texts]), "line 3"),
        ("a.parquet", lambda texts: parquet({"text": texts}), "row 2"),
        ("a.txt", "\n".join, "line 1"),
    ],
)
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, name, save_texts, place):
    monkeypatch.setattr(limits, "RECORD_CHARS", 1000)
    monkeypatch.setattr(text, "CHUNK_BYTES", 64)
    assert list(documents.read(save(tmp_path, name, save_texts(["a", "x" * 900]))))
    with pytest.raises(SpeedrunError, match=f"{name}, {place}: .*limit of 1,000 characters"):
        list(documents.read(save(tmp_path, name, save_texts(["a", "x" * 5000]))))


def dictionary_bomb():
    column = pa.DictionaryArray.from_arrays(pa.array([0] * 40_000), ["word " * 20_000])
    return parquet({"text": column}, store_schema=False, dictionary_pagesize_limit=2**30)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("a.txt.gz", lambda: gzip.compress(b"word " * 2**20) * 800),
        ("a.jsonl.zst", lambda: zstd(b'{"text": "word"}\n' * 2**20) * 240),
        ("a.parquet", dictionary_bomb),
    ],
)
def test_an_archive_of_gigabytes_is_refused_before_its_first_document(tmp_path, name, make):
    with pytest.raises(SpeedrunError, match=f"{name} unpacks to more than the limit"):
        next(documents.read(save(tmp_path, name, make())))


ALPHABET = st.sampled_from([*'ab,;|\t\n"\\ {}[]é🙂\u2028', '""', "text"])
TEXTS = st.lists(st.lists(ALPHABET, max_size=8).map("".join), min_size=1, max_size=5)
WRITERS = {
    "a.jsonl": jsonl,
    "a.json": lambda texts: json.dumps([{"text": t} for t in texts], indent=1),
    "a.csv": sheet,
    "b.csv": lambda texts: sheet(texts, delimiter=";", lineterminator="\r\n"),
    "a.tsv": lambda texts: sheet(texts, delimiter="\t"),
}


@pytest.mark.parametrize("name", WRITERS)
@given(TEXTS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.integers(4, 40))
def test_what_a_library_writes_is_read_back_wherever_the_chunks_end(
    folder, name, texts, encoding, chunk_bytes
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CHUNK_BYTES", chunk_bytes)
        assert texts_in(save(folder, name, WRITERS[name](texts).encode(encoding))) == texts


@st.composite
def damaged(draw, content):
    at = draw(st.integers(0, len(content)))
    resumes = draw(st.sampled_from([at, at + 1, at + 4, len(content)]))
    return content[:at] + draw(st.binary(max_size=4)) + content[resumes:]


FUZZED = (
    *("lines.jsonl", "array.json", "utf16.jsonl", "commas.csv", "spreadsheet.tsv", "no-extension"),
    *(
        "packed.jsonl.gz",
        "packed.jsonl.zst",
        "packed.jsonl.bz2",
        "packed.jsonl.xz",
        "plain.parquet",
    ),
    *("plain.feather", "wrapped.json"),
)


@pytest.mark.parametrize("name", FUZZED)
@given(data=st.data())
def test_any_bytes_give_documents_or_a_clear_error(folder, name, data):
    whole = SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name]
    path = save(folder, name, data.draw(st.binary(max_size=60) | damaged(whole)))
    try:
        assert all(isinstance(piece.text, str) for piece in documents.read(path))
    except SpeedrunError as error:
        assert str(error).startswith(str(path))


def test_damaged_parquet_metadata_never_aborts_the_process(tmp_path):
    whole = parquet({"text": DOCUMENTS[:2]}, store_schema=False)
    refused = 0
    for at in range(len(whole) - 8 - int.from_bytes(whole[-8:-4], "little"), len(whole)):
        for byte in (0, 4, whole[at] ^ 0x20):
            path = save(tmp_path, "a.parquet", whole[:at] + bytes([byte]) + whole[at + 1 :])
            try:
                assert set(texts_in(path)) <= {*DOCUMENTS[:2], None}
            except SpeedrunError:
                refused += 1
    assert refused > 100
