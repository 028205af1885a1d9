"""The server that a `run` starts for itself, and who is given a password."""

import json
import stat
import subprocess
import sys

import httpx
import pytest

from support import COMMAND, loopback, texts
from support.processes import Background, until
from support.service import open_routes, open_sockets
from tokenblend.flows.server.discovery import Server, find_server
from tokenblend.flows.server.password import choose_password
from tokenblend.fs.folder import Folder
from tokenblend.fs.leases import lease
from tokenblend.fs.owners import unique_name

web, only_loopback = loopback.web, loopback.only_loopback


def test_a_runs_server_wants_a_password_that_only_its_user_reads(project):
    (home := project.root / "home/tokenblend").mkdir(parents=True, mode=0o755)
    command = [*COMMAND, "run", project.blend(project.write("a.jsonl", texts(9)), workers=1), "--verbose"]
    with Background(command, env={"PREFECT_HOME": str(home.parent)}) as run:
        with lease(Folder(str(project.out / ".locks")), "publish"):
            until(lambda: "Waiting for another run" in run.err or run.poll() is not None)
            [file] = home.glob("password-*")
            assert [stat.S_IMODE(path.stat().st_mode) for path in (home, file)] == [0o700, 0o600]
            url, password = f"http://127.0.0.1:{file.name.partition('-')[2]}", file.read_text().strip()
            answer = httpx.get(f"{url}/api/openapi.json", auth=tuple(password.split(":")), trust_env=False, timeout=60)
            assert open_routes(url, answer.json()) == ["GET /health", "GET /ready"]
            assert open_sockets(url, None) == [] and "/events/in" in open_sockets(url, password)
        said = run.finish() + run.err
    secret = password.partition(":")[2]
    assert len(secret) == 32 and secret not in said
    assert [file for file in project.root.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()] == []


def test_the_password_is_not_sent_to_whoever_has_the_port_of_a_serve_that_is_gone(tmp_path, monkeypatch, web):
    web.files["/api/health"] = b"true"
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    monkeypatch.setenv("PREFECT_API_URL", api_url := f"{web.url}/api")
    home = Folder(str(tmp_path / "tokenblend"))
    home.write(f"password-{web.url.rpartition(':')[2]}", b"me:secret\n")
    code = "from tokenblend.fs.owners import unique_name; print(unique_name())"
    ended = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    on_another_machine = "0" * 8 + unique_name()[8:]
    for owner, password in ((unique_name(), "me:secret"), (ended, None), (on_another_machine, None)):
        home.write("server.json", json.dumps({"api_url": api_url, "owner": owner}).encode())
        assert find_server() == Server(api_url, password)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        (".env", 'PREFECT_SERVER_API_AUTH_STRING="me:open sesame"'),
        ("prefect.toml", 'server.api.auth_string = "me:open sesame"'),
        ("profiles.toml", 'active = "a"\nprofiles.a.PREFECT_SERVER_API_AUTH_STRING = "me:open sesame"'),
    ],
)
def test_a_password_in_prefects_settings_is_used(tmp_path, monkeypatch, file, content):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFECT_HOME", str(tmp_path))
    (tmp_path / file).write_text(content)
    assert choose_password(for_ui=True) == "me:open sesame"
