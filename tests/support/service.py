"""A real `tokenblend serve`, and the calls that Prefect's UI makes to it."""

import contextlib
import json
import re
from pathlib import Path

import httpx

from support import COMMAND
from support.processes import Background, until

PASSWORD = "team:open-sesame"
_FINAL = {"COMPLETED", "FAILED", "CANCELLED", "CRASHED"}


@contextlib.contextmanager
def serving(home, *blends):
    environment = {"PREFECT_HOME": str(home), "PREFECT_SERVER_API_AUTH_STRING": PASSWORD}
    with Background([*COMMAND, "serve", *blends, "--port", 0], Path(blends[0]).parent, environment) as process:
        until(lambda: "Serving:" in process.out or process.poll() is not None)
        assert process.poll() is None
        url = re.search(r"http://127\.0\.0\.1:\d+", process.out)[0]
        # A new connection each time: the server closes idle ones.
        limits = httpx.Limits(max_keepalive_connections=0)
        auth = tuple(PASSWORD.split(":"))
        with httpx.Client(base_url=f"{url}/api", auth=auth, timeout=60, limits=limits, trust_env=False) as client:
            yield Service(process, url, home, client)


class Service:
    def __init__(self, process, url, home, client):
        self.process, self.url, self._client = process, url, client
        self.same_machine = {"PREFECT_HOME": str(home), "PREFECT_API_AUTH_STRING": PASSWORD}
        self.remote = {"PREFECT_API_URL": f"{url}/api", "PREFECT_API_AUTH_STRING": PASSWORD}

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
        return self.post("/flow_runs/filter", flow_runs={"name": {"like_": f"{blend} 2"}}, sort="START_TIME_ASC")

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

    def artifacts(self, run, kind):
        """Newest first."""
        filters = {"flow_runs": {"id": {"any_": [run]}}, "artifacts": {"type": {"any_": [kind]}}}
        return self.post("/artifacts/filter", **filters, sort="CREATED_DESC")

    def table(self, run):
        return {row["source"]: row for row in json.loads(self.artifacts(run, "table")[0]["data"])}

    def events(self, name, blend=None, run=None, resource=None):
        resource = resource or (f"prefect.flow-run.{run}" if run else f"tokenblend.blend.{blend}")
        wanted = {"event": {"name": [name]}, "resource": {"id": [resource]}}
        return [event["payload"] for event in self.post("/events/filter", filter=wanted)["events"]]
