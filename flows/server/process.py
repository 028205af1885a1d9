"""The embedded server's own process. It lives until its standard input closes."""

import asyncio
import gc
import os
import socket
import sys
import threading
from importlib.metadata import version
from pathlib import Path

import filelock


def _exit_with_parent() -> None:
    while os.read(0, 1):
        pass
    os._exit(0)  # SQLite has what was committed, and the parent waited for all that matters


def _migrate_once(home: Path, database: Path) -> None:
    """Checking for migrations takes a second, and two first runs at once would race on them."""
    from prefect.server.database import provide_database_interface

    async def migrate() -> None:
        interface = provide_database_interface()
        await interface.create_db()
        await (await interface.engine()).dispose()

    marker = home / "migrated-for"
    with filelock.FileLock(home / "migration.lock"):
        done = marker.read_text() if marker.exists() and database.exists() else None
        if done == version("prefect"):
            return
        if done is None:  # what a killed first migration left behind
            for leftover in home.glob(f"{database.name}*"):
                leftover.unlink()
        asyncio.run(migrate())
        marker.write_text(version("prefect"))


def main(descriptor: str, database_path: str, full: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.disable()
    home = (database := Path(database_path)).parent
    home.mkdir(parents=True, exist_ok=True)
    own_database = (
        not {"PREFECT_API_DATABASE_CONNECTION_URL", "PREFECT_SERVER_DATABASE_CONNECTION_URL"} & os.environ.keys()
    )
    if own_database:
        os.environ["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = f"sqlite+aiosqlite:///{database}"
        os.environ["PREFECT_SERVER_DATABASE_MIGRATE_ON_START"] = "false"
    os.environ.setdefault("PREFECT_SERVER_UI_STATIC_DIRECTORY", str(home / "ui"))

    import uvicorn
    from prefect.server.api.server import create_app
    from prefect.server.database.dependencies import set_database_config

    from tokenblend.flows.server.accents import accepting_accents
    from tokenblend.flows.server.busy import PatientSqlite, waiting_while_busy

    if own_database:
        set_database_config(PatientSqlite(os.environ["PREFECT_SERVER_DATABASE_CONNECTION_URL"]))
        _migrate_once(home, database)
    app = create_app(ephemeral=full != "1")
    gc.freeze()
    gc.enable()
    config = uvicorn.Config(accepting_accents(waiting_while_busy(app)), log_level="warning", access_log=False)
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    main(*sys.argv[1:])
