import ipaddress
from pathlib import Path

import pytest

import settings
from hearthd.errors import HearthError
from scripts import settings_doc
from tests.harness import run_cli

TOML = 'port = 1\nctx = 512\nthreads = 3\ncors-origin = ["https://a.test"]\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, encoding):
    config = tmp_path / "hearthd.toml"
    config.write_bytes(TOML.replace("\n", "\r\n").encode(encoding))
    loaded = settings.load({"config": str(config), "port": "3"}, {"HEARTHD_PORT": "2", "HEARTHD_CTX": "1024"})
    assert (loaded.port, loaded.ctx, loaded.threads, loaded.batch) == (3, 1024, 3, 512)
    assert loaded.cors_origin == ("https://a.test",)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("cors_origin", "HTTPS://A.test/, http://b.test:80", ("https://a.test", "http://b.test")),
        ("cors_origin", '["https://a.test"]', ("https://a.test",)),
        ("state_dir", "~/x", Path.home() / "x"),
        ("tensor_split", "3, 1", (3.0, 1.0)),
        ("trust_network", "192.168.1.7/24", (ipaddress.ip_network("192.168.1.0/24"),)),
        ("cache_ram", "1.5 GiB", 3 << 29),
        ("cache_disk", "off", 0),
        ("gpu_layers", "all", None),
        ("mmap", "no", False),
        ("kv_type", "Q8_0", "q8_0"),
        ("api_key", "secret\n", "secret"),
    ],
)
def test_values_as_people_write_them(name, text, value):
    assert getattr(settings.load({}, {f"HEARTHD_{name.upper()}": text}), name) == value


@pytest.mark.parametrize(
    ("toml", "words"),
    [
        ("modle = 'x'", "modle in .* is not a setting. Did you mean model?"),
        ("port = 70000", "port in .*65535"),
        ("threads = true", "threads in .*number"),
        ("cache_ram = 512", "cache_ram in .*unit"),
        ("cors_origin = 'a.test'", "not an origin"),
        ("trust_network = 'home'", "trust_network in "),
        ("api_key = ''", "api_key in "),
        ("tls_cert = 'a'", "go together"),
        ("ctx = 512\nCTX = 1024", "twice"),
        ("port =", "not valid TOML.*line 1"),
    ],
)
def test_bad_settings_are_named(tmp_path, toml, words):
    (tmp_path / "a.toml").write_text(toml + "\n")
    with pytest.raises(HearthError, match=words):
        settings.load({}, {"HEARTHD_CONFIG": str(tmp_path / "a.toml")})


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        (["--thread", "2"], {}, "--threads"),
        (["--ctx", "big"], {}, "--ctx"),
        ([], {"HEARTHD_PROT": 1}, "HEARTHD_PROT"),
    ],
)
def test_the_command_exits_with_one_line(flags, env, words):
    result = run_cli(*flags, env=env)
    (line,) = result.stderr.splitlines()
    assert result.returncode != 0
    assert words in line


def test_the_settings_page_is_up_to_date():
    assert settings_doc.PAGE.read_text() == settings_doc.render(), "run `make docs`"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cache_ram", "2G"),
        ("cache_disk", "512M"),
        ("model_memory", "12G"),
        ("model_memory", "RAM=1.5G,CUDA0=6G"),
        ("idle_unload", "90m"),
        ("trust_admin", "on"),
        ("trust_network", "10.0.0.0/8, 192.168.1.0/24"),
    ],
)
def test_a_value_is_shown_as_it_was_written(name, text):
    assert settings.as_written(name, getattr(settings.load({name: text}, {}), name)) == text
