"""Google Cloud Storage and Azure Blob Storage on loopback, for the real gcsfs and adlfs."""

import base64
import contextlib
import os
import re
import shutil
import sys

import fsspec
import pytest

from support import ROOT
from support.processes import Background, free_port, until

# Without these, gcsfs reports its use, asks the metadata address for credentials, and calls Google over gRPC.
_QUIET_GCS = {"GCSFS_NO_TELEMETRY": "1", "NO_GCE_CHECK": "true", "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
_SERVE_GCS = (
    "import sys, time; from gcp_storage_emulator.server import create_server; "
    "create_server('127.0.0.1', int(sys.argv[1]), in_memory=True, default_bucket='bucket').start(); "
    "print('ready', flush=True); time.sleep(3600)"
)


@contextlib.contextmanager
def gcs(folder):
    """Yield the URL of an empty bucket."""
    port = free_port()
    with Background([sys.executable, "-c", _SERVE_GCS, port], folder) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in (_QUIET_GCS | {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}"}).items():
            patch.setenv(name, value)
        patch.setenv("FSSPEC_GS_TOKEN", "anon")
        patch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        until(lambda: "ready" in server.out or server.poll() is not None, pause=0.05)
        assert server.poll() is None, server.err
        yield "gs://bucket"


@contextlib.contextmanager
def azure(folder):
    """Yield the URL of an empty container."""
    places = f"{ROOT}/.venv/azurite/node_modules/.bin{os.pathsep}{os.environ['PATH']}"
    if not (program := shutil.which("azurite-blob", path=places)):
        pytest.skip("Azurite is not installed. `make azurite` installs it, with npm.")
    key = base64.b64encode(b"a key for these tests").decode()
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", 0, "--inMemoryPersistence", "--disableTelemetry"]
    command += ["--skipApiVersionCheck", "--silent"]
    with (
        Background(command, folder, {"AZURITE_ACCOUNTS": f"lab:{key}"}) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        found = until(
            lambda: re.search(r"http://127\.0\.0\.1:\d+", server.out) or server.poll() is not None, pause=0.05
        )
        assert server.poll() is None, server.err
        for name in [name for name in os.environ if name.startswith("AZURE_")]:
            patch.delenv(name)
        # With a connection string, adlfs looks for no other credentials.
        settings = f"DefaultEndpointsProtocol=http;AccountName=lab;AccountKey={key};BlobEndpoint={found[0]}/lab"
        patch.setenv("AZURE_STORAGE_CONNECTION_STRING", settings)
        fsspec.filesystem("az").mkdir("bucket")
        yield "az://bucket"
