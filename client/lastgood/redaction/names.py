"""Which flags and variables hold a secret, and which variables a bundle keeps."""

import re
from collections.abc import Mapping

_WORD_START = r"(?:^|[-_.]|(?<=[a-z])(?=[A-Z]))"
_SURE = (
    r"password|passwd|passphrase|secret|credentials?|token|auth|cookie|dsn|sas"
    r"|(?:api|access|account|auth|client|license|private|secret|signing|wandb)[-_]?key"
)
_SURE_NAME = re.compile(
    rf"{_WORD_START}(?i:{_SURE})(?:_?\d+)?$|(?:^|_)(?:PASSWORD|SECRET)(?:_|$)|(?:PASSWORD|APIKEY|_PAT|[A-Z]{{3}}_PWD)$"
)
_KEY_NAME = re.compile(rf"{_WORD_START}(?i:key)(?:_?\d+)?$|(?:^|_)KEY_")
_PASS_NAME = re.compile(rf"{_WORD_START}(?i:pass)(?:_?\d+)?$|(?:^|_)PASS_|[-_.](?:pw|pwd)$")
_HOOK_NAME = re.compile(r"(?i)hook(?:[-_]?ur[il])?$")
# In NLP a token is usually a word, not a credential.
_WORD_TOKEN = re.compile(
    r"(?i)(?:^|[-_.])(?:pad|padding|[bes]o[sitd]|unk|unknown|sep|cls|mask|blank|start|end|stop|special|image|audio|video"
    r"|next|first|last|per|m[ai][xn]|num|new|add|placeholder|initializer|delimiter|prefix|suffix|lang|word)[-_]?token$"
)
_SWITCH = re.compile(r"(?i)true|false|none|null|yes|no|on|off|[01]?")
_FIELD_NAME = re.compile(r"(?=.{,40}$)[A-Z]?[a-z]{1,12}\d?(?:[-_./][a-z]{1,12}\d?|[-_./]\d{1,2}d?|[A-Z][a-z]{3,12})*")

# What a replay needs to be the same rank, then what changes numbers or explains a fault.
RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "NODE_RANK"),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    *("SLURM_JOB_ID", "SLURM_JOB_NAME", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_NNODES"),
    *("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_NODELIST", "SLURM_JOB_NODELIST", "SLURM_GPUS_ON_NODE"),
    *("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    *("PMI_RANK", "PMI_SIZE", "CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE"),
)
_ALLOWED = (*RANK_VARIABLES, "PYTHONPATH", "PYTHONHASHSEED", "CUDA_VISIBLE_DEVICES")
_ALLOWED_PREFIXES = ("ACCELERATE_", "CUBLAS_", "CUDNN_", "FSDP_", "MKL_", "NCCL_", "OMP_", "PL_", "PYTORCH_", "TORCH_")


def _is_secret_name(name: str) -> bool:
    return any(pattern.search(name) for pattern in (_SURE_NAME, _KEY_NAME, _PASS_NAME)) and not _WORD_TOKEN.search(name)


def is_hook(name: str, value: str) -> bool:
    """Whether the value is a webhook's address, which is all that it takes to post to it."""
    return "://" in value and bool(_HOOK_NAME.search(name))


def may_be_secret(name: str, value: str) -> bool:
    return is_hook(name, value) or (_is_secret_name(name) and not _SWITCH.fullmatch(value))


def reads_as_setting(name: str, value: str) -> bool:
    """Whether it is like `LABEL_KEY=labels` or `--warmup-pass 3`. No service hands out a key like that."""
    if _SURE_NAME.search(name):
        return False
    is_count = len(value) <= 3 and value.isdecimal()
    return is_count or bool(_KEY_NAME.search(name) and _FIELD_NAME.fullmatch(value))


def allowed_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environ.items()
        if (name in _ALLOWED or name.startswith(_ALLOWED_PREFIXES)) and not _is_secret_name(name)
    }
