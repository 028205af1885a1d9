"""Carries out `serve` and `deploy`: the commands that make Prefect deployments."""

import contextlib
import shlex
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from tokenblend.cli.output import say, tell
from tokenblend.errors import BlendFileError, redact
from tokenblend.flows.server import serve as serving
from tokenblend.flows.server.discovery import find_server, server_log
from tokenblend.flows.server.embedded import EmbeddedServer
from tokenblend.flows.server.importing import importing_prefect
from tokenblend.spec.checked import Spec
from tokenblend.spec.loading import load_spec


def _specs(arguments: Namespace) -> list[Spec]:
    specs = [load_spec(blend) for blend in arguments.blends]
    for spec in () if arguments.trust_code else specs:
        spec.refuse_foreign_code()
    if not (arguments.variants or arguments.weights):
        return specs
    from tokenblend.experiments.variants import as_sweep

    return [as_sweep(spec, arguments.variants, arguments.weights) for spec in specs]


def _describe(spec: Spec) -> str:
    return f"  {spec.name}{'-sweep' if spec.sweep else ''}: " + (
        f"on the schedule {spec.blend.schedule} (UTC)" if spec.blend.schedule else "when you start it"
    )


def serve(arguments: Namespace) -> int:
    specs = _specs(arguments)

    def on_ready(embedded: EmbeddedServer) -> None:
        say(f"Prefect's UI is at {embedded.url}. To sign in, paste the whole line that this prints:")
        say(f"  cat {shlex.quote(str(embedded.password_file))}")
        say(f"The server's log is {server_log()}.")
        say("\n".join(["Ctrl-C stops it. Serving:", *map(_describe, specs)]))

    def make_deployments() -> Sequence[Any]:
        from tokenblend.flows.deployments import deployments_for

        return deployments_for(specs, trust_code=arguments.trust_code)

    with contextlib.suppress(KeyboardInterrupt):
        serving.serve(make_deployments, arguments.host, arguments.port, on_ready)
    return 0


def deploy(arguments: Namespace) -> int:
    specs = _specs(arguments)
    if not (server := find_server()):
        raise BlendFileError(
            "Set PREFECT_API_URL to the server to deploy on, and for Prefect Cloud also PREFECT_API_KEY. For a server "
            "on this machine, use `tokenblend serve`."
        )
    with importing_prefect():
        from tokenblend.flows import deployments

    pool, image, trust_code = None, arguments.image, arguments.trust_code
    registered = deployments.deploy(specs, server, arguments.pool, arguments.create_pool, image, trust_code)
    for spec, done in zip(specs, registered, strict=True):
        if done.pool != pool:
            say(f"Deployed to the work pool {done.pool} at {redact(server.api_url)}:")
            pool = done.pool
        say(_describe(spec))
        tell("note", done.notes)
    return 0
