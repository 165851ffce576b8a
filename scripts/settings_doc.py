"""Writes docs/settings.md from settings.py."""

from pathlib import Path

import settings

PAGE = Path(__file__).resolve().parent.parent / "docs" / "settings.md"

INTRODUCTION = """\
# Settings

<!-- Written by `make docs` from settings.py. -->

Each setting is a flag (`--cors-origin`), a variable (`HEARTHD_CORS_ORIGIN`) and a key of a TOML file
(`cors_origin`). A flag beats a variable, which beats the file. Name the file with `--config` or
`HEARTHD_CONFIG`:

```toml
model = "HuggingFaceTB/SmolLM2-360M-Instruct"
ctx = 4096
cors_origin = ["https://chat.example.org"]
```

For a list, repeat the flag or separate the values with commas (`--model` is only repeated). A switch is
turned off with `--no-mmap`, `HEARTHD_MMAP=false` or `mmap = false`. Relative paths start at the working
directory. A setting that is misspelt or out of range stops the start with one line that names it. `worker`
takes its host and port from flags alone. A model may have
[options of its own](models.md#a-models-own-options).

| Flag | Meaning | Default |
|---|---|---|
"""


def render() -> str:
    rows = []
    for name, field in settings.Settings.model_fields.items():
        if name in settings.TABLES:
            continue
        meaning = f"{field.description}{' (a list)' if settings.is_list(name) else ''}".replace("*", r"\*")
        rows.append(f"| `{settings.flag_of(name)}` | {meaning} | {settings.default_of(name)} |\n")
    return INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(render())
