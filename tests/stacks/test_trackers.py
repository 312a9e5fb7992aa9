"""Real trackers, set up in code for a server, in isolation: they neither reach it nor end the script."""

import pytest

from tests.isolation.conftest import sandbox  # noqa: F401

pytestmark = pytest.mark.stacks

SCRIPTS = {
    "wandb": """
        import os, wandb
        os.environ["WANDB_BASE_URL"] = "{url}"
        wandb.login(key="0" * 40)
        wandb.init(project="digits", mode="online").log({{"loss": 0.5}})
    """,
    "mlflow": """
        import mlflow
        mlflow.set_tracking_uri("{url}")
        mlflow.set_experiment("digits")
        with mlflow.start_run():
            mlflow.log_metric("loss", 0.5)
        mlflow.MlflowClient("{url}").create_experiment("other")
    """,
    "transformers": """
        import os
        os.environ["HF_ENDPOINT"] = "{url}"
        import huggingface_hub, torch, transformers
        huggingface_hub.login(token="hf_0")
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8))
        rows = [{{"input_ids": torch.arange(4), "labels": torch.arange(4)}}] * 4
        arguments = transformers.TrainingArguments("out", push_to_hub=True, save_steps=1, max_steps=2, report_to=[])
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        trainer.push_to_hub()
    """,
}


@pytest.mark.parametrize("tracker", SCRIPTS)
def test_a_tracker_lets_the_script_finish(sandbox, server, tracker):  # noqa: F811
    assert sandbox.output(SCRIPTS[tracker].format(url=server.url) + "    print('finished')").count("finished\n") == 1
    assert server.connections == 0
