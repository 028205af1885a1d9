"""A deployment per blend, for `serve` and for an existing work pool."""

import re
from collections.abc import Sequence
from typing import cast
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.types.entrypoint import EntrypointType

from tokenblend.errors import BlendFileError, redact
from tokenblend.flows.blend import prepare_blend
from tokenblend.flows.server.session import check_server, using_server
from tokenblend.flows.server.watchdog import install_watchdog
from tokenblend.spec.loading import Spec

_JOB_ENVIRONMENT = {"DO_NOT_TRACK": "1"}


def deployments_for(specs: Sequence[Spec], work_pool: str | None = None) -> list[RunnerDeployment]:
    deployments: dict[str, RunnerDeployment] = {}
    for spec in specs:
        name, file = re.sub(r"[/%&<>]", "-", spec.name) + ("-sweep" if spec.sweep else ""), spec.file or ""
        if name in deployments:
            raise BlendFileError(f"Two blend files are named {name}, and deployments are named after them. Rename one.")
        if redact(file) != file:
            raise BlendFileError(
                f"{redact(file)} holds a secret, and Prefect stores parameters in plain text. Use the environment."
            )
        try:
            schedules = [CronSchedule(cron=spec.blend.schedule, timezone="UTC")] if spec.blend.schedule else []
        except ValueError:
            raise BlendFileError(
                f'{file}: `schedule` is not a valid cron line. Give minute, hour, day, month and weekday: "0 3 * * 1".'
            ) from None
        deployments[name] = RunnerDeployment.from_flow(
            prepare_blend,
            name=name,
            schedules=schedules,
            parameters={"blend": file} | _sweep_parameters(spec),
            concurrency_limit=1,
            description="Tokenize what the blend still needs, and publish it.",
            work_pool_name=work_pool,
            job_variables={"env": _JOB_ENVIRONMENT} if work_pool else None,
            entrypoint_type=EntrypointType.MODULE_PATH,  # from the installed package, whatever the directory
        )
    return list(deployments.values())


def _sweep_parameters(spec: Spec) -> dict[str, object]:
    if not spec.sweep:
        return {}
    return {"weights": spec.sweep.table} if spec.sweep.table else {"variants": spec.sweep.variants}


def deploy(specs: Sequence[Spec], api_url: str, work_pool: str, create_pool: bool) -> dict[str, UUID]:
    deployments = deployments_for(specs, work_pool)
    with using_server(api_url):
        check_server(api_url)
        _ensure_pool(work_pool, create_pool)
        install_watchdog()
        return {deployment.name: cast(UUID, deployment.apply()) for deployment in deployments}


def _ensure_pool(name: str, create: bool) -> None:
    with get_client(sync_client=True) as client:
        try:
            client.read_work_pool(name)
        except ObjectNotFound:
            if not create:
                raise BlendFileError(
                    f"There is no work pool `{name}`. Name another with --pool, or add --create-pool."
                ) from None
            from prefect.workers.process import ProcessWorker

            template = ProcessWorker.get_default_base_job_template()
            client.create_work_pool(WorkPoolCreate(name=name, type="process", base_job_template=template))
