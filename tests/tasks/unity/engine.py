"""A stand-in for a Docker engine, which the real SDK talks to. Its containers are real processes.

Its "registry" is a dict, so pulling can be tested with no network.
"""

import json
import re
import socket
import socketserver
import subprocess
import tempfile
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit


class Engine(socketserver.ThreadingUnixStreamServer):
    """``images`` and ``registry`` map names to executables."""

    daemon_threads = True

    def __init__(self, path):
        super().__init__(path, _Handler)
        self.images, self.registry, self.containers = {}, {}, {}
        self.pulls = []

    def respond(self, route, query, body):
        if route == "GET /version":
            return 200, {"ApiVersion": "1.43"}
        if match := re.fullmatch("GET /images/(.+)/json", route):
            if match[1] not in self.images:
                return 404, {"message": f"No such image: {match[1]}"}
            return 200, {"Config": {"Entrypoint": [str(self.images[match[1]])], "Cmd": ["-noaudio"]}}
        if route == "POST /images/create":
            return self._pull(f"{query['fromImage']}:{query['tag']}")
        if route == "POST /containers/create":
            self.containers[query["name"]] = _Container(self.images[body["Image"]], body)
            return 201, {"Id": query["name"]}
        method, name, verb = re.fullmatch(r"(\w+) /containers/([^/]+)/?(\w*)", route).groups()
        if name not in self.containers:
            return 404, {"message": f"No such container: {name}"}
        return (
            self.containers.pop(name).remove()
            if method == "DELETE"
            else getattr(self.containers[name], verb)()
        )

    def _pull(self, image):
        self.pulls.append(image)
        if image not in self.registry:
            return 200, {"error": f"manifest for {image} not found"}
        self.images[image] = self.registry[image]
        return 200, {"status": "Downloaded newer image"}


class _Container:
    def __init__(self, program, config):
        self.program, self.config = program, config

    def start(self):
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        # Bound but not listening, this keeps the port for the player, which also sets SO_REUSEPORT.
        self.held = socket.socket()
        self.held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self.held.bind(("127.0.0.1", 0))
        self.port = str(self.held.getsockname()[1])
        command = [self.program, *self.config["Cmd"], "--Port", self.port]
        self.process = subprocess.Popen(command, stdout=self.output, stderr=self.output)
        return 204, b""

    def json(self):
        status = self.process.poll()
        return 200, {
            "Config": {"Tty": True},
            "State": {"Running": status is None, "ExitCode": status or 0},
            "NetworkSettings": {"Ports": {"30051/tcp": [{"HostIp": "127.0.0.1", "HostPort": self.port}]}},
        }

    def logs(self):
        self.output.seek(0)
        return 200, self.output.read()

    def remove(self):
        self.process.kill()
        self.process.wait()
        self.held.close()
        self.output.close()
        return 204, b""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        route = f"{self.command} {re.sub(r'^/v[0-9.]+', '', unquote(url.path))}"
        status, answer = self.server.respond(route, dict(parse_qsl(url.query)), body)
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        if route == "POST /images/create":  # progress comes in chunks
            self.protocol_version, header = "HTTP/1.1", ("Transfer-Encoding", "chunked")
            data = b"%x\r\n%s\r\n0\r\n\r\n" % (len(data), data)
        else:
            header = ("Content-Length", len(data))
        self.send_response(status)
        self.send_header(*header)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_DELETE = do_GET

    def log_message(self, *arguments):
        pass
