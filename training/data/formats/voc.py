"""Pascal VOC, and ImageNet VID, which has the same XML with a folder for each clip."""

from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

from houghnet.inference.preprocess.images import find_files
from houghnet.models.spec.card import Category
from houghnet.training.data.audit import Audit, open_sample
from houghnet.training.data.dataset import Dataset, Sample

SIDES = ("xmin", "ymin", "xmax", "ymax")


def read_voc(root: Path, audit: Audit) -> tuple[Dataset, Dataset | None]:
    """The training and validation splits. Classes are numbered from 1, by name."""
    is_video = (root / "Annotations" / "VID").is_dir()
    labels = next(
        (root / name for name in ("Annotations", "annotations") if (root / name).is_dir()), root
    )
    pictures = next(
        (root / n for n in ("JPEGImages", "Data", "images") if (root / n).is_dir()), root
    )
    images = {path.relative_to(pictures).with_suffix(""): path for path in find_files(pictures)}

    samples: dict[Path, Sample] = {}
    objects: list[tuple[str, Sample, str, list[float], bool]] = []
    for file in sorted(labels.rglob("[!.]*.[xX][mM][lL]")):
        key = file.relative_to(labels).with_suffix("")
        with audit.at(file):
            tree = _parse(file)
            image = images.get(key) or pictures / key.parent / (tree.findtext("filename") or "?")
            width, height = (
                float(tree.findtext(f"size/{side}") or 0) for side in ("width", "height")
            )
            clip = str(key.parent) if is_video and key.parts[0] == "VID" else None
            samples[key] = sample = open_sample(len(samples) + 1, image, (width, height), clip)
            for number, element in enumerate(tree.iterfind("object"), 1):
                with audit.at(place := f"{file}: object {number}"):
                    box = [float(_text(element, f"bndbox/{side}")) for side in SIDES]
                    difficult = (element.findtext("difficult") or "").strip() == "1"
                    objects.append((place, sample, _text(element, "name"), box, difficult))
    for image in sorted(set(images.values()) - {sample.path for sample in samples.values()}):
        audit.notes.append(f"{image}: skipped, as it has no readable annotation file")

    # VOC counts pixels from 1, but many tools write it counting from 0.
    first = 0 if any(min(box[:2]) < 1 for *_, box, _ in objects) else 1
    if not first:
        audit.notes.append(f"{root}: a box starts below 1, so pixels are counted from 0")
    ids = {name: i for i, name in enumerate(sorted({name for _, _, name, _, _ in objects}), 1)}
    for place, sample, name, (x1, y1, x2, y2), difficult in objects:
        with audit.at(place):
            audit.add(place, sample, ids[name], (x1 - first, y1 - first, x2, y2), crowd=difficult)

    every = Dataset(
        tuple(Category(id=i, name=name) for name, i in ids.items()), list(samples.values())
    )
    held = _listed(root, "val") | {key for key in samples if "val" in key.parts[:-1]}
    tested = _listed(root, "test") - held
    if tested:
        audit.notes.append(f"{root}: the {len(tested)} images of test.txt are left out")
    train = [sample for key, sample in samples.items() if key not in held and key not in tested]
    val = [sample for key, sample in samples.items() if key in held]
    return replace(every, samples=train), replace(every, samples=val) if val else None


def _parse(file: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(file).getroot()
    except ElementTree.ParseError as error:
        raise ValueError(f"it is not XML: {error}") from None


def _text(element: ElementTree.Element, path: str) -> str:
    if not (text := (element.findtext(path) or "").strip()):
        raise ValueError(f"<{path}> is missing")
    return text


def _listed(root: Path, split: str) -> set[Path]:
    file = root / "ImageSets" / "Main" / f"{split}.txt"
    lines = file.read_text("utf-8-sig").splitlines() if file.is_file() else []
    return {Path(line.strip()) for line in lines if line.strip()}
