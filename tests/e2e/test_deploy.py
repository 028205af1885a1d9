"""`deploy` on a server that people have set up themselves, or that refuses things."""

import http.server
import json
import os
import threading
import uuid

import httpx
import pytest

from tokenblend.cli.main import main

AUTH = tuple(os.environ["PREFECT_API_AUTH_STRING"].split(":"))


@pytest.fixture
def api(prefect_server):
    with httpx.Client(base_url=prefect_server, auth=AUTH, timeout=60, trust_env=False) as client:
        yield (
            lambda method, path, body=None: (
                (answer := client.request(method, path, json=body).raise_for_status()).content and answer.json()
            )
        )


@pytest.fixture
def front(prefect_server, monkeypatch):
    """Stands before the real server. Set `refuse` to a function of the path and the body that gives a refusal."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if refusal := server.refuse(self.path, json.loads(body or "{}")):
                status, content = refusal[0], json.dumps(refusal[1]).encode()
            else:
                url, headers = prefect_server.removesuffix("/api") + self.path, {"Content-Type": "application/json"}
                passed = client.request(self.command, url, content=body, headers=headers)
                status, content = passed.status_code, passed.content
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PATCH = do_PUT = do_DELETE = answer

        def log_message(self, *_):
            pass

    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server,
        httpx.Client(auth=AUTH, timeout=60, trust_env=False) as client,
    ):
        server.refuse = lambda path, body: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{server.server_port}/api")
        yield server
        server.shutdown()


@pytest.fixture
def deploy(tmp_path, front, capsys):
    def command(*flags, **keys):
        blend = {"tokenizer": "org/name", "output_dir": "out", "sources": [{"path": "a.jsonl"}], **keys}
        (file := tmp_path / f"{command.name}.yaml").write_text(json.dumps(blend))
        return main(["deploy", str(file), *flags]), "".join(capsys.readouterr())

    command.name = f"mix-{uuid.uuid4().hex[:8]}"
    return command


def test_an_image_can_be_named_and_all_that_people_set_is_kept(deploy, api):
    variables = {"properties": {"image": {"type": "string"}, "env": {"type": "object"}, "cpu": {}}, "type": "object"}
    template = {"job_configuration": {key: f"{{{{ {key} }}}}" for key in variables["properties"]}}
    pool = {"name": "pods", "type": "kubernetes", "base_job_template": template | {"variables": variables}}
    api("POST", "/work_pools/", pool)
    assert "name it with --image" in deploy("--pool", "pods", schedule="0 3 * * 1")[1]
    assert deploy("--image", "lab/tokenblend:1", schedule="0 3 * * 1")[0] == 0
    made = api("GET", by_name := f"/deployments/name/tokenblend/{deploy.name}")
    assert (made["job_variables"]["image"], made["global_concurrency_limit"]["limit"]) == ("lab/tokenblend:1", 1)
    assert api("GET", f"/work_pools/pods/queues/{made['work_queue_name']}")["concurrency_limit"] == 1

    by_hand = {
        "job_variables": {"image": "lab/own:2", "cpu": 8, "env": made["job_variables"]["env"] | {"HF_HOME": "/hf"}},
        "parameters": made["parameters"] | {"target_tokens": "1B"},
        "tags": [*made["tags"], "team"],
        "pull_steps": [{"prefect.deployments.steps.set_working_directory": {"directory": "/data"}}],
        "description": "Ours.",
        "paused": True,
        "work_pool_name": "pods",
        "work_queue_name": "urgent",
    }
    api("PATCH", path := f"/deployments/{made['id']}", by_hand | {"concurrency_limit": 2})
    api("PATCH", f"{path}/schedules/{made['schedules'][0]['id']}", {"active": False})
    api("POST", f"{path}/schedules", [{"schedule": {"cron": "0 0 1 * *"}}])
    for keys, own in (({"schedule": "0 4 * * 2"}, {"0 4 * * 2": False}), ({}, {})):
        status, said = deploy(**keys)
        assert status == 0 and "work pool pods" in said and "is paused" in said and "`0 0 1 * *`" in said
        assert "stays in the work queue `urgent`" in said
        now = api("GET", by_name)
        assert {key: now[key] for key in by_hand} == by_hand and now["global_concurrency_limit"]["limit"] == 2
        assert {one["schedule"]["cron"]: one["active"] for one in now["schedules"]} == own | {"0 0 1 * *": True}


def test_an_image_for_a_process_pool_is_refused(deploy):
    status, said = deploy("--pool", "plain", "--create-pool", "--image", "lab/tokenblend:1")
    assert status == 2 and "would be a process pool" in said


def test_the_watchdog_is_installed_though_the_server_knows_no_filter_by_id(deploy, front, api):
    """As Prefect 3.7 answers."""
    dump = {"exception_detail": [{"loc": ["body", "automations", "id"], "msg": "Extra inputs are not permitted"}]}
    front.refuse = lambda path, body: (
        path.endswith("/automations/filter") and "id" in body["automations"] and (422, dump)
    )
    status, said = deploy("--create-pool")
    assert status == 0 and "refused" not in said
    assert len(api("POST", "/automations/filter", {})) == 1


@pytest.mark.parametrize(
    ("place", "refusal", "status", "words"),
    [
        (
            "/automations/",
            (403, {"detail": "Limit reached."}),
            0,
            ["Deployed", "an automation (HTTP 403: Limit reached)"],
        ),
        ("/work_pools/$", (403, {"detail": "Your plan does not support it."}), 1, ["Your plan does not", "--pool"]),
        ("/flow_runs/", (401, {"detail": "Unauthorized"}), 1, ["PREFECT_API_KEY"]),
        (
            "/deployments/$",
            (422, {"exception_detail": [{"loc": ["body", "tags"], "msg": "Unknown"}], "request_body": "dump"}),
            1,
            ["(HTTP 422: tags: Unknown)", "upgrade it"],
        ),
    ],
)
def test_a_refusal_is_one_sentence(deploy, front, place, refusal, status, words):
    front.refuse = lambda path, body: place in f"{path}$" and refusal
    answer, said = deploy("--pool", deploy.name, "--create-pool")
    assert answer == status and all(one in said for one in words) and "request_body" not in said, said
