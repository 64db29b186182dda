"""Detections as rows of a COCO results file."""

from collections.abc import Iterable
from typing import Any

from houghnet.inference.replies import Detection


def coco_box(detection: Detection) -> list[float]:
    x1, y1, x2, y2 = detection.box
    return [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)]


def coco_results(image_id: int | str, detections: Iterable[Detection]) -> list[dict[str, Any]]:
    rows = []
    for detection in detections:
        row: dict[str, Any] = {
            "image_id": image_id,
            "category_id": detection.class_id,
            "score": detection.score,
            "bbox": coco_box(detection),
        }
        if detection.mask:
            row["segmentation"] = detection.mask.model_dump(mode="json")
        if detection.keypoints:
            row["keypoints"] = [
                v for joint in detection.keypoints for v in (joint.x, joint.y, joint.score)
            ]
            row["pose_score"] = detection.pose_score
        rows.append(row)
    return rows
