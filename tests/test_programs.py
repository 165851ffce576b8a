"""Installing the system's programs, with stand-ins for apt-get and sudo."""

import pytest

from scripts import programs, setup
from scripts.native import SetupError


class Debian:
    def __init__(self, folder):
        self._folder = folder
        self._log = folder / "calls"
        self._log.touch()
        (folder / "env").symlink_to("/usr/bin/env")
        self.add("apt-get", f'echo "$@" >> {self._log}')

    def add(self, program, script=""):
        (self._folder / program).write_text(f"#!/bin/sh\n{script}\n")
        (self._folder / program).chmod(0o755)

    def calls(self):
        return self._log.read_text().splitlines()


@pytest.fixture
def debian(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(programs.os, "geteuid", lambda: 1000)
    return Debian(tmp_path)


def test_root_installs_only_what_is_missing(debian, monkeypatch):
    monkeypatch.setattr(programs.os, "geteuid", lambda: 0)
    debian.add("ffmpeg")
    programs.install(programs.missing(programs.SPEECH))
    assert debian.calls() == ["update", "install --yes --no-install-recommends espeak-ng"]


def test_sudo_is_used_only_if_it_asks_for_no_password(debian):
    debian.add("sudo", "exit 1")
    with pytest.raises(SetupError, match=r"sudo apt-get update && sudo apt-get install .* ffmpeg espeak-ng$"):
        programs.install(programs.missing(programs.SPEECH))
    assert debian.calls() == []
    debian.add("sudo", '[ "$1" = --non-interactive ] || exec "$@"')
    programs.install(["ffmpeg"])
    assert debian.calls()[-1].endswith(" ffmpeg")


def test_a_failed_install_gives_the_command(debian, monkeypatch):
    monkeypatch.setattr(programs.os, "geteuid", lambda: 0)
    debian.add("apt-get", "exit 100")
    with pytest.raises(SetupError, match=r"(?s)failed.*sudo apt-get install .* ffmpeg"):
        programs.install(["ffmpeg"])


def test_serving_needs_no_root_for_a_compiler_but_takes_one_where_it_may(debian, tmp_path, monkeypatch):
    setup.install_programs(tmp_path / ".venv", compiles=True, speaks=False)
    assert debian.calls() == []
    monkeypatch.setattr(programs.os, "geteuid", lambda: 0)
    setup.install_programs(tmp_path / ".venv", compiles=True, speaks=False)
    assert debian.calls()[-1].endswith(" g++")


def test_a_program_that_only_root_has_on_its_path_is_not_installed_again(debian):
    assert programs.missing({"ldconfig": "libc-bin", "ffmpeg": "ffmpeg"}) == ["ffmpeg"]
