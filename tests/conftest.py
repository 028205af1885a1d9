import contextlib
import os
import secrets
import shutil
import signal
import tempfile

# Before anything imports a client: no call may leave this machine, except for the tokenizers.
_PREFECT_HOME = tempfile.mkdtemp(prefix="tokenblend-tests-")
for _name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_", "TOKENBLEND_", "FSSPEC_"))]:
    if _name != "AWS_CA_BUNDLE":
        del os.environ[_name]
os.environ |= {
    "PREFECT_HOME": _PREFECT_HOME,
    "TOKENBLEND_CACHE": f"{_PREFECT_HOME}/cache",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_API_AUTH_STRING": "tests:" + secrets.token_hex(16),  # for `prefect_server`
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
}

# A shell's background job ignores Ctrl-C, and so would every process that the tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

import support  # noqa: E402
from tokenblend.flows.server.embedded import EmbeddedServer  # noqa: E402
from tokenblend.limits import LIMITS  # noqa: E402

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the end-to-end tests as slow. They go first, then the longest other files, so that none runs alone."""
    for item in items:
        if item.path.parent.name == "e2e":
            item.add_marker("slow")
    longest = ("test_exactness.py", "test_real_templates.py", "test_makers_quirks.py")
    items.sort(
        key=lambda item: (
            item.path.name != "test_service.py",
            item.path.parent.name != "e2e",
            item.path.name not in longest,
        )
    )


def pytest_unconfigure():
    shutil.rmtree(_PREFECT_HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def tokenizers(tmp_path_factory):
    return support.Tokenizers(tmp_path_factory.mktemp("tokenizers"))


@pytest.fixture
def project(tmp_path, tokenizers):
    return support.Project(tmp_path, tokenizers)


@pytest.fixture(scope="session")
def prefect_server():
    """The API URL of a real server."""
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:  # the servers of single runs make their own passwords
            patch.setenv("PREFECT_SERVER_API_AUTH_STRING", os.environ["PREFECT_API_AUTH_STRING"])
            server = stack.enter_context(EmbeddedServer())
        yield server.wait_until_ready()


@pytest.fixture
def small_chunks(monkeypatch):
    """4 KiB chunks, so that a small file has many. It holds for work done in this process."""
    monkeypatch.setattr(LIMITS, "chunk_bytes", 4096)
    monkeypatch.setattr(LIMITS, "small_file_bytes", 512)
    monkeypatch.setattr(LIMITS, "one_parquet_segment_bytes", 4 * 4096)
    monkeypatch.setattr(LIMITS, "piece_tokens", 5000)
