"""No secret of a URL is written or shown, however the URL is spelled."""

import gzip
import io
import logging
import zipfile
from urllib.parse import unquote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import expected_ids, jsonl, loopback, read_prefix, run_steps, texts
from tokenblend.cli.main import main
from tokenblend.errors import TokenblendError, explain, redact

web, only_loopback = loopback.web, loopback.only_loopback

SECRET = "hunter2"
ENDINGS = [
    f"?name=o'brien&token={SECRET}",
    f'?name="x"&token={SECRET}',
    f"?name=two words, or more&token={SECRET}",
    f"?token=open {SECRET}",
    f"?filter[a]=(1)&token={SECRET}.v2/{SECRET}.x",
    f"?mail=a@b.org&token={SECRET}",
    f"?{SECRET}",
    f"#access_token={SECRET}",
    f"?a=1#{SECRET}",
]
USERS = [f"me:{SECRET}", SECRET, f"me:a'b\"({SECRET})", f"me@lab.org:a@{SECRET}", f"me:a {SECRET}"]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        *((f"https://host/a.jsonl{ending}", "https://host/a.jsonl?***") for ending in ENDINGS),
        *((f"https://{user}@host:8443/a", "https://***@host:8443/a") for user in USERS),
        (f"https://host/a?next=https://c/d::e&token={SECRET}", "https://host/a?***"),
        (f"HTTP://[::1]:80/my file.jsonl?token={SECRET}", "HTTP://[::1]:80/my file.jsonl?***"),
        (f"https://me:a#b?{SECRET}@host/a?b=c", "https://***@host/a?***"),
        (f"https://host:port/a?mail=a@b&token={SECRET}", "https://host:port/a?***"),
        (f"s3://key:a/b+{SECRET}@bucket/part-?.jsonl", "s3://***@bucket/part-?.jsonl"),
        (f"az://container/a.jsonl?sv=1&sig={SECRET}", "az://container/a.jsonl?***"),
        (f"simplecache::https://host/a?x='&token={SECRET}", "simplecache::https://host/a?***"),
        (f"zip://a-?.jsonl::https://me:{SECRET}@host/a.zip?{SECRET}", "zip://a-?.jsonl::https://***@host/a.zip?***"),
        (f"zip://a.jsonl::sftp://me:{SECRET}@host/a.zip", "zip://a.jsonl::sftp://***@host/a.zip"),
    ],
)
def test_a_url_is_redacted_alone_and_in_a_message(url, shown):
    assert redact(url) == redact(shown) == shown
    for message in ("Cannot read {}. Check it.", "403, url='{}'", "Gone: {}\nTry again.", "From {0}, to {0}"):
        assert str(explain(TokenblendError(message.format(url)))) == message.format(shown)
    assert redact(f"{shown} is gone. Is it?") == f"{shown} is gone. Is it?"


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/part-?/day=1/a#b[0-9].jsonl",
        "abfs://container@account.dfs.core.windows.net/a",
        "hf://datasets/org/name@main/a.jsonl",
        "https://host:8443/@team/a b.jsonl",
        "/data/what?x=1#2.jsonl",
        "Cannot reach http://host:80. Did you mean `b`? Ask me@lab.org.",
    ],
)
def test_all_else_is_left_as_it_is(text):
    assert redact(text) == text


@given(st.text(" '\"`()[]<>.,:;/?#&=@\n\\a1"), st.text(" '\"`()[]<>.,:;/?#&=@\n\\a1"))
def test_nothing_in_a_query_ends_it(before, after):
    assert redact(f"https://host:80/a?{before}{SECRET}{after}") == "https://host:80/a?***"


def _leaks(*folders):
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    contents = {
        file: gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes() for file in files
    }
    return [file for file, content in contents.items() if SECRET.encode() in bytes(file) + content]


def _urls(web):
    with_users = [f"{web.url}/a.jsonl".replace("://", f"://{user}@") for user in USERS]
    return [*(f"{web.url}/a.jsonl{ending}" for ending in ENDINGS), *with_users]


def test_secrets_reach_the_server_and_no_byte_that_is_written(project, web, capsys, caplog):
    caplog.set_level(logging.DEBUG, "tokenblend")
    urls = _urls(web)
    sources = [{"name": f"s{number}", "path": url} for number, url in enumerate(urls[1:])]
    web.files["/a.jsonl"] = jsonl(texts(400)) + b"a bad line\n"
    web.files["/evals.jsonl"], web.files["/ids.txt"] = jsonl(texts(1)), b"0123456789abcdef\n"
    keys = {"decontaminate": [{"path": f"{web.url}/evals.jsonl{ENDINGS[0]}"}], "max_bad_fraction": 0.5}
    blend = project.blend(urls[0], *sources, **keys, target_tokens="20k", store=str(project.store))
    with open(blend, "rb") as file:
        web.files["/mix.yaml"] = file.read()
    web.fail("GET /a.jsonl", 503)
    result = run_steps(blend_url := f"{web.url}/mix.yaml{ENDINGS[4]}", output_dir=str(project.out))
    assert [result.error, *(source.error for source in result.sources)] == [None] * (len(urls) + 1)
    assert any(f"name=o'brien&token={SECRET}" in unquote_plus(call.line) for call in web.calls)
    out, copy = str(project.out), project.root / "copy"
    for command in (["copy", out, str(copy)], ["inspect", out], ["verify", out], ["args", out], ["diff", out, out]):
        assert main([*command, "--json"]) == 0
    assert main(["plan", blend_url, "--output-dir", out, "--json"]) == 0
    assert main(["trace", out, "--source", "a", "--document", "0", "--json"]) == 0
    assert "Trying again" in caplog.text
    assert SECRET not in repr(result) + "".join(capsys.readouterr()) + caplog.text
    written = {file.name for file in copy.rglob("*")}
    assert {"manifest.json", "config.yaml", "report.html", "inputs.jsonl.gz", "bad_records.jsonl"} <= written
    assert list(project.store.glob("origins/*"))
    assert _leaks(project.out, project.store, copy) == []


@pytest.mark.parametrize(("where", "fault"), [("", 403), ("", 404), ("GET", 404), ("GET", 500), ("^$", 0)])
def test_secrets_are_in_no_error(project, web, caplog, where, fault):
    caplog.set_level(logging.DEBUG, "tokenblend")
    web.files["/a.jsonl"] = b"a bad line\n"
    web.fail(where, fault, loopback.ALWAYS)
    urls = [*_urls(web), f"simplecache::{web.url}/a.jsonl{ENDINGS[0]}", f"{web.url}x/a.jsonl{ENDINGS[2]}"]
    result = project.attempt(*({"name": f"s{number}", "path": url} for number, url in enumerate(urls)))
    assert [source.error for source in result.sources if "a.jsonl" not in source.error] == []
    assert SECRET not in repr(result) + caplog.text
    assert _leaks(project.store) == []


@pytest.mark.parametrize("content", [None, b"[1]", b"sources: [", b"tokenizer: 1", b"extends: mix.yaml"])
@pytest.mark.parametrize("ending", [*ENDINGS[:5], f"?token=a, {SECRET}"])
def test_the_secret_of_a_blend_files_url_is_in_no_error(web, capsys, content, ending):
    web.files["/mix.yaml"] = content
    assert main(["plan", f"{web.url}/mix.yaml{ending}", "--verbose"]) == 2
    said = capsys.readouterr().err
    assert "mix.yaml" in said and SECRET not in said


def test_a_chained_url_is_read_and_its_secrets_are_written_nowhere(project, web):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
        writer.writestr("a.jsonl", jsonl(texts(9)))
    web.files["/a.zip"] = archive.getvalue()
    result = project.run(f"zip://a.jsonl::{web.url}/a.zip{ENDINGS[0]}".replace("http://", f"http://me:{SECRET}@"))
    assert read_prefix(result.sources[0].train[0]) == expected_ids(texts(9))
    assert SECRET not in repr(result) and _leaks(project.out, project.store) == []
