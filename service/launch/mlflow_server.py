"""`mlflow server`, with the same arguments, behind MLflow's own login."""

import os
import secrets
import shutil
import sys

from probing.errors import DimprobeError
from tasks.config import MLFLOW_USER, Config

# Without the cache, each request would hash the password, and a page makes dozens.
_LOGIN_SETTINGS = """[mlflow]
database_uri = sqlite:///{accounts}
default_permission = NO_PERMISSIONS
authorization_function = tasks.tracking.login:authenticate
auth_cache_ttl_seconds = 600
"""


def run_mlflow(config: Config, arguments: list[str]) -> None:
    # MLflow keeps an account's first password for good, so the one account is made anew at each start.
    folder = config.home / "mlflow-login"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700, parents=True)
    settings = _LOGIN_SETTINGS.format(accounts=str(folder / "accounts.db").replace("%", "%%"))
    (folder / "login.ini").write_text(settings)
    environment = {
        # MLflow's job runner would take nine more processes and 1.6 GB.
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_AUTH_CONFIG_PATH": str(folder / "login.ini"),
        "MLFLOW_AUTH_ADMIN_USERNAME": MLFLOW_USER,
        "MLFLOW_AUTH_ADMIN_PASSWORD": config.with_secrets().mlflow_password or "",
        "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex(32),
    }
    command = [sys.executable, "-P", "-m", "mlflow", "server", *arguments, "--app-name", "basic-auth"]
    os.execve(sys.executable, command, os.environ | environment)


if __name__ == "__main__":
    try:
        run_mlflow(Config(), sys.argv[1:])
    except DimprobeError as error:
        sys.exit(f"Error: {error}")
