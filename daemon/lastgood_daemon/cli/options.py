"""Flags that several commands share. Each one is a setting, so it also has a variable and a key in the TOML file."""

import argparse
import os
from typing import Any

from lastgood import settings
from lastgood_daemon.terminal import say

_FLAGS: dict[str, tuple[str, str]] = {  # setting: what it takes, and its help
    "config": ("FILE", "a TOML file of settings"),
    "state_dir": ("FOLDER", "where incidents are kept"),
    "daemon": ("ADDRESS", "a daemon at unix:PATH or HOST:PORT"),
    "tls_ca": ("FILE", "the CA certificate that signed the daemon's"),
    "token_file": ("FILE", "a file that holds the daemon's token"),
    "job": ("NAME", "the job's name, the same on every node"),
    "archive": ("URL", "a folder or an fsspec URL that holds a copy of each incident"),
    "archive_wait_seconds": ("SECONDS", "how long to wait at the end for the archive's copy"),
    "notify": ("URL", "a Slack incoming webhook, to post each incident to"),
    "metrics": ("HOST:PORT", "where to serve /metrics, or off"),
    "listen": ("ADDRESS", "where to serve gRPC: unix:PATH or HOST:PORT"),
    "shared_dir": ("FOLDER", "also serve every local user, on FOLDER/daemon.sock"),
    "advertise": ("HOST:PORT", "the address that alerts tell on-call to pull from"),
    "tls_cert": ("FILE", "the daemon's certificate chain"),
    "tls_key": ("FILE", "its private key"),
    "store_limit": ("SIZE", "the most that the stored bundles may take"),
    "store_days": ("DAYS", "how long incidents are kept; 0 keeps them"),
    "on_fault": ("POLICY", "what to do with a bad batch: record, stop or skip"),
    "skip_budget": ("N", "stop after skipping this many different samples on one rank"),
    "quarantine": ("FILE", "leave out the samples in this file, and add skipped or blamed ones to it"),
    "spool_budget": ("SIZE", "the most that this node's ranks may keep in memory"),
    "stall_seconds": ("SECONDS", "how long without a step counts as a stall; 0 never does"),
    "replay_time_limit": ("SECONDS", "the limit for a whole replay, with its trials"),
    "isolation": ("MODE", "how a replay is isolated: auto, overlay or redirect"),
    "tap": ("", "look at what a rank sends to the others"),
    "replay": ("", "replay after a fault"),
    "replay_beside_job": ("", "replay while the job still runs, where that takes nothing from it"),
    "replay_network": ("", f"give a replay the network; {settings.NETWORK_RISK}"),
    "batch_contents": ("", "keep the batches' contents, and not only their statistics and indices"),
    "keep_sources": ("", "keep a copy of the job's source files on the node, for the automatic replay"),
    "learn_limits": ("", "learn limits from the first steps"),
    "keep_secrets": ("", "leave tokens and passwords in bundles"),
}
_REPEATED = ("daemon", "listen")
CLIENT = ("daemon", "tls_ca", "token_file")
READING = (*CLIENT, "archive")


def add_settings(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in (*names, "state_dir", "config"):
        metavar, text = _FLAGS[name]
        flag = name.replace("_", "-")
        how: dict[str, Any] = {"metavar": metavar, "action": "append" if name in _REPEATED else "store"}
        if not metavar:
            how = {"action": argparse.BooleanOptionalAction}
            text += f" ({'on' if getattr(settings.Settings(), name) else 'off'} by default)"
        parser.add_argument(f"--{flag}", dest=name, help=text, **how)


def load_settings(options: argparse.Namespace) -> settings.Settings:
    for problem in settings.unknown_variables(os.environ):
        say(problem)
    loaded = settings.load(vars(options))
    if loaded.replay_network and "replay_network" in options:
        say(f"replays get the network: {settings.NETWORK_RISK}")
    return loaded
