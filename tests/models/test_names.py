import pytest

from hearthd.errors import HearthError
from hearthd.models.names import choose_file, side_files_for
from hearthd.models.source import Local, Remote, parse

LISTING = [
    "README.md", "mmproj-F16.gguf", "mmproj-m-Q4_K_M.gguf", "mtp-m-Q4_0.gguf", "MTP/m-Q5_0.gguf",
    "imatrix_x.gguf",
    "m-Q2_K.gguf", "m-Q2_K_L.gguf", "m-IQ2_XS.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf",
    "m.q8_0.gguf", "m-fp16.gguf", "BF16/m-BF16-00002-of-00002.gguf", "BF16/m-BF16-00001-of-00002.gguf",
]  # fmt: skip


@pytest.mark.parametrize(
    ("spec", "meaning"),
    [
        ("o/n", Remote("o/n")),
        (' "o/n-GGUF:Q4_K_M"\n', Remote("o/n-GGUF", "Q4_K_M")),
        ("o/n:latest", Remote("o/n")),
        ("hf.co/o/n:q8_0", Remote("o/n", "q8_0")),
        ("hf://o/n/m.gguf", Remote("o/n", inside="m.gguf")),
        ("o/n/m.gguf", Remote("o/n", inside="m.gguf")),
        ("https://huggingface.co/o/n/", Remote("o/n")),
        ("https://www.huggingface.co/o/n?library=x#usage", Remote("o/n")),
        ("https://huggingface.co/o/n/tree/main", Remote("o/n")),
        ("https://huggingface.co/o/n/tree/v2/Q8_0", Remote("o/n", "", "v2", "Q8_0")),
        ("https://huggingface.co/o/n/blob/main/a%20b.gguf", Remote("o/n", inside="a b.gguf")),
        ("https://huggingface.co/o/n/resolve/main/d/m.gguf?download=true", Remote("o/n", inside="d/m.gguf")),
        ("https://huggingface.co/o/n?show_file_info=m.gguf", Remote("o/n", inside="m.gguf")),
    ],
)
def test_hub_names_and_addresses(spec, meaning):
    assert parse(spec) == meaning


def test_what_is_on_disk_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "o/n").mkdir(parents=True)
    assert parse("o/n") == parse("~/o/n/") == parse(f"file://{tmp_path}/o/n") == Local(tmp_path / "o/n")
    assert parse("o/n:F16") == Local(tmp_path / "o/n", "F16")
    assert parse("o/other") == Remote("o/other")
    with pytest.raises(HearthError, match="no file or folder"):
        parse("o/n/slip.gguf")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (" ", "empty"),
        ("llama3:8b", "owner/name"),
        ("absent/m.gguf", "no file or folder"),
        ("/absent/folder", "no file or folder"),
        ("~nobody-at-all/m", "no file or folder"),
        ("x" * 5000, "no file or folder"),
        ("a\0b", "no file or folder"),
        ("https://example.invalid/m.gguf", "huggingface.co only"),
        ("https://huggingface.co/datasets/o/n", "not the address of a model"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_bad_names_are_explained(spec, cause):
    with pytest.raises(HearthError, match=cause):
        parse(spec)


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("", "m-Q4_K_M.gguf"),
        ("q2_k", "m-Q2_K.gguf"),
        ("Q2_K_L", "m-Q2_K_L.gguf"),
        ("Q8_0", "m.q8_0.gguf"),
        ("F16", "m-fp16.gguf"),
        ("BF16", "BF16/m-BF16-00001-of-00002.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("m-IQ2_XS.gguf", "m-IQ2_XS.gguf"),
    ],
)
def test_tags_choose_files(tag, file):
    assert choose_file(LISTING, tag, embedding=False, location="o/n") == file


def test_defaults():
    assert choose_file(LISTING, "", embedding=True, location="o/n") == "m-fp16.gguf"
    for only in ("m.gguf", "m-MTP-Q4_K_M.gguf", "m-IQ2_XS-imatrix.gguf"):
        assert choose_file(["mmproj-Q4_K_M.gguf", only], "", embedding=False, location="o/n") == only


@pytest.mark.parametrize(
    ("offered", "chosen"),
    [
        ("BF16 Q3_K", "Q3_K"),
        ("BF16 UD-Q5_K_XL", "UD-Q5_K_XL"),
        ("F16 Q8_0 Q4_1", "Q4_1"),
        ("F32 IQ1_S IQ2_M Q3_K_S Q3_K_L", "Q3_K_L"),
        ("F16 Q2_K IQ1_S", "F16"),  # A small model is of little use at two bits.
        ("F16 TQ2_0", "TQ2_0"),
        ("BF16 Q2_K Q8_0", "Q8_0"),
        ("F16 Q4_0_4_4", "F16"),  # llama.cpp no longer reads that type.
    ],
)
def test_a_quantized_file_is_chosen_before_a_full_one(offered, chosen):
    listing = [f"m-{each}.gguf" for each in offered.split()]
    assert choose_file(listing, "", embedding=False, location="o/n") == f"m-{chosen}.gguf"


@pytest.mark.parametrize(
    ("model", "rest", "chosen"),
    [
        ("m-Q4_0.gguf", "vision/mmproj-F16.gguf vision/mmproj-Q8_0.gguf", "vision/mmproj-Q8_0.gguf"),
        ("m-Q4_0.gguf", "mmproj/f16.gguf", "mmproj/f16.gguf"),
        ("UD-Q4_K_XL/m-UD-Q4_K_XL.gguf", "BF16/m-BF16.gguf BF16/mmproj.gguf", "BF16/mmproj.gguf"),
        ("4B/model.gguf", "mmproj-Q8_0.gguf 4B/mmproj-F16.gguf", "4B/mmproj-F16.gguf"),
        ("4B/model.gguf", "2B/model.gguf 2B/vision/mmproj.gguf", None),
        ("m-4B.gguf", "m-2B.gguf p/mmproj-m-2B-Q8_0.gguf p/mmproj-m-4B-F16.gguf", "p/mmproj-m-4B-F16.gguf"),
        ("m-4B.gguf", "m-2B.gguf mmproj-m-2B.gguf", None),
        ("tuned.gguf", "mmproj-base-F16.gguf", "mmproj-base-F16.gguf"),
    ],
)
def test_a_repositorys_projector_may_be_in_any_folder_unless_it_is_another_models(model, rest, chosen):
    assert next(iter(side_files_for(model, [model, *rest.split()])), None) == chosen


@pytest.mark.parametrize("tag", ["Q4_0", "Q5_0", "Q4", "Q4_K_MM"])
def test_an_unknown_tag_lists_the_models_and_no_side_files(tag):
    with pytest.raises(
        HearthError, match=r"offers BF16, F16, IQ2_XS, Q2_K, Q2_K_L, Q4_K_M, Q4_K_XL, Q8_0\.$"
    ):
        choose_file(LISTING, tag, embedding=False, location="o/n")


def test_safetensors_are_converted_only_for_what_no_gguf_offers():
    listing = ["config.json", "model.safetensors", "m-Q8_0.gguf"]
    assert choose_file(listing, "Q8_0", embedding=False, location="o/n") == "m-Q8_0.gguf"
    assert choose_file(listing, "f16", embedding=False, location="o/n") is None
    with pytest.raises(HearthError, match=r"offers F16, Q4_0, Q4_K_M, Q8_0\. For another, use a GGUF"):
        choose_file(listing, "Q5_K_M", embedding=False, location="o/n")
    with pytest.raises(HearthError, match="Use a GGUF"):
        choose_file(["config.json", "pytorch_model.bin"], "", embedding=False, location="o/n")
