import pytest

from policy_broker.config.settings import Settings
from support.broker import RunningBroker, run_cli


@pytest.mark.parametrize(
    ("variable", "blank", "flags"),
    [("TOKEN", "", ["--allow-unauthenticated"]), ("TOKEN", " \n", []), ("TOKEN_FILE", "", [])],
)
def test_a_blank_token_is_refused_at_start(variable, blank, flags):
    variable = f"POLICY_BROKER_{variable}"
    result = run_cli("serve", "--port", 0, "--metrics-port", 0, *flags, env={variable: blank}, timeout=20)
    assert result.returncode == 1
    assert f"{variable} is set but blank" in result.stderr


def test_the_log_and_status_say_who_may_connect(tmp_path):
    with RunningBroker("--models", tmp_path, env={"POLICY_BROKER_TOKEN": "sesame"}) as broker:
        assert 'event=access may_connect="callers with a token, without TLS"' in broker.log
        shown = run_cli("status", "--metrics-port", broker.metrics_port).stdout
        assert "Who may connect: callers with a token, without TLS." in shown


def test_an_open_broker_is_told_from_a_local_one():
    assert Settings(host="0.0.0.0", allow_unauthenticated=True).access == "anyone who can reach 0.0.0.0, with no token"
    assert Settings(allow_unauthenticated=True).access == "any program on this machine"
