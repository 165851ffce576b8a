import socket

import pytest

from hearthd.cli.doctor import compare_features
from hearthd.errors import HearthError
from tests.harness import run_cli


@pytest.fixture
def doctor(tmp_path):
    def run(*flags, **env):
        place = ["--host", "127.0.0.1", "--port", 0, "--state-dir", tmp_path / "state"]
        return run_cli("doctor", *place, *flags, env={"XDG_CACHE_HOME": tmp_path / "cache", **env})

    return run


def test_a_sound_machine_passes_and_no_key_is_shown(doctor, tiny_model):
    result = doctor("--model", tiny_model, "--ctx", 512, HEARTHD_API_KEY="a-secret")
    assert result.returncode == 0, result.stdout
    for fact in ("ctx = 512", "api_key = (hidden)", "llama-cpp-python", "CPU:", "context 512, "):
        assert fact in result.stdout
    assert "a-secret" not in result.stdout


def test_nothing_is_downloaded_or_written(doctor, tmp_path):
    result = doctor("--model", "family/tiny", HF_HUB_OFFLINE=1)
    assert "family/tiny is not ready yet" in result.stdout
    assert result.returncode == 0
    assert not list(tmp_path.iterdir())


def test_every_problem_is_listed_with_its_fix(doctor, tiny_model, tmp_path):
    (tmp_path / "state").touch()
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        flags = ["--port", taken.getsockname()[1], "--tls-cert", tiny_model, "--tls-key", tiny_model]
        result = doctor(*flags, "--model", tmp_path / "absent.gguf", "--device", "abacus")
    problems = dict(line.split(None, 2)[1:] for line in result.stdout.splitlines() if "PROBLEM" in line)
    assert list(problems) == ["port", "TLS", "state", "devices", "model"]
    assert "Choose another --port" in problems["port"]
    assert (result.returncode, result.stderr.splitlines()[0]) == (1, "hearthd: found 5 problems.")


def test_a_context_too_big_for_memory_is_a_problem(doctor, real_model):
    result = doctor("--model", real_model, "--ctx", 1 << 24, "--kv-type", "f32")
    assert result.returncode == 1
    assert "Lower it" in result.stdout


def test_the_build_is_compared_with_the_cpu():
    assert compare_features({"AVX"}, {"avx", "avx2"}) == ["AVX2"]
    with pytest.raises(HearthError, match="needs AVX512"):
        compare_features({"AVX2", "AVX512"}, {"avx2"})
