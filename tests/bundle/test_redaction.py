import json

import pytest

from lastgood.records.places import Place
from lastgood.redaction.names import allowed_variables
from lastgood.redaction.redactor import Redactor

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
        ("https://store/a.png?sig=abc%3D&v=2", "https://store/a.png?sig=[hidden]&v=[hidden]"),
        ("see (https://store/a.png?AKEYWITHOUTANYNAME), or ask?", "see (https://store/a.png?[hidden]), or ask?"),
        ("https://app/done#id=1&t=abc: refused", "https://app/done#id=[hidden]&t=[hidden]: refused"),
        ("git+https://t0ken@host/repo.git@main", "git+https://[hidden]@host/repo.git@main"),
        ("s3://AKID:with/slash@bucket/runs", "s3://[hidden]@bucket/runs"),
        ("a cut name: https://me:half-of-a-pass", "a cut name: https://[hidden]"),
        ("POST https://hooks.slack.com/services/T0/B0/abc", "POST https://hooks.slack.com/[hidden]"),
        ("https://discord.com/api/webhooks/12/abc failed", "https://discord.com/api/webhooks/[hidden] failed"),
        ("https://api.telegram.org/bot12:abc/send", "https://api.telegram.org/bot[hidden]"),
        ("exceeded with url: /services/T0/B0/abc (Caused", "exceeded with url: /services/[hidden] (Caused"),
        ("…/9.png?token=abc&v=2", "…/9.png?token=[hidden]&v=[hidden]"),
        ("exceeded with url: /a.png?k=abc (Caused", "exceeded with url: /a.png?k=[hidden] (Caused"),
        ("--comet-key abc --db-pass hunter", "--comet-key [hidden] --db-pass [hidden]"),
        ('login(key="0a1b2c3d"), AccountKey=abc;', 'login(key="[hidden]"), AccountKey=[hidden];'),
        (
            'env["AWS_KEY"] = "0a1b"; db_password: str = "abc"',
            'env["AWS_KEY"] = "[hidden]"; db_password: [hidden] = "[hidden]"',
        ),
        ("redis://:pw@cache", "redis://[hidden]@cache"),
        ("with hf_" + "a1" * 17, "with [hidden]"),
    ],
)
def test_secrets_in_text(text, hidden):
    assert REDACTOR.text(text) == REDACTOR.text(hidden) == hidden


@pytest.mark.parametrize(
    "text",
    [
        "http://host:8080/img/hook/1.jpg and http://[::1]:80/a, by me@host",
        'File "/site-packages/lightning/hooks/early.py", see https://docs.example/page#why-is-it-slow',
        'sorted(rows, key=len); key = os.environ["NAME"]; Missing key: labels; label_key="input_ids"',
    ],
)
def test_ordinary_text_stays(text):
    assert REDACTOR.text(text) == text


def test_a_webhook_of_any_form_is_known_by_its_name():
    redactor = Redactor(
        ["--webhook", "http://chat/a/b1c2d3e4"], {"ALERT_HOOK_URL": "https://x/f5g6h7i8", "HOOK": "late"}
    )
    assert redactor.text("late: POST /a/b1c2d3e4, https://x/f5g6h7i8") == "late: POST /[hidden], [hidden]"


def test_a_key_that_reads_as_a_setting_is_hidden_only_beside_its_flag():
    command = ["--label-key", "labels", "--comet-key=0a1b2c3d", "--api-key", "letters"]
    redactor = Redactor(command, {"METRIC_KEY": "eval_loss"})
    assert redactor.text("labels eval_loss 0a1b2c3d letters") == "labels eval_loss [hidden] [hidden]"
    assert redactor.command(command)[1] == "[hidden]"
    assert redactor.command(command, lambda _: True)[1::3] == ["labels", "[hidden]"]


def test_a_place_in_the_code_survives_a_secret_that_equals_its_name():
    place = Redactor([], {"MODEL_KEY": "ResNet50"}).document(Place(file="ResNet50.py", code="ResNet50()"))
    assert (place.file, place.code) == ("ResNet50.py", "[hidden]()")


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
    tree = {"dict": [["123456", {"list": [123456, "my password: is a sentence", "pin 123456", "http://a/?b=cd"]}]]}
    hidden = [123456, "my password: is a sentence", "pin ******", "http://a/?b=**"]
    assert redactor.structure(tree) == {"dict": [["123456", {"list": hidden}]]}
    assert redactor.data(b"\x80\x04pin 123456") == b"\x80\x04pin ******"


def test_variables_are_kept_by_an_allow_list():
    variables = {"RANK": "1", "NCCL_DEBUG": "INFO", "TORCH_HUB_TOKEN": "x", "UNKNOWN": "x"}
    assert allowed_variables(variables) == {"RANK": "1", "NCCL_DEBUG": "INFO"}
