import pytest

from hearthd.models.find import find_model


@pytest.fixture
def find(tmp_path):
    def find(spec, progress=lambda *_: None, **options):
        places = {"cache_dir": tmp_path / "cache", "state_dir": tmp_path / "state"}
        return find_model(spec and str(spec), progress=progress, **places, **options)

    return find
