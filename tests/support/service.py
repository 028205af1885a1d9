"""A real `tokenblend serve`, and the calls that Prefect's UI makes to it."""

import contextlib
import datetime
import json
import os
import re
from pathlib import Path

import httpx
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from support import COMMAND
from support.processes import Background, until

SOCKETS = [
    "/events/in",
    "/events/out",
    "/logs/out",
    "/task_runs/subscriptions/scheduled",
    "/work_pools/x/workers/connect",
]
_FINAL = {"COMPLETED", "FAILED", "CANCELLED", "CRASHED"}


@contextlib.contextmanager
def serving(home, *blends, **variables):
    environment = {"PREFECT_HOME": str(home), **variables}
    with Background([*COMMAND, "serve", *blends, "--port", 0], Path(blends[0]).parent, environment) as process:
        until(lambda: "Serving:" in process.out or process.poll() is not None)
        assert process.poll() is None
        url = re.search(r"http://127\.0\.0\.1:\d+", process.out)[0]
        # A new connection each time: the server closes idle ones.
        limits = httpx.Limits(max_keepalive_connections=0)
        password = Path(re.search(r"cat (\S+)", process.out)[1]).read_text().strip()
        auth = tuple(password.split(":"))
        with httpx.Client(base_url=f"{url}/api", auth=auth, timeout=60, limits=limits, trust_env=False) as client:
            yield Service(process, url, home, client, password)


def ask(api_url, what, **body):
    auth = os.environ.get("PREFECT_API_AUTH_STRING", "").partition(":")[::2]
    answer = httpx.post(f"{api_url}/{what}/filter", json=body, auth=auth, timeout=60, trust_env=False)
    return answer.raise_for_status().json()


def history(api_url, blend):
    """For each run of a blend, oldest first: its state, and those of its tasks."""
    runs = ask(api_url, "flow_runs", flow_runs={"name": {"like_": blend}}, sort="START_TIME_ASC")
    tasks = (ask(api_url, "task_runs", flow_runs={"id": {"any_": [run["id"]]}}) for run in runs)
    return [
        (run["state_name"], {task["name"]: task["state_name"] for task in own})
        for run, own in zip(runs, tasks, strict=True)
    ]


def open_routes(url, description):
    """Those in a server's OpenAPI description that do not refuse a request without a password."""
    routes = [(method.upper(), path) for path, methods in description["paths"].items() for method in methods]
    assert len(routes) > 100
    with httpx.Client(base_url=f"{url}/api", trust_env=False, timeout=60) as stranger:
        return sorted(
            f"{method} {path}"
            for method, path in routes
            if stranger.request(method, re.sub("{.*?}", "x", path)).status_code != 401
        )


def open_sockets(url, password):
    """The websockets that let a client in. Without a password, it also tries to skip the greeting."""

    def lets_in(path, subprotocols):
        try:
            address = f"{url.replace('http', 'ws', 1)}/api{path}"
            with connect(address, subprotocols=subprotocols, proxy=None, open_timeout=60) as socket:
                socket.send(json.dumps({"type": "auth", "token": password}))
                return not subprotocols or json.loads(socket.recv(60))["type"] == "auth_success"
        except WebSocketException:
            return False

    return [path for path in SOCKETS if lets_in(path, ["prefect"]) or lets_in(path, None)]


class Service:
    def __init__(self, process, url, home, client, password):
        self.process, self.url, self._client, self.password = process, url, client, password
        self.same_machine = {"PREFECT_HOME": str(home)}
        self.remote = {"PREFECT_API_URL": f"{url}/api", "PREFECT_API_AUTH_STRING": password}

    def get(self, path):
        return self._call("GET", path)

    def post(self, path, **body):
        return self._call("POST", path, json=body)

    def _call(self, method, path, **body):
        """Like the UI, and unlike Prefect's client, it does not try again."""
        return self._client.request(method, path, **body).raise_for_status().json()

    def deployment(self, name):
        return self.get(f"/deployments/name/tokenblend/{name}")

    def slots_in_use(self, name):
        return self.deployment(name)["global_concurrency_limit"]["active_slots"]

    def start(self, name, run_name=None, **parameters):
        path = f"/deployments/{self.deployment(name)['id']}/create_flow_run"
        named = {"name": run_name} if run_name else {}
        return self.post(path, parameters=parameters, state={"type": "SCHEDULED"}, **named)["id"]

    def retry(self, run):
        state = {"type": "SCHEDULED", "name": "AwaitingRetry", "message": "Retry from the UI"}
        self.post(f"/flow_runs/{run}/set_state", state=state, force=True)

    def cancel(self, run):
        self.post(f"/flow_runs/{run}/set_state", state={"type": "CANCELLING"})

    def runs(self, blend):
        """Those that have begun, oldest first."""
        runs = self.post("/flow_runs/filter", flow_runs={"start_time": {"is_null_": False}}, sort="START_TIME_ASC")
        return [run for run in runs if Path(run["parameters"]["blend"]).stem == blend]

    def ticks(self, name):
        """The runs of a deployment's schedule that are due, oldest first."""
        due = {"expected_start_time": {"before_": datetime.datetime.now(datetime.UTC).isoformat()}}
        filters = {"deployments": {"name": {"any_": [name]}}, "flow_runs": due}
        runs = self.post("/flow_runs/filter", **filters, sort="EXPECTED_START_TIME_ASC")
        return [run for run in runs if run["auto_scheduled"]]

    def stop_schedule(self, name):
        deployment = self.deployment(name)
        path = f"/deployments/{deployment['id']}/schedules/{deployment['schedules'][0]['id']}"
        self._client.patch(path, json={"active": False}).raise_for_status()

    def state(self, run):
        return self.get(f"/flow_runs/{run}")["state"]

    def ended(self, run):
        return until(lambda: (state := self.state(run))["type"] in _FINAL and state, seconds=300)

    def tasks(self, run, count):
        """The state of each task's latest run, once `count` runs have ended."""

        def ended():
            found = self.post("/task_runs/filter", flow_runs={"id": {"any_": [run]}}, sort="EXPECTED_START_TIME_ASC")
            return sum(task["state_type"] in _FINAL for task in found) >= count and found

        return {task["name"]: task["state_name"] for task in until(ended)}

    def summary(self, run):
        """The run's one artifact."""
        [artifact] = until(lambda: self.post("/artifacts/filter", flow_runs={"id": {"any_": [run]}}))
        return artifact

    def table(self, run):
        lines = [line[2:-2].split(" | ") for line in self.summary(run)["data"].splitlines() if line.startswith("| ")]
        return {row[0].strip("`"): dict(zip(lines[0], row, strict=True)) for row in lines[2:]}

    def log(self, run, level=0):
        """The flow's own lines, without those of its tasks."""
        wanted = {"flow_run_id": {"any_": [run]}, "level": {"ge_": level}}
        return [line["message"] for line in self.post("/logs/filter", logs=wanted) if not line["task_run_id"]]

    def events(self, name, blend=None, run=None, resource=None):
        resource = resource or (f"prefect.flow-run.{run}" if run else f"tokenblend.blend.{blend}")
        wanted = {"event": {"name": [name]}, "resource": {"id": [resource]}}
        return [event["payload"] for event in self.post("/events/filter", filter=wanted)["events"]]
