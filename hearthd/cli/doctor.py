"""The `doctor` command: would the server start, and run well? It downloads nothing."""

import contextlib
import http.client
import logging
import os
import platform
import shutil
import ssl
from collections.abc import Iterator
from pathlib import Path

from hearthd import __version__, extras, machine
from hearthd.cli.invocation import as_owner, reword
from hearthd.cli.output import moment
from hearthd.errors import HearthError
from hearthd.hosting.memory import leaving_room_for, ram_limits, spare_ram
from hearthd.http import transport
from hearthd.http.tls import load_context
from hearthd.models import catalog
from hearthd.models.files import in_words, plan_in_words
from hearthd.models.find import check_again
from hearthd.models.inspection import inspect
from hearthd.models.processes import first_default_of, processes
from hearthd.protocol.messages import Inspect, ProcessSpec
from hearthd.protocol.plans import Plan
from hearthd.store import backup
from hearthd.store.catalog import SHELF, SavedCatalog, read_shelf
from hearthd.store.database import Database
from settings import Settings, as_written, flag_of

# The features that decide llama.cpp's speed, by its name for each and by Linux's.
_FEATURES = {"AVX": "avx", "AVX2": "avx2", "AVX512": "avx512f", "NEON": "asimd", "DOTPROD": "asimddp"}
_REBUILD = "Build llama-cpp-python on this machine (docs/deploy.md has the command)."
_LOW_DISK = 1 << 30


class Report(logging.Handler):
    """Prints as it goes, because a wrong build can crash in C. The server's own warnings become lines too."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.problems: list[str] = []
        self._topic = ""

    @contextlib.contextmanager
    def about(self, topic: str) -> Iterator[None]:
        self._topic = topic
        try:
            yield
        except HearthError as error:
            self.problems.append(error.message)
            self.say(error.message, "PROBLEM")

    def say(self, text: str, verdict: str = "ok") -> None:
        print(f"{verdict:8} {self._topic:10} {reword(text)}", flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage(), "note")


def run(settings: Settings) -> None:
    report = Report()
    log = logging.getLogger("hearthd")
    log.addHandler(report)
    log.propagate = False

    with report.about("hearthd"):
        report.say(f"{__version__} on Python {platform.python_version()}, {platform.machine()}")
    running = False
    with report.about("port"):
        running = _check_port(report, settings.host, settings.port, tls=settings.only_https)
        if not running:
            for name in ("https_port", "wyoming_port"):
                if port := getattr(settings, name):
                    transport.bind(settings.host, port, flag_of(name)).close()
    with report.about("TLS"):
        if tls := settings.tls_files:
            load_context(*tls)
            report.say(f"{tls[0]} matches its key")
        elif settings.https_port is not None and not shutil.which("openssl"):
            raise HearthError("--https-port needs the program openssl, to make its certificate. Install it.")
    for topic, folder in (("state", settings.state_dir), ("downloads", machine.cache_home())):
        with report.about(topic):
            _check_folder(report, folder.absolute())

    if settings.backup_dir:
        with report.about("backups"):
            if not os.path.isdir(settings.backup_dir):  # noqa: PTH112
                raise HearthError(f"there is no folder {settings.backup_dir}. Make it, or mount its disk.")
            _check_folder(report, settings.backup_dir.absolute())
    with report.about("database"), as_owner(settings.state_dir):
        _check_database(report, Database(settings.state_dir))

    usable = False
    with report.about("CPU"):
        _check_cpu(report, settings.threads)
        usable = True
    if usable:
        with report.about("kernels"):
            _check_kernels(report, wanted=settings.kernels)
        usable = False
        with report.about("devices"):
            _check_devices(report, settings, running=running)
            usable = True
    with report.about("model"):
        _check_models(report, settings, plan=usable and not running)
    with report.about("memory"):
        report.say(f"{in_words(machine.available_memory())} free")
        if running:
            report.say(
                "The running server holds its share already, so no plan was made. See `model list`.", "note"
            )
    with report.about("settings"):
        _show_settings(report, settings)
    if count := len(report.problems):
        noun = "problem" if count == 1 else "problems"
        raise HearthError("\n  ".join([f"found {count} {noun}.", *report.problems]))
    print("No problems were found.")


def compare_features(built: set[str], cpu: set[str]) -> list[str]:
    """Returns the features that the build leaves unused. Raises if it needs one that the CPU lacks."""
    if lacking := [name for name, flag in _FEATURES.items() if name in built and flag not in cpu]:
        raise HearthError(f"This build needs {', '.join(lacking)}, which this CPU lacks. {_REBUILD}")
    return [name for name, flag in _FEATURES.items() if name not in built and flag in cpu]


def _show_settings(report: Report, settings: Settings) -> None:
    for name, value in settings:
        if name in settings.model_fields_set and value is not None:
            shown = "(hidden)" if name == "api_key" else as_written(name, value)
            report.say(f"{name} = {shown}")
    report.say("The others have their defaults, which --help gives.")


def _check_port(report: Report, host: str, port: int, *, tls: bool) -> bool:
    """Returns whether hearthd is running there."""
    try:
        transport.bind(host, port).close()
    except HearthError:
        if not _is_hearthd({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port, tls=tls):
            raise
        report.say(f"hearthd is running at {transport.public_url(host, port, tls=tls)}")
        return True
    report.say(f"{host} port {port} is free")
    return False


def _is_hearthd(host: str, port: int, *, tls: bool) -> bool:
    try:
        connection = http.client.HTTPConnection(host, port, timeout=2)
        if tls:
            # The certificate names the server as others see it, and nothing secret is sent.
            context = ssl.create_default_context()
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
            connection = http.client.HTTPSConnection(host, port, timeout=2, context=context)
        with contextlib.closing(connection):
            connection.request("GET", "/", headers={"accept": "application/json"})
            return b"hearthd" in connection.getresponse().read(4096)
    except (OSError, ValueError, http.client.HTTPException):
        return False


def _check_folder(report: Report, folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
    if not nearest.is_dir() or not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        raise HearthError(f"Cannot write in {nearest}. Run as its owner, or choose another folder.")
    for path in (folder / name for name in ("hearthd.db", "prompt-cache", "models")):
        if path.exists() and not os.access(path, os.R_OK | os.W_OK):
            raise HearthError(f"{path} is another user's. Run: sudo chown -R {os.geteuid()} {folder}")
    free = shutil.disk_usage(nearest).free
    if free < _LOW_DISK:
        report.say(f"{folder} has only {in_words(free)} free. Free some space.", "note")
    else:
        report.say(f"{folder}, {in_words(free)} free")


def _check_database(report: Report, database: Database) -> None:
    last = database.backups.latest()
    if last and not database.path.exists():
        raise database.unusable("is missing")
    if not os.access(database.path, os.R_OK):  # The check of its folder says why, if it is there.
        return
    if not database.path.stat().st_size:
        raise database.unusable("is empty, though it should hold the keys")
    if fault := backup.damage(database.path):
        raise database.unusable(f"is damaged ({fault})", repair=True)
    if last:
        about_backup = f"The last backup is {last.path}, from {moment(last.made)}."
    else:
        about_backup = "There is no backup yet."
    report.say(f"sound, with {backup.summary(database.path)}. {about_backup}")
    if last and not os.path.lexists(last.path) and os.access(last.path.parent, os.X_OK):
        report.say("That file is gone. `python app.py backup FILE` makes another.", "note")


def _check_cpu(report: Report, threads: int | None) -> None:
    try:
        from hearthd.runtime.llama import native
    except (ImportError, OSError, RuntimeError) as error:
        raise HearthError(f"Cannot load llama.cpp: {error}. {_REBUILD}") from error

    built = native.build_features()
    report.say(f"llama-cpp-python {native.VERSION} uses {' '.join(built) or 'no special features'}")
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        unused = compare_features(set(built), set(cpuinfo.read_text().split()))
        if unused:
            report.say(f"The build does not use this CPU's {', '.join(unused)}. {_REBUILD}", "note")
    if platform.machine() == "x86_64" and "AVX2" not in built:
        report.say("Without AVX2 it is slow. In a virtual machine, set the CPU type to host.", "note")
    cores = machine.thread_count()
    if threads and threads > cores:
        report.say(f"--threads {threads} on {cores} cores will be slow. Leave it out.", "note")
    else:
        report.say(f"{threads or cores} of {cores} cores")


def _check_kernels(report: Report, *, wanted: bool) -> None:
    from hearthd.runtime.llama.kernels import plugin

    if not wanted:
        report.say(f"{plugin.STOCK}, because --no-kernels is set. hearthd's are faster.", "note")
    elif kernels := plugin.install():  # Otherwise its warning has become a note.
        report.say(kernels.name)


def _check_devices(report: Report, settings: Settings, *, running: bool) -> None:
    from hearthd.runtime.llama import devices, rpc

    present = devices.all_devices()
    asking_workers = not (running and settings.rpc)
    if asking_workers:
        present += rpc.worker_devices(settings.rpc)
    else:
        report.say("The running server holds the workers, so they were not asked.", "note")
    for device in present:
        memory = "" if device.kind == devices.CPU else f", {in_words(device.free_memory)} free"
        report.say(f"{device.name}: {device.description.strip()}{memory}")
    if not asking_workers:
        return
    if not devices.choose_devices((), present):
        makers = machine.gpu_makers()
        if makers:
            report.say(
                f"This build does not use the {min(makers)} GPU. Set up again with CMAKE_ARGS=auto.", "note"
            )
    devices.choose_devices(settings.device, present)


def _saved_catalog(state_dir: Path) -> SavedCatalog:
    """Reads the catalog without creating or migrating the database."""
    if os.path.exists(state_dir / SHELF):  # noqa: PTH110
        return catalog.relocate(read_shelf(state_dir / SHELF))
    with contextlib.suppress(HearthError):  # The check of the database has said why, if that is a problem.
        return catalog.read(Database(state_dir))
    return SavedCatalog()


def _check_models(report: Report, settings: Settings, *, plan: bool) -> None:
    saved = _saved_catalog(settings.state_dir)
    entries = catalog.without_downloads(settings, saved)
    defaults = catalog.defaults_among(entries, saved)
    chat = next((entry for entry in defaults if entry.kind == "chat"), None)
    if not chat:
        report.say("The default model is not ready yet. The next start prepares it.", "note")
    specs = processes(entries, settings, first_default_of(entries, chat) if chat else None, defaults)
    limits = ram_limits(settings, spare_ram())
    plans: list[tuple[ProcessSpec, Plan]] = []
    by_key = {spec.key: spec for spec in specs.values()}
    for spec in sorted(by_key.values(), key=lambda spec: spec.planning_order):
        members = [entry for entry in entries if specs[entry.name] is spec]
        entry = members[0]
        names = ", ".join(member.name for member in members)
        with report.about("model"):
            if entry.is_not_ready:
                report.say(f"{entry.source} is not ready yet. The next start prepares it.", "note")
                continue
            if entry.problem:
                raise entry.problem
            report.say(f"{names}: {in_words(check_again(entry.file).size)}, in {entry.file.path}")
            extras.require_for(entry.kind)
            if plan:
                made = inspect(Inspect(spec, leaving_room_for(plans, limits))).plan
                plans.append((spec, made))
                report.say(f"{names}: {plan_in_words(made)}")
