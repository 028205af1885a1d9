"""Files as they are really saved, and bad records."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import tracemalloc
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import jsonl, texts, texts_of
from tokenblend.sources.readers.streams import zstd

DOCUMENTS = [*texts(150), 'quotes "inside", commas; tabs\tand | bars', "  spaces around  ", "long " * 3000, "1e5"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(DOCUMENTS)]


def delimited(delimiter=",", rows=ROWS):
    writer = csv.DictWriter(out := io.StringIO(), list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def table_bytes(write, rows=ROWS):
    write(pa.Table.from_pylist(rows), sink := io.BytesIO())
    return sink.getvalue()


def arrow(new):
    def write(table, sink):
        with new(sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=40)

    return table_bytes(write)


def long_window_zstd(content):
    """As `zstd --long=31` writes from a pipe: the frame asks for a window of 2 GiB."""
    compressor = zstd.ZstdCompressor()
    frame = compressor.compress(content) + compressor.flush()
    return frame[:5] + bytes([(31 - 10) << 3]) + frame[6:]


def tar(content):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo("a.txt")).size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return sink.getvalue()


def zipped(content):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", content)
    return sink.getvalue()


FILES = {
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\4\0\0\0size" + zstd.compress(jsonl(ROWS)),
    "long.jsonl.zst": long_window_zstd(jsonl(ROWS)),
    "two-streams.jsonl.bz2": bz2.compress(jsonl(ROWS[:70])) + bz2.compress(jsonl(ROWS[70:])),
    "utf32-no-bom.jsonl": jsonl(ROWS).decode().encode("utf-32-be"),
    "a.jsonl": jsonl(ROWS),
    "a.jsonl.gz": gzip.compress(jsonl(ROWS)),
    "a.jsonl.zst": zstd.compress(jsonl(ROWS)),
    "a.jsonl.xz": lzma.compress(jsonl(ROWS)),
    "a.jsonl.bz2": bz2.compress(jsonl(ROWS)),
    "A.JSONL.GZ": gzip.compress(jsonl(ROWS)),
    "really-gzip.jsonl": gzip.compress(jsonl(ROWS)),
    "really-plain.jsonl.gz": jsonl(ROWS),
    "really-jsonl.txt": jsonl(ROWS),
    "really-parquet.json": table_bytes(pq.write_table),
    "part-00000": jsonl(ROWS),
    "no-final-newline.jsonl": jsonl(ROWS)[:-1],
    "carriage-returns.jsonl": jsonl(ROWS).replace(b"\n", b"\r"),
    "joined-with-boms.jsonl": b"".join(b"\xef\xbb\xbf" + jsonl(half) for half in (ROWS[:70], ROWS[70:])),
    "utf16-no-bom.jsonl": jsonl(ROWS).decode().encode("utf-16-le"),
    "array.json": json.dumps(ROWS).encode(),
    "indented.json.gz": gzip.compress(json.dumps(ROWS, indent=2).encode("utf-8-sig")),
    "from-jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "a.parquet": table_bytes(lambda table, sink: pq.write_table(table, sink, row_group_size=7)),
    "binary.parquet": table_bytes(pq.write_table, [{"text": text.encode()} for text in DOCUMENTS]),
    "file.arrow": arrow(pa.ipc.new_file),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "a.csv": delimited().encode(),
    "a.tsv": delimited("\t").encode(),
    "excel.csv": ("sep=;\nMy export\n\n" + delimited(";").replace("id;text", "ID;Text ") + ";\n")
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "unicode-text.csv": delimited("\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_documents(project, small_chunks, name):
    source = project.source(project.write(f"my données [v2]/{name}", FILES[name]))
    assert (texts_of(source), source.dropped) == (DOCUMENTS, {"empty": 1} if name == "excel.csv" else {})


@pytest.mark.parametrize("format", [None, "jsonl", "json"])
def test_mustard_at_byte_256_is_no_tar_archive(project, format):
    documents = ["x" * 246 + "mustard  seeds"]
    assert jsonl(documents)[257:262] == b"ustar"
    path = project.write("a.jsonl", documents)
    assert texts_of(project.source({"path": path, **({"format": format} if format else {})})) == documents


@pytest.mark.parametrize("stated", [False, True])
def test_text_that_starts_like_a_binary_file_is_text(project, stated):
    starts = ["PAR1", "ARROW1", "BZh9", "PK", "PK\3\4", "MMIDIDX", "version https://git-lfs.github.com/spec/v1", "ý7"]
    for number, start in enumerate(starts):
        project.write(f"csv/{number}.csv", f"{start},text\n1,row {number}\n".encode("cp1252"))
        project.write(f"text/{number}.txt", f"{start} is a signature".encode("cp1252"))
    sources = [{"path": kind, **({"format": kind} if stated else {})} for kind in ("csv", "text")]
    tables, notes = project.run(*sources, encoding="cp1252").sources
    assert texts_of(tables) == [f"row {number}" for number in range(len(starts))]
    assert texts_of(notes) == [f"{start} is a signature" for start in starts]


@pytest.mark.parametrize(
    ("content", "what"),
    [
        (tar(b"words"), "a tar archive"),
        (gzip.compress(tar(b"words")), "a tar archive"),
        (zipped(b"words"), "a zip archive"),
        (gzip.compress(gzip.compress(b"words")), "compressed twice"),
        (FILES["a.parquet"], "a parquet file, but `format` says text"),
    ],
    ids=["tar", "tar.gz", "zip", "twice", "parquet"],
)
def test_a_binary_file_is_neither_trained_on_as_text_nor_read_against_its_format(project, content, what):
    assert f"a.txt is {what}" in project.error({"path": project.write("a.txt", content), "format": "text"})


@pytest.mark.parametrize("format", ["json", "jsonl"])
def test_json_and_jsonl_each_take_both_layouts(project, format):
    names = ["a.jsonl", "array.json", "from-jq.json", "carriage-returns.jsonl"]
    paths = [project.write(name, FILES[name]) for name in names]
    assert texts_of(project.source({"path": paths, "format": format})) == DOCUMENTS * len(names)


def test_a_stated_format_decides_what_an_odd_start_means(project):
    path = project.write("a.jsonl", b'[{"text": oops\n' + jsonl(texts(3)))
    source = project.source({"path": path, "format": "jsonl"}, max_bad_fraction=0.5)
    assert (texts_of(source), source.dropped) == (texts(3), {"bad": 1})
    path = project.write("a.json", b'{"ids": [\n1, 2], "text": "one"}')
    assert texts_of(project.source({"path": path, "format": "json"})) == ["one"]


def test_a_carriage_return_inside_a_file_with_lf_ends_is_kept(project):
    assert texts_of(project.source(project.write("a.csv", b'text\n"a\r\nb\rc"\n'))) == ["a\r\nb\rc"]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst", "a.jsonl.xz", "a.jsonl.bz2"])
def test_damaged_compressed_data_always_fails(project, name):
    content = FILES[name][:20] + b"\xff" * 40 + FILES[name][60:]
    assert f"{name} is damaged" in project.error(project.write(name, content), max_bad_fraction=1)


def test_file_names_that_are_not_utf_8(project):
    project.write("data/caf\udce9.jsonl", jsonl(texts(3)) + b"oops\n")
    project.write("data/README-\udce9.md", b"notes")
    for status in ("complete", "cached"):
        source = project.source("data", max_bad_fraction=0.5)
        assert (source.status, texts_of(source)) == (status, texts(3))
    assert json.loads((project.out / "bad_records.jsonl").read_text())["file"] == r"caf\udce9.jsonl"


CUT = [
    "a.jsonl",
    "a.jsonl.gz",
    "a.jsonl.zst",
    "a.jsonl.xz",
    "a.jsonl.bz2",
    "array.json",
    "a.parquet",
    "file.arrow",
    "stream.arrow",
]


@pytest.mark.parametrize("name", CUT)
@pytest.mark.parametrize("kept", [0.5, 0.999])
def test_a_cut_off_file_always_fails(project, name, kept):
    error = project.error(project.write(name, FILES[name][: int(len(FILES[name]) * kept) - 2]), max_bad_fraction=1)
    assert name in error and "cut off" in error


def test_a_csv_cut_off_inside_quotes_fails(project):
    assert "line 3: the row is cut off" in project.error(
        project.write("a.csv", b'text\nfine\n"half a'), max_bad_fraction=1
    )


@pytest.mark.parametrize(
    ("unit", "documents"),
    [("file", ["one\ntwo\n\n\nthree\n"]), ("paragraph", ["one\ntwo", "three"]), ("line", ["one", "two", "three"])],
)
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_plain_text(project, unit, documents, newline):
    path = project.write("a.txt", b"one\ntwo\n\n\nthree\n".replace(b"\n", newline))
    assert texts_of(project.source(path, text_unit=unit)) == documents


@pytest.mark.parametrize("content", [b'n, text\n1, plain\n2, "a, b\nc"\n', b'n,text\r1,plain\r2,"a, b\nc"\r'])
def test_a_csv_with_spaces_after_its_commas_or_old_mac_line_ends(project, content):
    assert texts_of(project.source(project.write("a.csv", content))) == ["plain", "a, b\nc"]


def test_another_encoding_is_refused_until_it_is_named(project):
    path = project.write("a.csv", "text\ncafé\n".encode("cp1252"))
    assert "a.csv, line 2: not valid UTF-8; if the file has another encoding, set `encoding`" in project.error(path)
    assert texts_of(project.source(path, encoding="cp1252")) == ["café"]


@pytest.mark.parametrize("save", [jsonl, lambda rows: table_bytes(pq.write_table, rows)])
def test_nested_fields(project, save):
    path = project.write("a.data", save([{"a": {"b": "inner"}, "c.d": "dotted"}]))
    assert texts_of(project.source(path, content_field="a.b")) == ["inner"]
    assert texts_of(project.source(path, content_field="c.d")) == ["dotted"]
    assert "such as `a.b`" in project.error(path, content_field="a")


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.parquet", "file.arrow", "a.csv"])
def test_a_missing_field_lists_those_that_are_there(project, name):
    error = project.error(project.write(name, FILES[name]), content_field="body").replace("'", "")
    assert "`body`" in error and "id, text" in error and "content_field" in error


def test_stray_files_in_a_folder_are_left_out(project):
    project.write("data/part-0.jsonl", ["kept"])
    for stray in (
        "_SUCCESS",
        "README.md",
        ".DS_Store",
        ".part-0.jsonl.crc",
        "._part-0.jsonl",
        ".git/config",
        "notes.txt",
    ):
        project.write(f"data/{stray}", b"stray")
    for path in ("data", "data/*", "data/**"):
        result = project.run(path)
        assert texts_of(result.sources[0]) == ["kept"]
        assert [warning for warning in result.warnings if "Skipped" in warning] == [
            "data: Skipped 1 file that did not look like data: notes.txt."
        ]


def test_a_file_of_unknown_type_or_a_broken_link_is_not_skipped_silently(project):
    project.write("data/a.jsonl", ["kept"])
    (project.root / "data/b.jsonl").symlink_to("nowhere")
    assert "b.jsonl is a broken link" in project.error("data")
    (project.root / "data/b.jsonl").unlink()
    project.write("data/c.dat", b"\1\2\3 what")
    assert "Cannot tell what kind of file" in project.error("data")


def test_the_blends_own_output_is_never_its_input(project):
    project.write("a.jsonl", ["kept"])
    assert [texts_of(project.source("**/*.json*")) for _ in range(2)] == [["kept"], ["kept"]]


def test_a_missing_or_empty_source_fails_alone(project):
    result = project.attempt("missing.jsonl", project.write("empty.jsonl", b""), project.write("fine.jsonl", ["a"]))
    assert [source.status for source in result.sources] == ["failed", "failed", "complete"]
    assert "There is no data file at" in result.sources[0].error and "no tokens" in result.sources[1].error
    assert not (project.out / "data_blend.txt").exists()


@pytest.mark.parametrize("save", [bytes, gzip.compress])
@pytest.mark.parametrize("target", [None, 9000])
def test_bad_records_are_listed_with_their_true_line(project, small_chunks, save, target):
    bad = [b"{broken", b"[1]", b'{"text": 5}', b'{"body": "x"}', b'{"text": ["a"]}', b"\0\0\0"]
    lines = [
        bad[n // 7 % 6] if n % 7 == 6 else b"" if n % 11 == 3 else jsonl([text])[:-1]
        for n, text in enumerate(texts(1500))
    ]
    path = project.write("a.jsonl", save(b"\n".join(lines) + b"\n"))
    source = project.source(path, target_tokens=target, max_bad_fraction=0.2)
    listed = [json.loads(line)["line"] for line in (project.out / "bad_records.jsonl").read_text().splitlines()]
    assert len(listed) == source.dropped["bad"] > 20
    assert all(lines[line - 1] in bad for line in listed)
    assert (len(listed) == 1500 // 7) == (target is None)


def test_the_tolerance_is_a_tenth_of_a_percent(project):
    assert project.source(project.write("a.jsonl", jsonl(texts(999, words=3)) + b"oops\n")).dropped == {"bad": 1}
    assert "line 999" in project.error(project.write("b.jsonl", jsonl(texts(998, words=3)) + b"oops\n"))


@pytest.mark.parametrize("opener", [open, zstd.open])
def test_a_record_past_the_limit_is_bad_and_never_held_whole(project, opener):
    with opener(path := project.root / "a.jsonl", "wb") as file:
        file.writelines([jsonl(["before"]), *[bytes(10**6)] * 239, b"\n", jsonl(["after"])])
    project.blend(path)
    tracemalloc.start()
    source = project.source(path, max_bad_fraction=0.5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    path.unlink()
    assert (texts_of(source), source.dropped) == (["before", "after"], {"bad": 1})
    assert (
        '"line": 2, "reason": "the record is over the limit of 64 MiB"'
        in (project.out / "bad_records.jsonl").read_text()
    )
    assert peak < 120e6


def test_a_csv_row_that_holds_the_fields_name_is_not_the_header(project):
    path = project.write("a.csv", b"id,type,body\n1,image,A photo\n2,text,Hello\n3,video,A film\n")
    assert "has no column `text`" in project.error(path)


def test_a_tsv_without_quoting(project):
    path = project.write("a.tsv", b'id\ttext\n1\t"Stop," he said\n2\t"open\n')
    assert "`quoted: false`" in project.error(path)
    assert texts_of(project.source(path, quoted=False)) == ['"Stop," he said', '"open']


def test_a_nested_column_beside_an_image_and_with_a_null(project):
    rows = [{"doc": {"text": text, "image": b"\xff\xd8"}} for text in ("kept", None)]
    source = project.source(project.write("a.parquet", table_bytes(pq.write_table, rows)), content_field="doc.text")
    assert (texts_of(source), source.dropped) == (["kept"], {"empty": 1})


def test_files_that_were_probably_not_meant_are_named(project):
    project.write("data/v2/train.jsonl", ["a", "", ""])
    project.write("data/v2/test.jsonl", ["b"])
    project.write("data/v2/cache-0123456789abcdef.arrow", FILES["file.arrow"])
    (project.root / "data/latest").symlink_to("v2")
    result = project.run("data")
    assert texts_of(result.sources[0]) == ["a"]
    for warning in ("validation split: latest/test.jsonl", "Links lead to the same file", "dropped 67% of its 3"):
        assert warning in "\n".join(result.warnings)
    project.write("data/_delta_log/0.json", b"{}")
    assert "is a Delta table" in project.error("data")


def test_the_users_own_files_in_the_output_folder_are_kept(project):
    project.write("out/config.yaml", b"mine")
    data = project.write("a.jsonl", texts(60))
    assert "kept as config.yaml.before-tokenblend" in project.run(data).warnings[0]
    assert not project.run(data, seed=1).warnings
    assert (project.out / "config.yaml.before-tokenblend").read_text() == "mine"
