import asyncio
import threading
import time
from types import SimpleNamespace

from hearthd.ops import systemd
from tests.harness import run_cli, wait_until


def test_the_watchdog_is_fed_only_while_the_engine_moves(start_scripted, notifications):
    server = start_scripted(env={"NOTIFY_SOCKET": notifications.address, "WATCHDOG_USEC": 400_000})
    notifications.wait_for("WATCHDOG=1", 6)  # Idle for longer than the period.
    assert "has not moved" not in server.log

    server.say("a", delay=1.2)
    request = threading.Thread(target=server.chat, args=["Go"], kwargs={"max_tokens": 1})
    request.start()
    wait_until(lambda: server.log.count("has not moved") >= 2)
    fed = len(notifications.starting("WATCHDOG=1"))
    wait_until(lambda: server.log.count("has not moved") >= 5)
    assert len(notifications.starting("WATCHDOG=1")) == fed
    request.join()
    notifications.wait_for("WATCHDOG=1", fed + 1)
    assert server.stop() == 0
    assert "Traceback" not in server.log


def test_a_failed_start_is_the_status_and_never_ready(tmp_path, notifications):
    env = {"NOTIFY_SOCKET": notifications.address}
    place = ["--host", "127.0.0.1", "--port", 0, "--state-dir", tmp_path]
    assert run_cli(*place, "--model", tmp_path / "absent.gguf", env=env).returncode == 1
    notifications.wait_for("STATUS=failed: There is no file")
    assert not notifications.starting("READY")


def test_a_stop_gets_more_time_only_while_the_cache_is_written(tmp_path, notifications, monkeypatch):
    monkeypatch.setenv("NOTIFY_SOCKET", notifications.address)
    monkeypatch.setattr(systemd, "_FLUSH_CHECK_SECONDS", 0.02)

    def close():
        time.sleep(0.2)
        assert not notifications.starting("EXTEND_TIMEOUT_USEC")
        (tmp_path / "block.kv").touch()
        notifications.wait_for("EXTEND_TIMEOUT_USEC")

    service = SimpleNamespace(options=SimpleNamespace(prompt_cache_dir=tmp_path), close=close)
    asyncio.run(systemd.close(service))


def test_a_journal_variable_that_was_only_inherited_does_not_hide_the_first_key(start_server, tiny_model):
    server = start_server(tiny_model, env={"HEARTHD_API_KEY": None, "JOURNAL_STREAM": "0:0"})
    assert "Your first API key" in server.log
