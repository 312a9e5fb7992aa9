"""The environment variables of an isolated command."""

import os
import pwd

SETTINGS = "LASTGOOD_ISOLATION_SETTINGS"
"""Tells `inside.enter()` what to do, as JSON."""

TRACKERS_OFF = {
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
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "SENTRY_DSN": "",
}

# These name runs and servers that the replay's own empty MLflow store does not have.
_TRACKER_LINKS = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "WANDB_SERVICE", "COMET_EXPERIMENT_KEY")


def without_trackers(env: dict[str, str], scratch: str) -> dict[str, str]:
    quiet = {name: value for name, value in env.items() if name not in _TRACKER_LINKS} | TRACKERS_OFF
    # MLflow has no off switch. Its default store is local files, which isolation covers, but a server is not.
    if quiet.get("MLFLOW_TRACKING_URI", "file:").partition(":")[0] not in ("file", "sqlite"):
        # Models are still read from the registry, which otherwise follows the tracking server.
        quiet.setdefault("MLFLOW_REGISTRY_URI", quiet["MLFLOW_TRACKING_URI"])
        quiet["MLFLOW_TRACKING_URI"] = f"file://{scratch}/mlruns"
        quiet["MLFLOW_ALLOW_FILE_STORE"] = "true"
    return quiet


def share_compile_caches(env: dict[str, str], scratch: str, cwd: str) -> list[str]:
    """Point `env` at caches that compilers can write in redirect mode, and return those outside `scratch`.

    Compilers are native programs, which cannot be redirected, and a cold cache can cost minutes. Their
    entries are named by content, so the job's own caches are shared where they exist.
    """
    home = env.get("HOME", "/nonexistent")
    defaults = {
        "TORCHINDUCTOR_CACHE_DIR": f"{env.get('TMPDIR', '/tmp')}/torchinductor_{_user(env)}",
        "TRITON_CACHE_DIR": f"{home}/.triton/cache",
        "CUDA_CACHE_PATH": f"{home}/.nv/ComputeCache",
    }
    shared = []
    for name, default in defaults.items():
        folder = os.path.realpath(env.get(name, default))
        holds_other_files = any(f"{path}/".startswith(folder.rstrip("/") + "/") for path in (cwd, home, scratch))
        if os.path.isdir(folder) and not holds_other_files:
            shared.append(folder)
        elif name == "TRITON_CACHE_DIR" and name not in env and shared:
            continue  # Inductor keeps Triton's cache inside its own unless this is set
        else:
            env[name] = os.path.join(scratch, name.lower())
    # Never shared: a build that is killed leaves a lock on which the next job would wait for ever.
    env["TORCH_EXTENSIONS_DIR"] = os.path.join(scratch, "torch_extensions")
    return shared


def _user(env: dict[str, str]) -> str:
    try:
        return env.get("LOGNAME") or env.get("USER") or pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid_{os.getuid()}"
