import json

import pytest

from lastgood.redaction import Redactor, allowed_variables

KEY = 'k3y"with-é-0123456789'
REDACTOR = Redactor(
    ["train.py"], {"PGPASSWORD": KEY, "DATABASE_URL": "postgres://me:swordfish@db/x", "HOME": "/home/me"}
)


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        (f"key {KEY}, {json.dumps(KEY)}", 'key [hidden], "[hidden]"'),
        (f"a message that was cut at {KEY[:12]}", "a message that was cut at [hidden]"),
        (f"{KEY[-10:]} is where the tail begins", "[hidden] is where the tail begins"),
        ("login failed for swordfish", "login failed for [hidden]"),
        ("Namespace(lr=0.1, password='two words')", "Namespace(lr=0.1, password='[hidden]')"),
        ("['--hub-token', 'abc', '--lr', '1']", "['--hub-token', '[hidden]', '--lr', '1']"),
        ("Authorization: Bearer abcdefgh1234", "Authorization: Bearer [hidden]"),
        ("Authorization: Basic bWU6c2VjcmV0", "Authorization: Basic [hidden]"),
        ("https://store/a.png?sig=abc%3D&v=2", "https://store/a.png?sig=[hidden]&v=2"),
        ("redis://:pw@cache", "redis://[hidden]@cache"),
        ("with hf_" + "a1" * 17, "with [hidden]"),
    ],
)
def test_secrets_in_text(text, hidden):
    assert REDACTOR.text(text) == hidden


@pytest.mark.parametrize(
    "command",
    [
        "--pad_token <pad> --eos_token=</s> --decoder_start_token [CLS] --max_tokens 512 --tokenizer bert-base",
        "--placeholder_token <cat-toy> --initializer_token toy model.maskToken=[MASK] --use_auth_token True",
        "--token-file /run/token --output hf_transformers_checkpoints /home/me/task-image-classification-2",
    ],
)
def test_ordinary_arguments_stay(command):
    redactor = Redactor(command.split(), {})
    assert (redactor.command(command.split()), redactor.text(command)) == (command.split(), command)


def test_only_the_secret_argument_goes():
    command = ["--password", "12", "--epochs", "12", "--api_key=a b"]
    assert Redactor(command, {}).command(command) == ["--password", "[hidden]", "--epochs", "12", "--api_key=[hidden]"]
    assert Redactor(command, {}, enabled=False).command(command) == command


def test_batch_contents_keep_their_lengths_and_numbers():
    redactor = Redactor([], {"PASSWORD": "123456"})
    batch = {"indices": [123456], "text": ["my password: is a sentence", "pin 123456"]}
    assert redactor.contents(batch) == {"indices": [123456], "text": ["my password: is a sentence", "pin ******"]}
    assert redactor.data(b"\x80\x04pin 123456") == b"\x80\x04pin ******"


def test_variables_are_kept_by_an_allow_list():
    variables = {"RANK": "1", "NCCL_DEBUG": "INFO", "TORCH_HUB_TOKEN": "x", "UNKNOWN": "x"}
    assert allowed_variables(variables) == {"RANK": "1", "NCCL_DEBUG": "INFO"}
