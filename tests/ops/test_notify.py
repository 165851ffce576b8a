import asyncio
import time

from hearthd.ops import systemd
from tests.harness import run_cli


def test_the_watchdog_is_fed_while_the_event_loop_runs_even_if_a_model_is_stuck(
    start_server, tiny_model, notifications
):
    server = start_server(tiny_model, env={"NOTIFY_SOCKET": notifications.address, "WATCHDOG_USEC": 200_000})
    [model] = server.model_processes()
    model.suspend()
    notifications.wait_for("WATCHDOG=1", len(notifications.starting("WATCHDOG=1")) + 6)
    model.resume()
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

    asyncio.run(systemd.wait_for_cache(asyncio.to_thread(close), tmp_path))


def test_a_journal_variable_that_was_only_inherited_does_not_hide_the_first_key(start_server, tiny_model):
    server = start_server(tiny_model, env={"HEARTHD_API_KEY": None, "JOURNAL_STREAM": "0:0"})
    assert "Your first API key" in server.log
