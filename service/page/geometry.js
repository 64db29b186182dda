// Boxes are [x1, y1, x2, y2], in the photo's pixels.

const SAME_OBJECT = 0.5;
const SHOWN_JOINT = 0.3;

export const area = ([x1, y1, x2, y2]) => Math.max(x2 - x1, 0) * Math.max(y2 - y1, 0);

export const sharedArea = (a, b) => area(a.map((side, i) => (i < 2 ? Math.max : Math.min)(side, b[i])));

export const iou = (a, b) => sharedArea(a, b) / (area(a) + area(b) - sharedArea(a, b) || 1);

export const least = (items, cost) => items.toSorted((a, b) => cost(a) - cost(b))[0];

export const isShown = (joint) => joint.score >= SHOWN_JOINT;

/** The detection that a question is about, in any reply of its photo. */
export function subject(detections, question) {
  if (!question || question.missed) return undefined;
  const alike = detections.filter(({ label, box }) => label === question.label && iou(box, question.box) >= SAME_OBJECT);
  return least(alike, ({ box, score }) => 1 - iou(box, question.box) + Math.abs(score - question.score));
}

/** The nearest joint within `reach`, or else the smallest box that holds the point. */
export function hit(detections, [x, y], reach) {
  const distance = ({ joint }) => Math.hypot(joint.x - x, joint.y - y);
  const joints = detections.flatMap((detection) => (detection.keypoints ?? []).filter(isShown).map((joint) => ({ detection, joint })));
  const nearest = least(joints, distance);
  if (nearest && distance(nearest) <= reach) return nearest;
  const holding = detections.filter(({ box: [x1, y1, x2, y2] }) => x1 <= x && x <= x2 && y1 <= y && y <= y2);
  return { detection: least(holding, ({ box }) => area(box)) };
}
