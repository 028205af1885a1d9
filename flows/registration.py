"""Puts a deployment on a server that others use too, and leaves alone all that they have set on it.

Prefect's own `apply` replaces the job variables, schedules, pull steps and triggers. These requests name only the
fields that they change, which also suits older servers, since they refuse a field that they do not know.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.responses import DeploymentResponse
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound

from tokenblend.errors import BlendFileError, TokenblendError, redact
from tokenblend.flows.blend import TRUST_TAG, prepare_blend

DEFAULT_POOL = "tokenblend"
_SCHEDULE_SLUG = "blend-file"
"""Marks the one schedule that is ours."""
_OWN_PARAMETERS = ("blend", "variants", "weights")


@dataclass
class Registered:
    pool: str
    notes: list[str] = field(default_factory=list)


@contextlib.contextmanager
def asking_to(action: str, fix: str = "") -> Iterator[None]:
    """Turn the server's refusal into a sentence."""
    try:
        yield
    except Exception as error:
        if not isinstance(refusal := getattr(error, "http_exc", error), httpx.HTTPStatusError):
            raise
        status, reason = refusal.response.status_code, _reason(refusal.response)
        if status == 422:
            fix = "If it runs an older Prefect than this machine, upgrade it."
        elif status in (401, 403):
            fix = f"{fix} On Prefect Cloud, check the plan, and the role of PREFECT_API_KEY."
        message = f"The Prefect server refused to {action} (HTTP {status}: {reason}). {fix.strip()}"
        raise TokenblendError(redact(message.strip())) from None


def _reason(response: httpx.Response) -> str:
    try:
        body = response.json()
        detail = body.get("exception_detail") or body["detail"]
        if isinstance(detail, list):
            detail = "; ".join(f"{'.'.join(map(str, one['loc'][1:]))}: {one['msg']}" for one in detail)
    except (ValueError, KeyError, TypeError, AttributeError):  # such as a proxy's page
        detail = response.reason_phrase
    return str(detail).rstrip(".")


def register(
    client: SyncPrefectClient, wanted: RunnerDeployment, pool: str | None, create_pool: bool, image: str | None
) -> Registered:
    """Create or update a deployment. Without `pool` or `image`, it keeps the one that it has."""
    there = None
    with asking_to(f"show the deployment {wanted.name}"), contextlib.suppress(ObjectNotFound):
        there = client.read_deployment_by_name(wanted.full_name)
    done = Registered(pool or (there and there.work_pool_name) or DEFAULT_POOL)
    variables = _job_variables(there.job_variables if there else {}, wanted.job_variables, image)
    pools_image = _open_pool(client, done.pool, create_pool, image)
    if pools_image is not None and not (variables.get("image") or pools_image.get("default")):
        done.notes.append(
            f"{wanted.name} has no image, and the default image of the pool `{done.pool}` lacks tokenblend. "
            "Build deploy/Dockerfile, and name it with --image."
        )
    theirs = {key: value for key, value in there.parameters.items() if key not in _OWN_PARAMETERS} if there else {}
    their_tags = [tag for tag in there.tags if tag != TRUST_TAG] if there else []
    body = wanted.model_dump(mode="json", include={"entrypoint", "parameters"})
    body |= {
        "parameters": theirs | body["parameters"],
        "parameter_openapi_schema": prepare_blend.parameters.model_dump(mode="json", exclude_unset=True),
        "job_variables": variables,
        "tags": list(dict.fromkeys([*their_tags, *wanted.tags])),
    }
    chosen_queue = there.work_queue_name if there and there.work_pool_name == done.pool else None
    if chosen_queue in (None, "default", _own_queue(wanted)):
        _make_queue(client, done.pool, _own_queue(wanted))
        body |= {"work_pool_name": done.pool, "work_queue_name": _own_queue(wanted)}
    else:
        done.notes.append(
            f"{wanted.name} stays in the work queue `{chosen_queue}`. Its runs start in order only if that has a "
            "concurrency limit of 1."
        )
    with asking_to(f"take the deployment {wanted.name}"):
        if there:
            client.request("PATCH", "/deployments/{id}", path_params={"id": there.id}, json=body)
        else:
            body |= wanted.model_dump(mode="json", include={"name", "description", "concurrency_limit"})
            body |= {"flow_id": str(client.create_flow_from_name(wanted.flow_name or "")), "pull_steps": []}
            client.request("POST", "/deployments/", json=body | {"path": None})
            there = client.read_deployment_by_name(wanted.full_name)
    with asking_to(f"schedule {wanted.name}"):
        done.notes += _set_schedule(client, there, wanted)
    if there.paused:
        done.notes.append(f"{wanted.name} is paused, and stays so. Resume it in Prefect's UI.")
    return done


def _own_queue(deployment: RunnerDeployment) -> str:
    return f"tokenblend-{deployment.name}"


def _make_queue(client: SyncPrefectClient, pool: str, name: str) -> None:
    """Make a queue that hands out one run at a time, the oldest first. A deployment's own limit keeps no order."""
    with asking_to(f"create the work queue `{name}`"):
        try:
            body = {"name": name, "concurrency_limit": 1}
            client.request(
                "POST", "/work_pools/{work_pool_name}/queues", path_params={"work_pool_name": pool}, json=body
            )
        except httpx.HTTPStatusError as error:
            if error.response.status_code != httpx.codes.CONFLICT:
                raise


def _job_variables(theirs: dict[str, Any] | None, ours: dict[str, Any], image: str | None) -> dict[str, Any]:
    variables = dict(theirs or {})
    if isinstance(environment := variables.get("env") or {}, dict):  # Kubernetes pools also take a list
        variables["env"] = ours["env"] | environment
    return variables | ({"image": image} if image else {})


def _open_pool(client: SyncPrefectClient, name: str, create: bool, image: str | None) -> dict[str, Any] | None:
    """Find or create the pool, and give the schema of its `image` variable. None means that it runs no images."""
    pool = None
    with asking_to(f"show the work pool `{name}`"), contextlib.suppress(ObjectNotFound):
        pool = client.read_work_pool(name)
    if not pool and not create:
        raise BlendFileError(f"There is no work pool `{name}`. Name another with --pool, or add --create-pool.")
    variable = pool.base_job_template.get("variables", {}).get("properties", {}).get("image") if pool else None
    if image and variable is None:
        raise BlendFileError(
            f"--image needs a work pool that runs containers, and `{name}` "
            f"{f'is a {pool.type} pool without an `image` variable' if pool else 'would be a process pool'}. "
            "Name a Docker or Kubernetes pool with --pool."
        )
    if not pool:
        from prefect.workers.process import ProcessWorker

        template = ProcessWorker.get_default_base_job_template()
        with asking_to(f"create the process pool `{name}`", "Name an existing pool with --pool."):
            client.create_work_pool(WorkPoolCreate(name=name, type="process", base_job_template=template))
    return variable


def _set_schedule(client: SyncPrefectClient, there: DeploymentResponse, wanted: RunnerDeployment) -> Iterator[str]:
    """Make our schedule that of the blend file, and name the others."""
    schedule = next((one.schedule for one in wanted.schedules or []), None)
    own = next((one for one in there.schedules if one.slug == _SCHEDULE_SLUG), None)
    ids = {"id": there.id, "schedule_id": own and own.id}
    body = {"schedule": schedule and schedule.model_dump(mode="json"), "slug": _SCHEDULE_SLUG}
    if own and schedule:
        client.request("PATCH", "/deployments/{id}/schedules/{schedule_id}", path_params=ids, json=body)
        if not own.active:
            yield f"The schedule of {wanted.name} is switched off, and stays so. Switch it on in Prefect's UI."
    elif own:
        client.delete_deployment_schedule(there.id, own.id)
    elif schedule:
        client.request("POST", "/deployments/{id}/schedules", path_params=ids, json=[body])
    for other in (one.schedule for one in there.schedules if one is not own and one.active):
        shown = (
            getattr(other, "cron", None) or getattr(other, "rrule", None) or f"every {getattr(other, 'interval', '')}"
        )
        yield f"{wanted.name} also keeps the schedule `{shown}`, which is not the blend file's. The UI can delete it."
