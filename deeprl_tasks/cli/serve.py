"""``deeprl-tasks serve``: offer tasks to dm_env_rpc clients."""

import os
import signal
import ssl
import time
from pathlib import Path
from typing import Any

import charset_normalizer
import click

from deeprl_tasks.cli.options import STOP_SIGNALS, json_option, print_json, split_arguments, typed
from deeprl_tasks.tasks.rpc.addresses import checked_token, is_loopback

_TOKEN_VARIABLE = "DEEPRL_TASKS_TOKEN"
_MIB = 2**20
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_SECONDS = click.FloatRange(0, 1e6, min_open=True)


@click.command(context_settings={"show_default": True})
@click.argument("arguments", nargs=-1, required=True, metavar="NAME... [KEY=VALUE]...")
@click.option("--port", type=click.IntRange(0, 65535), default=30051, help="0 takes any free port.")
@click.option("--host", default="127.0.0.1", help="Beyond loopback, this needs TLS and a token.")
@click.option("--tls-cert", type=_FILE, help="The server's certificate chain, in PEM.")
@click.option("--tls-key", type=_FILE, help="Its private key, in PEM.")
@click.option("--token-file", type=_FILE, help=f"What clients must send. Or set {_TOKEN_VARIABLE}.")
@click.option("--insecure", is_flag=True, help="Listen beyond loopback without TLS or a token.")
@click.option("--allow", multiple=True, metavar="KEY=VALUES", help="Offer an option: size=1..8 or mode=a,b.")
@click.option("--allow-reset", multiple=True, metavar="KEY=VALUES", help="Offer an option of reset.")
@click.option("--family-options/--no-family-options", default=True, help="Offer each family's usual options.")
@click.option("--max-envs", type=click.IntRange(1), default=64, help="Envs at a time. Each is a process.")
@click.option("--max-clients", type=click.IntRange(1), default=256, help="Streams at a time.")
@click.option("--max-message-mib", type=click.FloatRange(0.001, 2047), default=4.0, help="Per request.")
@click.option("--max-video-mib", type=click.FloatRange(0, 1e9), default=256.0, help="Per env; 0 for none.")
@click.option("--timeout", type=_SECONDS, default=60.0, help="Seconds that an env may take over a request.")
@click.option("--start-timeout", type=_SECONDS, default=120.0, help="Seconds that building an env may take.")
@click.option("--keepalive", type=_SECONDS, default=60.0, help="Seconds until a vanished client is dropped.")
@click.option("--log-dir", type=click.Path(file_okay=False), help="Write every env's episodes here.")
@json_option
def command(arguments: tuple[str, ...], host: str, port: int, as_json: bool, **given: Any) -> None:
    """Offer tasks to dm_env_rpc clients.

    KEY=VALUE fixes an option of every task. It runs until SIGTERM or Ctrl-C.
    """
    names, fixed = split_arguments(arguments)
    names = list(dict.fromkeys(names))
    if not names:
        raise click.UsageError("Expected the name of a task to serve, such as CartPole-v1, but found none.")
    allowed, allowed_at_reset = _rules(given["allow"], fixed), _rules(given["allow_reset"], {})
    tls, token = _tls(given["tls_cert"], given["tls_key"]), _token(given["token_file"])
    check_exposure(host, tls is not None, token is not None, given["insecure"])

    from deeprl_tasks.server.listener import Server
    from deeprl_tasks.server.offers import OptionRules
    from deeprl_tasks.server.responses import Refusal
    from deeprl_tasks.server.world import Limits
    from deeprl_tasks.tasks.rpc.protocol import CALLERS_FAULTS

    limits = Limits(
        envs=given["max_envs"],
        clients=given["max_clients"],
        message_bytes=round(given["max_message_mib"] * _MIB),
        video_bytes=round(given["max_video_mib"] * _MIB),
        timeout=given["timeout"],
        start_timeout=given["start_timeout"],
        keepalive=given["keepalive"],
    )
    rules = OptionRules(fixed, allowed, allowed_at_reset, given["family_options"])
    if given["log_dir"] is not None:
        Path(given["log_dir"]).expanduser().mkdir(parents=True, exist_ok=True)
    server = Server(host, port, limits, tls, token)
    try:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.default_int_handler)
        server.start(names, rules, given["log_dir"])
        if as_json:
            print_json({"address": server.address, "tasks": names})
        else:
            click.echo(f"Serving {', '.join(names)} on {server.address}")
        while True:
            time.sleep(1)  # a signal that lands on one of gRPC's threads does not end a sleep
    except Refusal as error:
        failure = click.UsageError if error.code in CALLERS_FAULTS else click.ClickException
        raise failure(str(error)) from None
    except KeyboardInterrupt:
        pass
    finally:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        server.close()


def check_exposure(host: str, has_tls: bool, has_token: bool, insecure: bool) -> None:
    if not (is_loopback(host) or (has_tls and has_token) or insecure):
        raise click.UsageError(
            f"Other machines can reach {host!r}, so it needs TLS (--tls-cert and --tls-key) and a token "
            f"(--token-file or {_TOKEN_VARIABLE}). On a network that you trust, --insecure goes without."
        )


def _rules(arguments: tuple[str, ...], fixed: dict[str, Any]) -> dict[str, list[Any]]:
    rules: dict[str, list[Any]] = {}
    for argument in arguments:
        key, _, choices = argument.partition("=")
        if not key.isidentifier() or not choices:
            raise click.UsageError(
                f"Expected KEY=VALUES, such as size=1..8 or mode=a,b, but found {argument!r}."
            )
        if key in fixed or key in ("name", "seed", "log_dir"):
            raise click.UsageError(f"{key} is fixed or is the server's own, so it cannot also be offered.")
        rules.setdefault(key, []).extend(_choice(text.strip()) for text in choices.split(","))
    return rules


def _choice(text: str) -> Any:
    """A value, or a range if ``text`` is two numbers with ".." between them."""
    ends = [_value(end) for end in text.split("..")]
    if len(ends) != 2 or not any(type(end) in (int, float) for end in ends):
        return _value(text)
    if not all(type(end) in (int, float) for end in ends) or ends[0] > ends[1]:
        raise click.UsageError(f"Expected a range from low to high, such as 1..8, but found {text!r}.")
    return {"min": ends[0], "max": ends[1]}


def _value(text: str) -> Any:
    value = typed(text)
    return value if isinstance(value, int | float | str | None) else text


def _tls(certificate: Path | None, key: Path | None) -> tuple[bytes, bytes] | None:
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise click.UsageError("TLS needs both --tls-cert and --tls-key, but only one is given.")
    try:  # gRPC would only say that it cannot listen
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise click.UsageError(
            f"Expected a PEM certificate in {certificate} and its key, with no passphrase, in {key}: {error}"
        ) from None
    return key.read_bytes(), certificate.read_bytes()


def _token(file: Path | None) -> str | None:
    token = os.environ.pop(_TOKEN_VARIABLE, None)  # removed, so that the envs' processes do not inherit it
    if file is not None:
        token = str(charset_normalizer.from_path(file, cp_isolation=["utf_8", "utf_16"]).best() or "")
    try:
        return None if token is None else checked_token(token)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
