"""The environment variables of an isolated command."""

import os
import pwd

SETTINGS = "LASTGOOD_ISOLATION_SETTINGS"
"""Tells `inside.enter()` what to do, as JSON."""

_OFFLINE = {  # caches are used at once, and nothing waits to try again
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "AWS_MAX_ATTEMPTS"), "1"),
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}


def without_network(env: dict[str, str]) -> dict[str, str]:
    """The environment for a process without a network. It names the user, whom a directory server may have known."""
    direct = {name: value for name, value in env.items() if not name.lower().endswith("_proxy")}
    return {"USER": _user(env), **direct, **_OFFLINE}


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
