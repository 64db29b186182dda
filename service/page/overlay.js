// Draws detections over the photo. Labels are only ever set as text.

import { isShown, sharedArea } from "./geometry.js";

const MASK_SIDE = 1024;
// In screen pixels.
const [TAG_FONT, TAG_HEIGHT, TAG_PADDING] = [12, 17, 4];
const ruler = new OffscreenCanvas(1, 1).getContext("2d");
ruler.font = `${TAG_FONT}px system-ui, sans-serif`;

export function caption({ label, score, track_id }) {
  return `${label}${track_id ? ` #${track_id}` : ""} ${score.toFixed(2)}`;
}

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

const rectangle = ([x, y, right, bottom]) => ({ x, y, width: right - x, height: bottom - y });

/** `asked` is the box of a miss, and `keypoint` is the joint of `chosen` to mark. */
export function drawShapes(svg, size, detections, { tints, limbs, chosen, keypoint, asked }) {
  svg.replaceChildren();
  svg.setAttribute("viewBox", `0 0 ${size.width} ${size.height}`);
  const pixel = size.width / (svg.clientWidth || size.width);
  const [boxes, poses, tags] = [add(svg, "g"), add(svg, "g"), add(svg, "g")];
  const taken = [];
  for (const detection of detections.toSorted((a, b) => (b === chosen) - (a === chosen))) {
    const color = tints.get(detection);
    add(boxes, "rect", { color, class: detection === chosen ? "box chosen" : "box", ...rectangle(detection.box) });

    const place = tagPlaces(detection, size, pixel).find((free) => !taken.some((other) => sharedArea(free, other)));
    if (place) {
      taken.push(place);
      const tag = add(tags, "g", { color, class: "tag" });
      add(tag, "rect", rectangle(place));
      const [x, y] = [place[0] + TAG_PADDING * pixel, place[3] - TAG_PADDING * pixel];
      const textLength = place[2] - x - TAG_PADDING * pixel;
      add(tag, "text", { x, y, textLength, "font-size": TAG_FONT * pixel }, caption(detection));
    }

    const isMarked = (joint) => detection === chosen && joint.name === keypoint;
    const joints = (detection.keypoints ?? []).map((joint) => (isShown(joint) || isMarked(joint)) && joint);
    for (const [a, b] of limbs.map((ends) => ends.map((end) => joints[end]))) {
      if (a && b) add(poses, "line", { color, x1: a.x, y1: a.y, x2: b.x, y2: b.y });
    }
    for (const joint of joints.filter(Boolean)) {
      const [kind, radius] = isMarked(joint) ? ["chosen", 7] : ["", 3];
      const dot = add(poses, "circle", { class: kind, cx: joint.x, cy: joint.y, r: radius * pixel });
      add(dot, "title", {}, `${joint.name} ${joint.score.toFixed(2)}`);
    }
  }
  if (asked?.length === 4 && sharedArea(asked, asked)) add(svg, "rect", { class: "asked", ...rectangle(asked) });
}

/** Where its label may stand, wholly on the photo. In a crowd, one with no free place is left out. */
function tagPlaces(detection, size, pixel) {
  const [left, top, , bottom] = detection.box;
  const [width, height] = [(ruler.measureText(caption(detection)).width + 2 * TAG_PADDING) * pixel, TAG_HEIGHT * pixel];
  if (width > size.width || height > size.height) return [];
  const x = Math.min(left, size.width - width);
  const rows = [top - height, top, bottom - height, bottom].map((y) => Math.min(Math.max(y, 0), size.height - height));
  return rows.map((y) => [x, y, x + width, y + height]);
}

/** COCO's run lengths: signed base 32, each relative to the run two before it. */
function runs(counts) {
  const lengths = [];
  let [value, unit] = [0, 1];
  for (const character of counts) {
    const digit = character.charCodeAt(0) - 48;
    value += (digit & 31) * unit;
    unit *= 32;
    if (digit & 32) continue;
    if (digit & 16) value -= unit;
    lengths.push(value + (lengths.length > 2 ? lengths.at(-2) : 0));
    [value, unit] = [0, 1];
  }
  return lengths;
}

export function drawMasks(canvas, { width, height }, detections, tints) {
  const scale = Math.min(1, MASK_SIDE / Math.max(width, height));
  [canvas.width, canvas.height] = [Math.ceil(width * scale), Math.ceil(height * scale)];
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  for (const detection of detections.toReversed()) {
    pen.beginPath();
    let start = 0;
    runs(detection.mask.counts).forEach((length, index) => {
      const end = start + length;
      for (let x = Math.floor(start / height); index % 2 && x * height < end; x++) {
        const top = Math.max(start - x * height, 0);
        pen.rect(x, top, 1, Math.min(end - x * height, height) - top);
      }
      start = end;
    });
    pen.fillStyle = tints.get(detection);
    pen.fill();
  }
}
