"""Wrong usage of ``serve``. tests/server has the running server."""

import socket
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from deeprl_tasks.cli import main
from deeprl_tasks.cli.serve import check_exposure
from tests.server.servers import serving


@pytest.fixture
def refused(monkeypatch):
    """Runs the command with no way to listen, and returns its complaint."""
    monkeypatch.setattr("deeprl_tasks.server.listener.Server", lambda *_: pytest.fail("It tried to listen."))
    monkeypatch.delenv("DEEPRL_TASKS_TOKEN", raising=False)

    def run(*arguments):
        result = CliRunner().invoke(main, ["serve", *map(str, arguments)])
        assert result.exit_code == 2
        return result.output

    return run


def serve(*arguments):
    command = [sys.executable, "-m", "deeprl_tasks", "serve", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "localhost.example", ""])
def test_beyond_loopback_it_needs_tls_and_a_token_or_the_flag(refused, host):
    assert "--insecure" in refused("CartPole-v1", "--host", host)
    for has_tls, has_token in ((True, False), (False, True)):
        with pytest.raises(click.UsageError):
            check_exposure(host, has_tls, has_token, insecure=False)
    check_exposure(host, has_tls=True, has_token=True, insecure=False)
    check_exposure(host, has_tls=False, has_token=False, insecure=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["max_steps=3"], "found none"),
        (["CartPole-v1", "--allow", "size"], "KEY=VALUES"),
        (["CartPole-v1", "--allow", "size=8..1"], "low to high"),
        (["CartPole-v1", "--allow", "size=1.."], "low to high"),
        (["CartPole-v1", "size=3", "--allow", "size=1"], "is fixed"),
        (["CartPole-v1", "--allow", "log_dir=a"], "log_dir"),
        (["CartPole-v1", "--tls-cert", __file__], "both"),
        (["CartPole-v1", "--tls-cert", __file__, "--tls-key", __file__], "PEM"),
        (["CartPole-v1", "--token-file", __file__], "one line"),
    ],
)
def test_wrong_usage(refused, arguments, message):
    assert message in refused(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CartPol-v1"], "Did you mean CartPole-v1"),
        (["CartPole-v1", "x=1"], "'x'"),
        (["tests.pool.agents.envs:Relay"], "has several agents"),
    ],
)
@pytest.mark.sweep(at_most=1)
def test_a_task_that_cannot_be_built_stops_the_start(arguments, message):
    result = serve(*arguments, "--port", 0)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("token", ["ab", "+/v8x", "#~!{^|}$%&*;<>?@`", "0aZ9+/=" * 40])
def test_any_token_is_read_as_it_was_saved(tmp_path, monkeypatch, encoding, token):
    def stop(*arguments):
        raise click.ClickException(f"[{arguments[-1]}]")

    monkeypatch.setattr("deeprl_tasks.server.listener.Server", stop)
    (tmp_path / "token").write_text(token, encoding)
    arguments = ["serve", "CartPole-v1", "--token-file", str(tmp_path / "token")]
    assert f"[{token}]" in CliRunner().invoke(main, arguments).output


def test_it_listens_on_loopback_and_a_second_server_cannot_share_its_port():
    with serving("CartPole-v1") as server:
        host, port = server.address.split(":")
        assert host == "127.0.0.1"
        socket.create_connection((host, int(port))).close()
        result = serve("CartPole-v1", "--port", port)
    assert result.returncode == 1 and f"Cannot listen on {server.address}" in result.stderr
