"""Keeps tokens and passwords out of bundles: an allow-list for variables, patterns for commands and text."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

HIDDEN = "[hidden]"

_SECRET = r"(?:password|passwd|passphrase|secret|credentials?|(?:api|access|private|secret|wandb)[-_]?key|token|auth)"
_SECRET_NAME = re.compile(rf"(?:^|[-_.]|(?<=[a-z])(?=[A-Z]))(?i:{_SECRET})$|(?:^|_)(?:KEY|PASS|PASSWORD|SECRET)(?:_|$)")
# In NLP a token is usually a word, not a credential.
_WORD_TOKEN = re.compile(r"(?i)(?:pad|eos|bos|unk|sep|cls|mask|start|end|stop|special|image|next|per|max)[-_]token$")
_ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]{1,80})(["']?(?:=|: ?| = )["']?)([^\s"',;&)]+)""")
_FLAG = re.compile(r"(?<![\w-])(--[\w.-]{1,80})( +)([^\s-]\S*)")
_SHAPES = re.compile(
    r"(?<=://)[\w.%+-]{1,200}:[\w.%+!$*=~#^-]{1,500}(?=@)|(?<=[Bb]earer )[\w.~+/=-]{8,}|(?<=[Ss]ignature=)[\w%+/=-]+"
    r"|\b(?:hf_|ghp_|gho_|github_pat_|glpat-|sk-|xox[abp]-)[\w-]{16,}|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"
)

# What a replay needs to be the same rank, then what changes numbers or explains a fault.
RANK_VARIABLES = (
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "NODE_RANK"),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
)
_ALLOWED = (*RANK_VARIABLES, "PYTHONPATH", "PYTHONHASHSEED", "CUDA_VISIBLE_DEVICES", "SLURM_JOB_ID", "SLURM_PROCID")
_ALLOWED_PREFIXES = ("ACCELERATE_", "CUBLAS_", "CUDNN_", "FSDP_", "MKL_", "NCCL_", "OMP_", "PL_", "PYTORCH_", "TORCH_")


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _WORD_TOKEN.search(name)


def allowed_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in environ.items()
        if (name in _ALLOWED or name.startswith(_ALLOWED_PREFIXES)) and not is_secret_name(name)
    }


class Redactor:
    """Hides what looks like a secret, and the secrets of this job wherever else they turn up."""

    def __init__(self, command: Sequence[str], environ: Mapping[str, str], *, enabled: bool = True) -> None:
        self._enabled = enabled
        known = [value for name, value in environ.items() if is_secret_name(name)]
        known += self._secret_arguments(command)
        self._known = sorted({value for value in known if len(value) >= 6}, key=len, reverse=True)

    @staticmethod
    def _secret_arguments(command: Sequence[str]) -> Iterable[str]:
        for before, argument in zip(["", *command], command, strict=False):
            name, equals, value = argument.partition("=")
            if before.startswith("-") and is_secret_name(before) and not argument.startswith("--"):
                yield argument
            elif equals and is_secret_name(name):
                yield value

    def text(self, text: str) -> str:
        if not self._enabled:
            return text
        for secret in self._known:
            text = text.replace(secret, HIDDEN)
        text = _SHAPES.sub(HIDDEN, text)
        for pattern in (_ASSIGNMENT, _FLAG):
            text = pattern.sub(self._assignment, text)
        return text

    def data(self, data: bytes) -> bytes:
        """For batch contents, which a replay needs unchanged: only certain secrets go, and lengths stay."""
        if not self._enabled:
            return data
        for secret in self._known:
            data = data.replace(os.fsencode(secret), b"*" * len(os.fsencode(secret)))
        return re.sub(_SHAPES.pattern.encode(), lambda match: b"*" * len(match[0]), data)

    def _assignment(self, match: re.Match[str]) -> str:
        if is_secret_name(match[1]):
            return match[1] + match[2] + HIDDEN
        return match[1] + match[2] + (self.text(match[3]) if "=" in match[3] and len(match[3]) < 500 else match[3])

    def command(self, command: Sequence[str]) -> list[str]:
        secrets = set(self._secret_arguments(command)) if self._enabled else set()
        return [HIDDEN if argument in secrets else self.text(argument) for argument in command]

    def document(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {key: self.document(item) for key, item in value.items()}
        return [self.document(item) for item in value] if isinstance(value, list) else value
