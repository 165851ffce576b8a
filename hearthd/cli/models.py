"""The `model` commands. They change the catalog, which a running server watches."""

import argparse
import contextlib
import difflib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import settings as config
from hearthd import installed, machine
from hearthd.cli import invocation
from hearthd.cli.flags import metavar_of
from hearthd.cli.output import ProgressBar, moment, print_table
from hearthd.errors import HearthError
from hearthd.hosting.memory import ram_limits, spare_ram
from hearthd.hosting.model import offline_row
from hearthd.hosting.status import StatusFile
from hearthd.models import assistants, catalog, catalog_edit, options, other_stores, removal, suggest
from hearthd.models.catalog import Entry
from hearthd.models.files import in_words, plan_in_words
from hearthd.models.find import checked, store_in
from hearthd.models.source import Local, parse
from hearthd.protocol.messages import ModelInfo
from hearthd.protocol.plans import RAM
from hearthd.store.libraries import LibraryStore
from settings import Settings

_ALIASES = {"pinned": ["--pin"], "libraries": ["--library"]}
_PREFIX = "option_"  # The same flags before `model` are the server's, and must not be stored.


def add_option_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the model's own options")
    fields = Settings.model_fields | options.Own.model_fields
    for name in options.NAMES:
        text = fields[name].description if name in fields else "For requests that do not set it"
        details: dict[str, Any] = {"metavar": metavar_of(name)}
        if name == "pinned":
            details = {"action": argparse.BooleanOptionalAction}
        elif name in ("stop", "libraries") or (name in options.PROCESS and config.is_list(name)):
            details["action"] = "append"
        flags = [config.flag_of(name), *_ALIASES.get(name, [])]
        text = str(text).replace("the default model", "this model").replace("The default", "This")
        group.add_argument(*flags, dest=_PREFIX + name, default=argparse.SUPPRESS, help=text, **details)


class _View:
    """The models as the running server has them, or else as one started with these settings would."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._database = invocation.open_database(settings)
        self._status_file = StatusFile(settings.state_dir)
        self.refresh()

    def refresh(self) -> None:
        """Waits until a running server has read the latest change."""
        saved = catalog.read(self._database)
        status = self._status_file.running(saved.revision)
        self.served = status is not None and status.revision >= 0
        if status and self.served:
            self.rows = status.rows
            self.entries = [Entry.from_json(row) for row in self.rows]
            the_servers = {
                "model_memory": status.model_memory,
                "draft_model": status.draft_model,
                "projector": Path(status.projector) if status.projector else None,
            }
            self.settings = self.settings.model_copy(update=the_servers)
            self.limits = ram_limits(self.settings, status.spare_ram)
            return
        self.entries = catalog.without_downloads(self.settings, saved)
        defaults = catalog.defaults_among(self.entries, saved)
        used = {row["name"]: row["last_used"] for row in self._status_file.last().rows}
        self.rows = [
            offline_row(entry, default=entry in defaults, last_used=used.get(entry.name))
            for entry in self.entries
        ]
        self.limits = ram_limits(self.settings, spare_ram())

    def notices(self) -> dict[str, list[str]]:
        """The notices about each model's libraries, by the model's name."""
        saved = catalog.read(self._database)
        assistants.record(self._database, self.entries, saved)
        libraries = LibraryStore(self._database).every()
        entries = [catalog.with_assistant_records(entry, saved) for entry in self.entries]
        return {entry.name: assistants.notices(entry, libraries) for entry in entries}

    def copy_libraries(self, original: Entry, name: str) -> None:
        ids = catalog.with_assistant_records(original, catalog.read(self._database)).library_ids
        assistants.bind_libraries(self._database, name, ids)

    def named(self, name: str) -> Entry:
        for entry in self.entries:
            if catalog.normal(entry.name) == catalog.normal(name):
                return entry
        near = difflib.get_close_matches(name, [entry.name for entry in self.entries], 1)
        hint = f"Did you mean {near[0]}?" if near else "`python app.py model list` shows the names."
        raise HearthError(f"there is no model named {name!r} in {self.settings.state_dir}. {hint}")

    def put(self, entry: Entry, repo: str = "", *, must_see: bool = False) -> ModelInfo:
        return catalog_edit.add(self.settings, entry, self.entries, self.limits, repo, must_see=must_see)

    def name_for(self, entry: Entry) -> str:
        """The entry's own name, unless a different model has that name."""
        identity = {entry.file.path, entry.source}
        others = [other for other in self.entries if identity.isdisjoint({other.file.path, other.source})]
        return catalog.free_name(entry, others)


def add(settings: Settings, args: argparse.Namespace) -> None:
    name = catalog_edit.check_name(args.name) if args.name is not None else None
    wanted = _given_options(args)
    view = _View(settings)
    _fetch_draft_model(wanted, view)
    source = _absolute(args.spec)
    # The name of a model that is already there makes a second name for the same weights.
    known = None if Path(source).is_absolute() else catalog.find_entry(view.entries, source)
    if known and known.file.size:
        file = known.file
        inherited = known.options.given
        source = known.source
    else:
        with contextlib.closing(ProgressBar()) as bar:
            try:
                file, inherited = catalog.locate(source, settings.state_dir, bar.show)
            except KeyboardInterrupt:
                raise HearthError("stopped. The same command goes on from here.") from None
    entry = catalog_edit.with_options(Entry(file, source), inherited | wanted, f"{{}} of {file.name}")
    entry = catalog.renamed(entry, name or view.name_for(entry))
    if known:
        view.copy_libraries(known, entry.name)
    info = view.put(entry, catalog.hub_repository(source), must_see="projector" in wanted)
    view.refresh()
    print(f"Added {entry.name} ({entry.kind}, {in_words(file.size)}): {plan_in_words(info.plan)}.")
    if entry.kind == "transcription":
        print(
            "A phone gives its microphone only to HTTPS. Turn it on under Set-up, or with --https-port 8443."
        )


def _fetch_draft_model(given: dict[str, Any], view: _View) -> None:
    if "draft_model" in given:
        known = catalog.find_entry(view.entries, given["draft_model"])
        if known:
            given["draft_model"] = known.source
    with contextlib.closing(ProgressBar()) as bar:
        catalog.fetch_draft_model(given.get("draft_model"), view.settings.state_dir, bar.show)


def import_all(settings: Settings, args: argparse.Namespace) -> None:
    view = _View(settings)
    found = list(other_stores.everything())
    if not found:
        locations = ", ".join(map(str, [*other_stores.ollama_folders(), *other_stores.lm_studio_folders()]))
        raise HearthError(
            f"there are no models in {locations}. If Ollama's are elsewhere, set OLLAMA_MODELS."
        )
    for model in found:
        try:
            if isinstance(model, HearthError):
                raise model
            entry = Entry(checked(model.path, model.name), model.source)
            entry = catalog_edit.with_options(
                catalog.renamed(entry, view.name_for(entry)), model.options, "its {}"
            )
            known = next(
                (other for other in view.entries if (other.name, other.source) == (entry.name, entry.source)),
                None,
            )
            copied = known and known.file.path.parent == store_in(machine.cache_home())
            if copied or (known and known.file.path == entry.file.path and not args.copy):
                print(f"Already there: {entry.name}")
                continue
            view.put(entry)
            if args.copy:
                entry = catalog_edit.own_copy(entry)
                view.put(entry)
            view.entries.append(entry)
            print(f"Added {entry.name} ({entry.kind}, {in_words(entry.file.size)})", flush=True)
        except HearthError as error:
            name = "a model" if isinstance(model, HearthError) else model.name
            print(f"Left out {name}: {invocation.reword(error.message)}", flush=True)
    view.refresh()


def show(settings: Settings, args: argparse.Namespace) -> None:
    view = _View(settings)
    notices = view.notices()
    rows: list[dict[str, Any]] = [row | {"notices": notices[row["name"]]} for row in view.rows]
    if args.json:
        print(json.dumps([row | {"last_used": moment(row["last_used"], "seconds")} for row in rows]))
        return
    if not rows:
        print(f"There are no models in {settings.state_dir}. `model add SOURCE` adds one.")
        return
    print_table(
        ["name", "kind", "size", "state", "memory", "last used", "default", "options"],
        list(map(_cells, rows)),
    )
    for row in rows:
        for sentence in filter(None, [row["problem"], *row["notices"]]):
            print(f"\n{row['name']}: {invocation.reword(sentence)}")


def show_suggestions(settings: Settings, args: argparse.Namespace) -> None:
    view = _View(settings)
    speed = suggest.cpu_speed(settings.threads or machine.thread_count())
    defaults = [row["name"] for row in view.rows if row["default"]]
    rows = suggest.suggestions(speed, view.limits.by_device[RAM], view.entries, defaults)
    if args.json:
        print(json.dumps(rows))
        return
    chat = [row for row in rows if row["kind"] == "chat"]
    print_table(
        ["chat model", "download", "fits", "reads", "writes", "added", "note"], list(map(_speeds, chat))
    )
    print("\nSpeeds are estimates for this CPU, in tokens a second. People read about 6.")
    if not speed.was_quiet:
        print("The machine was busy while it was timed, so they are too low. Run this again when it is idle.")
    if machine.gpu_makers():
        print("A build for this machine's GPU would be faster, and would have its memory too.")
    print()
    print_table(
        ["other model", "download", "added", "note"],
        [
            [row["source"], in_words(row["download"]), bool(row["added_as"]), row["note"]]
            for row in rows
            if row not in chat
        ],
    )
    best = next((row for row in chat if row["suits"]), None)
    has_as_good = best and any(row["default"] for row in chat[: chat.index(best) + 1])
    if best and speed.was_quiet and not has_as_good:
        print(f"\nThe best that is quick here is {best['name']}. If the hub refuses it, take the next.")
        if not best["added_as"]:
            print(" ", installed.command(settings, "model", "add", best["source"], "--name", best["name"]))
        print(" ", installed.command(settings, "model", "default", best["added_as"] or best["name"]))


def _speeds(row: dict[str, Any]) -> list[object]:
    fits = "yes" if row["fits"] else "no"
    added = bool(row["added_as"])
    return [
        row["source"],
        in_words(row["download"]),
        fits,
        row["reading"],
        row["writing"],
        added,
        row["note"],
    ]


def change(settings: Settings, args: argparse.Namespace) -> None:
    changes = _given_options(args)
    unset = [name.lstrip("-").replace("-", "_") for name in args.unset]
    if unknown := [name for name in unset if name not in options.NAMES]:
        raise HearthError(f"--unset: {unknown[0]} is not an option. `model set --help` lists them.")
    if not changes and not unset:
        raise HearthError("nothing to change. `model set --help` lists the options.")
    view = _View(settings)
    entry = view.named(args.name)
    _fetch_draft_model(changes, view)
    kept = {name: value for name, value in entry.options.given.items() if name not in unset}
    entry = replace(entry, options=options.read_options(kept | changes, "{}"))
    process_options = set(options.PROCESS) - {"idle_unload"}
    worker_in_use = view.served and "rpc" in entry.options.given  # A busy worker would not answer the check.
    if changes.keys() & process_options and not worker_in_use:
        catalog_edit.verify(entry, view.settings, view.limits, must_see="projector" in changes)
    catalog_edit.set_options(settings.state_dir, entry.name, changes, unset)
    view.refresh()
    print(f"Changed {entry.name}.", *view.notices().get(entry.name, ()))


def make_default(settings: Settings, args: argparse.Namespace) -> None:
    view = _View(settings)
    entry = view.named(args.name)
    if not (entry.is_not_ready or entry.file.path.exists()):
        raise HearthError(f"{entry.name}'s file is missing: {entry.file.path}. Put it back, or add it again.")
    catalog_edit.set_default(settings.state_dir, entry)
    view.refresh()
    print(f"{entry.name} is the default {entry.kind} model.")
    flagged = [other for other in view.entries if other.kind == entry.kind and other.setting.startswith("--")]
    if flagged and not (len(flagged) == 1 and flagged[0].name == entry.name):
        print(f"When hearthd starts, its {flagged[0].setting} decides instead. Remove that to keep this.")


def remove(settings: Settings, args: argparse.Namespace) -> None:
    view = _View(settings)
    entry = view.named(args.name)
    freed = removal.remove(view.settings, entry, view.entries)
    view.refresh()
    print(f"Removed {entry.name}. " + (f"That freed {in_words(freed)}." if freed else "No file was deleted."))


def forget(settings: Settings, args: argparse.Namespace) -> None:
    view = _View(settings)
    if not catalog_edit.forget_name(settings.state_dir, args.name):
        raise HearthError(f"{args.name!r} is not kept for an embedding model, nor for a removed assistant.")
    view.refresh()
    print(f"Another model may now answer requests for {args.name!r}.")


def _given_options(args: argparse.Namespace) -> dict[str, Any]:
    given = {
        name.removeprefix(_PREFIX): value for name, value in vars(args).items() if name.startswith(_PREFIX)
    }
    return options.read_options(given, "--{}").given


def _absolute(spec: str) -> str:
    """The catalog is read from other working directories."""
    with contextlib.suppress(HearthError):
        source = parse(spec)
        if isinstance(source, Local):
            return f"{source.path}:{source.tag}" if source.tag else str(source.path)
    return spec.strip()


def _cells(row: dict[str, Any]) -> list[object]:
    memory = ", ".join(f"{in_words(size)} {device}" for device, size in row["memory"].items())
    option_text = ", ".join(
        name if len(str(value)) > 12 or value is True else f"{name}={config.as_written(name, value)}"
        for name, value in row["options"].items()
    )
    return [
        row["name"],
        row["kind"],
        in_words(row["size"]),
        row["state"],
        memory or None,
        moment(row["last_used"]),
        row["default"],
        option_text or None,
    ]
