"""Switches off experiment trackers and uploads to the Hugging Face Hub, which want real answers from their servers."""

import functools
import os
from typing import Any

from lastgood.system.imports import when_imported

_SWITCHES = {
    "WANDB_MODE": "disabled",  # not WANDB_DISABLED, which makes the HF Trainer reject report_to="wandb"
    "WANDB_ERROR_REPORTING": "false",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "offline",  # the one quiet mode that both of Neptune's clients know
    "CLEARML_OFFLINE_MODE": "1",
    "DVCLIVE_TEST": "true",
    "DVC_STUDIO_OFFLINE": "true",
    "DVC_NO_ANALYTICS": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "SENTRY_DSN": "",
}
# These name runs and servers that the replay's own empty MLflow store does not have.
_LINKS = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "WANDB_SERVICE", "COMET_EXPERIMENT_KEY")
_HUB_WRITES = (
    *("create_repo", "create_branch", "create_tag", "create_commit", "preupload_lfs_files"),
    *("upload_file", "upload_folder", "upload_large_folder", "delete_file", "delete_folder"),
)


def _local_store(uri: Any, scratch: str) -> Any:
    """A local store in place of an MLflow server. MLflow has no off switch, and isolation covers local files."""
    is_server = str(uri).startswith("databricks") or ("://" in str(uri) and not str(uri).startswith(("file", "sqlite")))
    return f"file://{scratch}/mlruns" if is_server else uri


def switched_off(env: dict[str, str], scratch: str) -> dict[str, str]:
    quiet = {name: value for name, value in env.items() if name not in _LINKS} | _SWITCHES
    if (uri := quiet.get("MLFLOW_TRACKING_URI")) != (local := _local_store(uri, scratch)):
        # Models are still read from the registry, which otherwise follows the tracking server.
        quiet.setdefault("MLFLOW_REGISTRY_URI", quiet["MLFLOW_TRACKING_URI"])
        quiet["MLFLOW_TRACKING_URI"] = local
    return quiet


def overrule_script(scratch: str) -> None:
    """Call in each Python process: what a script passes in code beats the variables."""
    when_imported("wandb", _overrule_wandb)
    when_imported("mlflow", functools.partial(_overrule_mlflow, scratch=scratch))
    when_imported("huggingface_hub.hf_api", functools.partial(_leave_out, names=_HUB_WRITES))
    when_imported("huggingface_hub._login", _keep_login_local)


def _overrule_wandb(wandb: Any) -> None:
    if init := getattr(wandb, "init", None):  # a run's own folder of that name can be imported too
        wandb.init = functools.wraps(init)(lambda *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"}))


def _overrule_mlflow(mlflow: Any, scratch: str) -> None:
    if not hasattr(mlflow, "MlflowClient"):
        return
    choose, create = mlflow.set_tracking_uri, mlflow.MlflowClient.__init__

    def new_client(client: Any, tracking_uri: Any = None, *args: Any, **kwargs: Any) -> None:
        create(client, _local_store(tracking_uri, scratch), *args, **kwargs)

    mlflow.set_tracking_uri = lambda uri: choose(_local_store(uri, scratch))
    mlflow.MlflowClient.__init__ = new_client


def _any_answer(*_args: Any, **_kwargs: Any) -> Any:
    from unittest.mock import MagicMock

    return MagicMock()


def _leave_out(hub: Any, names: tuple[str, ...]) -> None:
    for owner in (hub, hub.HfApi):
        for name in filter(functools.partial(hasattr, owner), names):
            setattr(owner, name, _any_answer)


def _keep_login_local(module: Any) -> None:
    """A login asks the Hub whose token it is."""

    def login(token: str | None = None, *_args: Any, **_kwargs: Any) -> None:
        if token:
            os.environ["HF_TOKEN"] = token

    module.login = login
