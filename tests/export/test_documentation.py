import re
from pathlib import Path

from policy_broker_client.connection import DEFAULT_ADDRESS
from support.broker import eventually

PAGE = Path(__file__).parents[2] / "docs/client.md"


def test_the_examples_run_in_order(broker, client, models, monkeypatch):
    monkeypatch.chdir(models.parent)
    examples, scope = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL), {}
    for example in examples:
        exec(example.replace(DEFAULT_ADDRESS, broker.address), scope)
        eventually(lambda: {path.stem for path in models.glob("*.onnx")} <= set(client.behaviors()))
    scope["client"].close()
    assert scope["outputs"]["discrete_actions"].shape == (12, 1)
    assert scope["statistics"].n_collected_episodes == 4
    assert broker.metric("behavior_initialized_total", behavior="CartPole", source="trainer") == 1
