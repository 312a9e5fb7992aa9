"""Each deployment file against its own validator."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import yaml

from tests.support.monitoring import DEPLOY, program


def run(*command, **env):
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_systemd_unit(tmp_path):
    # The validator wants the program to exist, and reports a wrong key without failing.
    unit = tmp_path / "lastgood.service"
    unit.write_text((DEPLOY / "systemd" / unit.name).read_text().replace("/opt/lastgood/bin/lastgood", "/bin/true"))
    assert unit.name not in run(program("systemd-analyze"), "verify", unit).stderr


def test_slurm_script():
    run(program("shellcheck"), DEPLOY / "slurm/train.sbatch")


def test_kubernetes_manifests():
    result = run(program("kubernetes-validate"), "--strict", *sorted(DEPLOY.glob("kubernetes/*.yml")))
    assert (result.stdout + result.stderr).count(" passed for resource ") == 3


def test_dockerfile():
    # Versions are pyproject.toml's to choose (DL3013), and the job's base image is an argument (DL3006).
    run(program("hadolint"), "--ignore=DL3013", "--ignore=DL3006", DEPLOY / "Dockerfile")


def test_the_image_build_is_given_everything_that_it_copies():
    lines = (DEPLOY / "Dockerfile").read_text().splitlines()
    copied = {source for line in lines if line.startswith("COPY ") for source in line.split()[1:-1]}
    allowed = {line[1:] for line in (DEPLOY / "Dockerfile.dockerignore").read_text().split() if line[0] == "!"}
    assert copied == allowed
    assert all((DEPLOY.parent / source).exists() for source in copied)


def test_compose_file():
    plugin = (
        shutil.which("docker") and not subprocess.run(["docker", "compose", "version"], capture_output=True).returncode
    )
    compose = ["docker", "compose"] if plugin else [program("docker-compose")]
    result = run(*compose, "-f", DEPLOY / "compose.yml", "config", "--format=json", GRAFANA_PASSWORD="example")
    services = json.loads(result.stdout)["services"]
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    mounts = {
        volume["target"]: Path(volume["source"])
        for service in services.values()
        for volume in service["volumes"]
        if volume["type"] == "bind"
    }
    assert all(source.exists() for source in mounts.values())
    (provider,) = yaml.safe_load((DEPLOY / "grafana/provisioning/dashboards/lastgood.yml").read_text())["providers"]
    assert (mounts[provider["options"]["path"]] / "lastgood.json").exists()
