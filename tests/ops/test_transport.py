"""TLS, inherited sockets and a reverse proxy."""

import os
import re
import shutil
import socket
import ssl
import subprocess

import httpx
import pytest

from hearthd.http.tls import own_certificate
from settings import Settings
from tests.harness import APP, KEY, ROOT, clean_environment, run_cli, sse_data, user, wait_until
from tests.ops.kit import ACTIVATE, HELLO, free_port, need, run, running
from tests.speech.kit import port_of

AUTH = {"authorization": f"Bearer {KEY}"}


def chat_when_ready(client):
    wait_until(lambda: client.get("/health").status_code == 200)
    return client.post("/v1/chat/completions", json=HELLO, headers=AUTH)


def test_tls_serves_a_chat_and_refuses_plain_http(start_server, tiny_model, certificate):
    chain, key = certificate
    flags = ["--tls-cert", chain, "--tls-key", key]
    server = start_server(tiny_model, *flags, wait=False)
    assert server.url.startswith("https://")
    with pytest.raises(httpx.TransportError):
        httpx.get(server.url.replace("https", "http"), trust_env=False)
    trust = ssl.create_default_context(cafile=chain)
    with httpx.Client(base_url=server.url, verify=trust, trust_env=False) as client:
        assert chat_when_ready(client).status_code == 200
        stream = client.post("/v1/chat/completions", json=HELLO | {"stream": True}, headers=AUTH)
        assert stream.text.endswith("data: [DONE]\n\n")
    port = server.url.rpartition(":")[2]
    doctor = server.cli("doctor", "--host", "127.0.0.1", "--port", port, "--model", tiny_model, *flags)
    assert f"hearthd is running at {server.url}" in doctor.stdout
    assert "Traceback" not in server.log


def served_certificate(server):
    return ssl.get_server_certificate(("127.0.0.1", port_of(server, "HTTPS")))


def test_https_beside_http_keeps_its_own_certificate_until_it_is_old(start_server, tiny_model):
    server = start_server(tiny_model, "--https-port", 0, name="home")
    trust = ssl.create_default_context(cadata=(first := served_certificate(server)))
    url = f"https://localhost:{port_of(server, 'HTTPS')}"
    with httpx.Client(base_url=url, verify=trust, trust_env=False) as client:
        assert chat_when_ready(client).status_code == server.chat("Hi").status_code == 200
        assert server.stop() == 0 and "WARNING" not in server.log
    server = start_server(tiny_model, "--https-port", 0, name="home")
    assert served_certificate(server) == first
    os.utime(*(server.state_dir / "tls").iterdir(), (0, 0))
    wait_until(lambda: served_certificate(server) != first)
    assert "Traceback" not in server.log


def test_a_recreated_container_keeps_a_certificate_that_names_the_public_url(monkeypatch, tmp_path):
    monkeypatch.setenv("INVOKED_AS", "docker exec hearthd hearthd")
    settings = Settings(state_dir=tmp_path, host="0.0.0.0", public_url="https://home.example:8443")
    certificates = set()
    for number in (2, 3):
        monkeypatch.setattr(socket, "gethostname", lambda number=number: f"container{number}")
        monkeypatch.setattr("hearthd.http.transport._lan_address", lambda number=number: f"172.17.0.{number}")
        certificates.add(own_certificate(settings))
    [path] = certificates
    assert "DNS:home.example" in subprocess.check_output(["openssl", "x509", "-text", "-in", path], text=True)


def test_a_given_certificate_is_reloaded_once_it_is_whole(start_server, tiny_model, certificate, tmp_path):
    chain, key = (shutil.copy(each, tmp_path / name) for each, name in zip(certificate, "ab", strict=True))
    server = start_server(tiny_model, "--https-port", 0, "--tls-cert", chain, "--tls-key", key)
    first, renewed = served_certificate(server), own_certificate(Settings(state_dir=tmp_path))
    shutil.copy(renewed, chain)
    wait_until(lambda: "earlier certificate stays" in server.log)
    assert served_certificate(server) == first == certificate[0].read_text()
    shutil.copy(renewed, key)
    wait_until(lambda: served_certificate(server) in renewed.read_text())


def test_a_certificate_without_its_key_is_refused(certificate, tmp_path):
    chain, _ = certificate
    place = ["--host", "127.0.0.1", "--port", 0, "--state-dir", tmp_path]
    result = run_cli(*place, "--tls-cert", chain, "--tls-key", chain)
    assert result.returncode == 1
    assert "matching pair" in result.stderr


@pytest.mark.parametrize("kind", ["tcp", "unix"])
@pytest.mark.slow
def test_an_inherited_socket_outlives_a_restart(kind, open_folder, tiny_model):
    if kind == "tcp":
        listener = socket.create_server(("127.0.0.1", 0))
        place = {"base_url": f"http://127.0.0.1:{listener.getsockname()[1]}"}
    else:
        path = str(open_folder / "socket")
        listener = socket.create_server(path, family=socket.AF_UNIX)
        place = {"base_url": "http://localhost", "transport": httpx.HTTPTransport(uds=path)}
    flags = ["--model", tiny_model, "--threads", 1, "--state-dir", open_folder, "--host", "127.0.0.1"]
    options = {"stdin": listener, "log": open_folder / "log", "env": clean_environment(HEARTHD_API_KEY=KEY)}
    with listener, httpx.Client(**place, timeout=30, trust_env=False) as client:
        for _ in range(2):
            # The first request goes out before the server is up, and waits in the socket.
            with running(*ACTIVATE, *APP, *flags, **options) as server:
                assert chat_when_ready(client).status_code == 200
            assert server.returncode == 0


def test_an_inherited_socket_that_is_not_listening_is_refused(tmp_path):
    flags = ["--host", "127.0.0.1", "--port", 0, "--state-dir", tmp_path]
    with socket.socket() as idle:
        result = run(*ACTIVATE, *APP, *flags, stdin=idle, check=False)
    assert "exactly one ListenStream" in result.stderr


@pytest.mark.slow
def test_the_documented_nginx_block_streams(start_scripted, tmp_path):
    need("nginx")
    server, port = start_scripted("--trust-network", "127.0.0.1"), free_port()
    block = re.search(r"(?s)```nginx\n(.*?)```", (ROOT / "docs/deploy.md").read_text())[1]
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (tmp_path / "nginx.conf").write_text(
        "daemon off; master_process off; pid pid; events {} http { access_log off;"
        + "".join(f"{kind}_temp_path temporary;" for kind in kinds)
        + f"server {{ listen 127.0.0.1:{port}; {block.replace('http://127.0.0.1:8080', server.url)} }} }}"
    )
    nginx = ("nginx", "-p", tmp_path, "-e", "stderr", "-c", "nginx.conf")
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False)
    with running(*nginx, log=tmp_path / "nginx.log"), client:
        wait_until((tmp_path / "pid").exists, 10)
        assert client.post("/v1/chat/completions", json=HELLO).status_code == 401  # The proxy is not trusted.
        server.say("word " * 400, delay=0.2)
        body = {"messages": user("Go"), "stream": True}
        with client.stream("POST", "/v1/chat/completions", json=body, headers=AUTH) as reply:
            events = sse_data(reply)
            next(event for event in events if event["choices"][0]["delta"].get("content"))
            assert server.metric("running") == 1  # Text came through while the answer was being written.
        server.wait_idle()  # Hanging up on the proxy ended the answer, which had minutes to go.
