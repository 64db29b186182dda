// Draws detections over the photo. Labels are only ever set as text.

const SHOWN_JOINT = 0.3;
const MASK_SIDE = 1024;

export const tint = (number) => `hsl(${(number * 222.5 + 35) % 360} 95% 66%)`;

export function caption({ label, score, track_id }) {
  return `${label}${track_id ? ` #${track_id}` : ""} ${score.toFixed(2)}`;
}

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

const area = ({ box: [x1, y1, x2, y2] }) => (x2 - x1) * (y2 - y1);

/** `choose(detection, joint)` is called on a click. Small boxes go on top, so all can be hit. */
export function drawShapes(svg, size, detections, { limbs, chosen, choose }) {
  svg.replaceChildren();
  svg.setAttribute("viewBox", `0 0 ${size.width} ${size.height}`);
  const pixel = size.width / (svg.clientWidth || size.width);
  const [boxes, poses] = [add(svg, "g"), add(svg, "g")];
  for (const detection of detections.toSorted((a, b) => area(b) - area(a))) {
    const [x, y, right, bottom] = detection.box;
    const color = detection.tint;
    const group = add(boxes, "g", { color, class: detection === chosen ? "chosen" : "" });
    add(group, "rect", { x, y, width: right - x, height: bottom - y }).onclick = () => choose(detection);
    add(group, "text", { x: x + 4 * pixel, y: y + 15 * pixel, "font-size": 13 * pixel }, caption(detection));

    const joints = (detection.keypoints ?? []).map((joint) => joint.score >= SHOWN_JOINT && joint);
    for (const [a, b] of limbs.map((ends) => ends.map((end) => joints[end]))) {
      if (a && b) add(poses, "line", { color, x1: a.x, y1: a.y, x2: b.x, y2: b.y });
    }
    for (const joint of joints.filter(Boolean)) {
      const dot = add(poses, "circle", { cx: joint.x, cy: joint.y, r: 3.5 * pixel });
      add(dot, "title", {}, `${joint.name} ${joint.score.toFixed(2)}`);
      dot.onclick = () => choose(detection, joint.name);
    }
  }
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

export function drawMasks(canvas, { width, height }, detections) {
  const scale = Math.min(1, MASK_SIDE / Math.max(width, height));
  [canvas.width, canvas.height] = [Math.ceil(width * scale), Math.ceil(height * scale)];
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  for (const detection of detections.filter(({ mask }) => mask).reverse()) {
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
    pen.fillStyle = detection.tint;
    pen.fill();
  }
}
