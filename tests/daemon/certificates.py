"""A certificate and a token for daemons on loopback."""

import subprocess
from typing import NamedTuple

from tests.support.monitoring import program


class Access(NamedTuple):
    daemon: tuple  # flags
    client: dict  # variables


def make_access(folder):
    folder.mkdir(exist_ok=True)
    key, certificate, token = folder / "tls.key", folder / "tls.crt", folder / "token"
    command = [program("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    names = ["-subj", "/CN=lastgood", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, *names, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    token.write_text("correct-horse\n")
    return Access(
        ("--tls-cert", certificate, "--tls-key", key, "--token-file", token),
        {"LASTGOOD_TLS_CA": str(certificate), "LASTGOOD_TOKEN_FILE": str(token)},
    )
