"""Times runs whose input, store and output are on S3, with no delay and with 30 ms before every answer."""

import copy

from bench import GPT2, TOKENBLEND, row
from measure import measure
from slow_s3 import SlowS3, longest_chain

_DELAY_SECONDS = 0.03
_SMALL_FILES, _SMALL_BYTES, _LARGE_BYTES, _SOURCES = 300, 50_000, 200_000_000, 20
_PLACES = {"output_dir": "s3://bucket/out", "store": "s3://bucket/store"}


def _put_inputs(s3, text):
    with text.open("rb") as file:
        s3.put("data/large.jsonl", b"".join(file.readlines(_LARGE_BYTES)))
        file.seek(0)
        for number in range(_SMALL_FILES):
            s3.put(f"data/small/{number % _SOURCES}/{number}.jsonl", b"".join(file.readlines(_SMALL_BYTES)))


def latency(bench):
    bench.cache_tokenizer(GPT2)
    with SlowS3().serving() as s3:
        bench = copy.copy(bench)
        bench.env = {name: value for name, value in bench.env.items() if not name.startswith(("AWS_", "FSSPEC_"))}
        bench.env |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "benchmark")
        bench.env |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), str(bench.scratch / "absent"))
        bench.env |= {"AWS_ENDPOINT_URL": s3.url, "AWS_DEFAULT_REGION": "us-east-1"}
        bench.env |= {"AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "127.0.0.1"}
        _put_inputs(s3, bench.corpus.text())

        def compare(case, command):
            """Each run starts from what the bucket holds now."""
            before = dict(s3.objects)

            def once(delay_seconds):
                s3.objects, s3.calls, s3.delay_seconds = dict(before), [], delay_seconds
                return command()

            near, far = bench.median(lambda: once(0)), bench.median(lambda: once(_DELAY_SECONDS))
            s3.objects, s3.delay_seconds = before, 0
            note = (
                f"{far.seconds / near.seconds:.2f}x, {far.seconds - near.seconds:+.1f} s against {near.seconds:.1f} s"
            )
            note += f" with no delay; {len(s3.calls):,} requests, {longest_chain(s3.calls)} one after another"
            row(f"30 ms from S3: {case}", far, note)

        def rerun():
            measured = bench.tokenblend(sources, **_PLACES)
            assert not measured.result["changed"]
            return measured

        compare(f"{_SMALL_FILES} files of 50 kB", lambda: bench.tokenblend(["s3://bucket/data/small"], **_PLACES))
        compare("one file of 200 MB", lambda: bench.tokenblend(["s3://bucket/data/large.jsonl"], **_PLACES))
        sources = [{"name": f"s{n}", "path": f"s3://bucket/data/small/{n}", "weight": 1} for n in range(_SOURCES)]
        bench.tokenblend(sources, **_PLACES)
        compare(f"{_SOURCES} sources, nothing changed", rerun)
        compare("`verify` of those", lambda: measure([*TOKENBLEND, "verify", _PLACES["output_dir"]], bench.env))
        collect = [*TOKENBLEND, "gc", "--store", _PLACES["store"], "--drop-chunks", "--delete"]
        compare("`gc --drop-chunks` of those", lambda: measure(collect, bench.env))
