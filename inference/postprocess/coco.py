"""Detections as rows of a COCO results file."""

from collections.abc import Iterable
from typing import Any

from houghnet.inference.replies import Detection


def coco_results(image_id: int | str, detections: Iterable[Detection]) -> list[dict[str, Any]]:
    rows = []
    for detection in detections:
        x1, y1, x2, y2 = detection.box
        row: dict[str, Any] = {
            "image_id": image_id,
            "category_id": detection.class_id,
            "score": detection.score,
            "bbox": [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)],
        }
        if detection.mask:
            row["segmentation"] = detection.mask.model_dump(mode="json")
        if detection.keypoints:
            row["keypoints"] = [
                v for joint in detection.keypoints for v in (joint.x, joint.y, joint.score)
            ]
        rows.append(row)
    return rows
