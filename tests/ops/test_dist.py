import re
import shutil
import sys
import tomllib
import zipfile

import pytest

from tests.harness import ROOT, clean_environment
from tests.models.checkpoints import write_checkpoint
from tests.ops.kit import borrowing_venv, need, run
from tests.pictures.kit import asking, noise, picture_part, write_projector


def sight(folder):
    return "--projector", write_projector("qwen2vl_merger", folder / "mmproj.gguf")


def assert_serves(server):
    assert server.chat(asking(picture_part(noise(1)), "What?")).status_code == 200
    assert server.metric("encoded_tiles_total") == 1
    assert server.chat("Hello", ignore_eos=True).json()["usage"]["completion_tokens"] == 4
    assert "with hearthd's " in server.log  # Its kernels.
    for name in ("main.js", "page.css", "icon.svg"):
        assert server.http.get(f"/web/{name}").content == (ROOT / "hearthd/web" / name).read_bytes()


@pytest.mark.slow
def test_the_one_file_converts_a_model_and_answers_on_its_own(dist, tmp_path, start_server):
    # Converting takes a child process, which must find the package and not the script of the same name.
    shutil.copy(dist / "hearthd.py", tmp_path)
    model = write_checkpoint(tmp_path / "model", hidden_size=64)
    command, env = (sys.executable, "hearthd.py"), {"XDG_CACHE_HOME": tmp_path / "cache", "UV": None}
    assert_serves(start_server(model, *sight(tmp_path), command=command, cwd=tmp_path, env=env))
    refusal = run(*command, check=False, cwd=tmp_path, env=clean_environment(**env, HEARTHD_QQQ=1))
    assert "`python hearthd.py --help`" in refusal.stderr


def test_the_one_file_runs_without_a_writable_cache(dist):
    env = clean_environment(XDG_CACHE_HOME=dist / "hearthd.py")
    assert run(sys.executable, dist / "hearthd.py", "--version", env=env).stdout.startswith("hearthd ")


def test_the_one_file_declares_its_dependencies_and_names_the_fix_without_them(dist):
    header = re.search(r"(?ms)^# /// script\n(.*?)^# ///$", (dist / "hearthd.py").read_text())[1]
    declared = tomllib.loads(re.sub(r"(?m)^# ", "", header))["dependencies"]
    assert declared == re.findall(r"(?m)^[^#\s]+", (ROOT / "requirements.txt").read_text())
    bare = run(sys.executable, "-S", dist / "hearthd.py", check=False)
    assert bare.returncode == 1
    assert "uv run" in bare.stderr


def test_the_wheel_holds_every_file_under_two_names(dist):
    names = set(zipfile.ZipFile(next(dist.glob("*.whl"))).namelist())
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"hearthd", "hearthd_app"}
    files = (path for path in (ROOT / "hearthd").rglob("*") if path.is_file() and path.suffix != ".pyc")
    assert {str(path.relative_to(ROOT)) for path in files} <= names


def git_url(folder):
    """A repository of the working tree, since that is what is under test."""
    need("git")
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist", "tests"))
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org")
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "-m", "Test")
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installation_answers_outside_the_checkout(source, dist, tmp_path, start_server, tiny_model):
    venv = tmp_path / "venv"
    packages = borrowing_venv(sys.executable, venv)
    wanted = next(dist.glob("*.whl")) if source == "wheel" else git_url(tmp_path / "repository")
    run(venv / "bin/python", "-m", "pip", "install", "--no-deps", "--no-compile", wanted, cwd=tmp_path)
    metadata = next(packages.glob("hearthd-*/METADATA")).read_text()
    assert "Requires-Dist: llama-cpp-python==" in metadata
    assert_serves(start_server(tiny_model, *sight(tmp_path), command=[venv / "bin/hearthd"], cwd=tmp_path))
