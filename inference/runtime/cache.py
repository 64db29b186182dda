"""From a model's name to its bundle, by way of a cache of those that were built here."""

import logging
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from houghnet.inference.runtime.bundle import (
    BESIDE_CHECKPOINT,
    EXPORT_REVISION,
    MANIFEST,
    Bundle,
    Manifest,
    checkpoint_version,
)
from houghnet.inference.runtime.prebuilt import archive_of, assemble, is_prebuilt
from houghnet.models.errors import ModelError
from houghnet.models.extras import install_line
from houghnet.models.files import file_digest
from houghnet.models.spec.card import find_card
from houghnet.models.spec.names import Precision

KEPT_BUNDLES, KEPT_DAYS = 10, 30

log = logging.getLogger("houghnet")


def cache_folder() -> Path:
    folder = Path(os.environ.get("HOUGHNET_CACHE") or user_cache_path("houghnet"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def open_bundle(model: str | Path, precision: Precision) -> Bundle:
    """Open a bundle as it is. For a name or a checkpoint, find or build one at `precision`."""
    card = find_card(model)
    if card.with_name(MANIFEST).exists():
        return Bundle.read(card.parent)
    version, beside = checkpoint_version(card), card.parent / BESIDE_CHECKPOINT
    with suppress(ModelError, FileNotFoundError):  # a damaged one is built again, in the cache
        manifest = Manifest.read(beside)
        if (manifest.version, manifest.precision) == (version, precision):
            return Bundle.read(beside)
    prebuilt = is_prebuilt(card)
    revision = file_digest(archive_of(card))[:8] if prebuilt else EXPORT_REVISION
    folder = cache_folder() / f"{version}-{precision}-{revision}"
    with FileLock(folder.with_suffix(".lock")):
        with suppress(ModelError, FileNotFoundError):
            bundle = Bundle.read(folder)
            with suppress(OSError):  # the cache may be another user's
                os.utime(folder)
            return bundle
        shutil.rmtree(folder, ignore_errors=True)
        if prebuilt:
            log.info("assembling %s. DETR's weights are 167 MB, fetched once", model)
            folder.mkdir()
            assemble(card, folder, precision)
        else:
            _export(model, folder, precision)
        _remove_old_bundles()
        return Bundle.read(folder)


def _export(model: str | Path, folder: Path, precision: Precision) -> None:
    """In another process, so that this one never holds torch. It ends when its input closes."""
    if find_spec("torch") is None:
        raise ModelError(
            f"{model} is a checkpoint, and building its bundle needs torch. Run"
            f" `{install_line('train')}`, or serve the folder that"
            f" `houghnet export {model} --out DIR` writes where torch is installed"
        )
    command = [sys.executable, "-m", "houghnet.export", str(model), str(folder), precision]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2) as child:  # ours is for results
        if child.wait():
            raise ModelError(f"the bundle of {model} was not built: the cause is printed above")


def _remove_old_bundles() -> None:
    used = {}
    for folder in cache_folder().glob(f"{'[0-9a-f]' * 12}-[fi][pn]*-*/"):
        with suppress(FileNotFoundError):
            used[folder] = folder.stat().st_mtime
    for rank, folder in enumerate(sorted(used, key=used.__getitem__, reverse=True)):
        if rank >= KEPT_BUNDLES or time.time() - used[folder] > KEPT_DAYS * 86400:
            with suppress(Timeout), FileLock(folder.with_suffix(".lock"), blocking=False):
                shutil.rmtree(folder, ignore_errors=True)
