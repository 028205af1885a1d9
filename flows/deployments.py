"""A deployment per blend, for `serve` and for an existing work pool."""

import logging
import re
from collections.abc import Iterator, Sequence

from prefect import get_client
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.types.entrypoint import EntrypointType

from tokenblend.errors import BlendFileError, TokenblendError, redact
from tokenblend.flows.blend import TRUST_TAG, prepare_blend
from tokenblend.flows.registration import DEFAULT_POOL, Registered, asking_to, register
from tokenblend.flows.server.discovery import Server
from tokenblend.flows.server.session import check_server, using_server
from tokenblend.flows.server.watchdog import install_watchdog
from tokenblend.spec.checked import Spec

_JOB_ENVIRONMENT = {"DO_NOT_TRACK": "1"}


def deployments_for(
    specs: Sequence[Spec], work_pool: str | None = None, trust_code: bool = False
) -> list[RunnerDeployment]:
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
            tags=[TRUST_TAG] if trust_code else [],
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


def deploy(
    specs: Sequence[Spec],
    server: Server,
    work_pool: str | None,
    create_pool: bool,
    image: str | None = None,
    trust_code: bool = False,
) -> Iterator[Registered]:
    """Register each blend in turn."""
    deployments = deployments_for(specs, work_pool or DEFAULT_POOL, trust_code)
    with using_server(server), get_client(sync_client=True) as client:
        check_server(server.api_url)
        for deployment in deployments:
            yield register(client, deployment, work_pool, create_pool, image)
        try:
            with asking_to("add an automation"):
                install_watchdog()
        except TokenblendError as error:
            logging.getLogger("tokenblend").warning(
                "%s The deployments work without it, but if a worker's whole machine dies, cancel its run in the UI: "
                "it would stay Running, and hold back the next.",
                error,
            )
