"""Whatever keeps the kernels from being used, hearthd says so and answers all the same."""

import shutil

import pytest

from hearthd.runtime.llama.kernels import build, plugin
from tests.harness import run_cli


@pytest.fixture
def unbuilt(tmp_path, monkeypatch):
    """A copy of the sources, with nothing built from it yet."""
    shutil.copytree(build.SOURCES, tmp_path / "sources")
    monkeypatch.setattr(build, "SOURCES", tmp_path / "sources")
    monkeypatch.setattr("sys.prefix", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "sources"


@pytest.mark.slow
def test_they_are_on_by_default_and_a_setting_turns_them_off(server, start_server, real_model, tmp_path):
    stock = start_server(real_model, "--no-kernels", "--ctx", 512)
    assert "with hearthd's " in server.log
    assert "with llama.cpp's own CPU kernels" in stock.log
    for each in (server, stock):
        reply = each.chat("What is the capital of France?", max_tokens=12, temperature=0)
        assert "Paris" in reply.json()["choices"][0]["message"]["content"]
    doctor = ("doctor", "--model", real_model, "--port", 0, "--state-dir", tmp_path)
    assert "ok       kernels    hearthd's " in run_cli(*doctor).stdout
    assert "kernels    llama.cpp's own, because --no-kernels" in run_cli(*doctor, "--no-kernels").stdout


@pytest.mark.parametrize(
    ("compiler", "words"),
    [
        ("/no/such/c++", "Install a C++ compiler"),
        ("false", "false could not compile"),
        ('c++ "', "quotation"),
    ],
)
def test_a_failed_build_names_its_cause(unbuilt, monkeypatch, caplog, compiler, words):
    monkeypatch.setenv("CXX", compiler)
    assert plugin.install() is None
    assert words in caplog.text


def test_another_version_of_the_binding_is_not_touched(monkeypatch, caplog):
    monkeypatch.setattr(build, "version", lambda _: "0.3.39")
    assert plugin.install() is None
    assert "this is 0.3.39" in caplog.text


@pytest.mark.slow
def test_a_first_start_builds_once_and_a_wrong_or_damaged_build_is_not_used(unbuilt, monkeypatch, caplog):
    monkeypatch.setattr(build, "FLAGS", (*build.FLAGS, "-O0"))
    source = unbuilt / "attention.h"
    source.write_text(source.read_text().replace("op.cell_of(t.slice, key)", "key"))
    assert plugin.install() is None
    assert "their attention disagrees" in caplog.text

    monkeypatch.setenv("CXX", "false")
    built = build.library()
    elsewhere = unbuilt.parent / "lib/hearthd" / built.name
    elsewhere.parent.mkdir(parents=True)
    elsewhere.write_text("not a library")
    assert plugin.install() is None
    assert f"Delete {elsewhere}" in caplog.text


@pytest.mark.parametrize(
    ("lacking", "target"), [("", "avx512"), ("avx512_vnni", "avxvnni"), ("vnni", "avx2")]
)
def test_an_image_uses_the_best_kernels_that_the_cpu_can_run(tmp_path, monkeypatch, lacking, target):
    flags = [
        "avx2",
        "fma",
        "f16c",
        "bmi2",
        "avx512f",
        "avx512bw",
        "avx512dq",
        "avx512vl",
        "avx512cd",
        "avx512_vnni",
        "avx_vnni",
    ]
    present = [each for each in flags if not (lacking and lacking in each)]
    monkeypatch.setattr(build.machine, "cpu_features", lambda: [f"flags: {' '.join(present)}"])
    monkeypatch.setattr(build, "_installed_folder", lambda: tmp_path)
    monkeypatch.setattr(build, "compile_to", lambda path, *_: path.touch())
    monkeypatch.setattr(build.platform, "machine", lambda: "x86_64")
    build.build_for_any_cpu()
    assert build.library().name.startswith(f"for-{target}-")
