import pytest

from tests.support.jobs import ROOT

pytestmark = pytest.mark.frameworks


def test_the_report_names_the_added_token_the_table_and_the_sample(space):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    result = space.run(ROOT / "examples" / "finetune_added_token.py")
    print(result.stderr[-3000:])
    incident = space.incident()
    assert (incident["verdict"], incident["family"], incident["origin"]) == ("reproduced", "index_range", "data")
    assert (incident["failure"]["values"], [sample["index"] for sample in incident["samples"]]) == ([50257], [13])
    report = " ".join(result.stderr.rpartition("lastgood: rank 0 failed")[2].split())
    assert "50257 rows" in report
    assert "[13]" in report
