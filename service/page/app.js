// The page's state and controls.

import { call, curl, isClip, jsonLines, plan, post } from "./api.js";
import { caption, drawMasks, drawShapes, tint } from "./overlay.js";

// A photo is detected once at this threshold, so that the slider needs no further request.
const FLOOR = 0.05;
const $ = (id) => document.getElementById(id);
const state = { models: [], files: [], frames: [], size: null, chosen: null, running: null };

const model = () => state.models[$("model").selectedIndex];
const showsClip = () => state.files.length > 0 && isClip(state.files[0]);

function say(message, isError = false) {
  $("status").textContent = message;
  $("status").classList.toggle("error", isError);
}

function fail(error) {
  if (error.name === "AbortError") return;
  if (error.status === 401) $("key").hidden = false;
  say(error.message, true);
}

function show(element, blob) {
  URL.revokeObjectURL(element.src);
  element.src = URL.createObjectURL(blob);
}

function options() {
  const on = (id) => $(id).checked && !$(id).disabled;
  const tasks = ["boxes", ...["masks", "keypoints"].filter(on)];
  return { model: model().name, tasks, threshold: $("threshold").value, ...(on("tile") && { tile: true }) };
}

function render() {
  const threshold = Number($("threshold").value);
  $("threshold-value").value = threshold.toFixed(2);
  const request = plan(state.files.length ? state.files : [new File([], "photo.jpg")]);
  $("curl").textContent = curl(request, options(), $("key").value);

  const frame = state.frames[showsClip() ? $("seek").value : 0];
  const detections = (frame?.detections ?? []).filter(({ score }) => score >= threshold);
  detections.forEach((detection, i) => (detection.tint = tint(detection.track_id ?? i)));
  const size = state.size ?? { width: 1, height: 1 };
  if (state.size) $("stage").style.setProperty("--aspect", size.width / size.height);
  drawMasks($("mask-layer"), size, detections);
  drawShapes($("shapes"), size, detections, { limbs: model().skeleton?.limbs ?? [], chosen: state.chosen, choose });
  $("found").replaceChildren(...detections.map(chip));
}

function chip(detection) {
  const button = document.createElement("button");
  button.textContent = caption(detection);
  button.ariaPressed = detection === state.chosen;
  button.style.setProperty("--tint", detection.tint);
  button.onclick = () => choose(detection);
  return button;
}

async function choose(detection, joint) {
  if (showsClip()) return explainFrame(detection, joint);
  if (!detection.votes_url) return say("There is no vote map: this model does not vote, or the server could not keep it.", true);
  state.chosen = detection;
  render();
  const path = detection.votes_url.slice(1) + (joint ? `?keypoint=${encodeURIComponent(joint)}` : "");
  try {
    const picture = await (await call(path, $("key").value)).blob();
    if (state.chosen !== detection) return;
    show($("votes"), picture);
    [$("votes").hidden, $("hint").hidden] = [false, true];
  } catch (error) {
    fail(error);
  }
}

/** A clip keeps no votes, so the frame on show is sent again as a photo. */
async function explainFrame(wanted, joint) {
  const video = $("clip");
  video.pause();
  const canvas = new OffscreenCanvas(video.videoWidth, video.videoHeight);
  canvas.getContext("2d").drawImage(video, 0, 0);
  const picture = await canvas.convertToBlob({ type: "image/jpeg", quality: 0.95 });
  await open([new File([picture], "frame.jpg", { type: picture.type })]);
  if (!wanted) return;
  const gap = ({ box }) => Math.hypot(...box.map((side, i) => side - wanted.box[i]));
  const alike = state.frames[0]?.detections.filter(({ label }) => label === wanted.label) ?? [];
  if (alike.length) await choose(alike.toSorted((a, b) => gap(a) - gap(b))[0], joint);
}

async function runPhoto(request, signal) {
  const reply = await (await post(request, { ...options(), threshold: FLOOR }, $("key").value, signal)).json();
  [state.frames, state.size] = [[reply], reply.image];
  show($("photo"), state.files[0]);
  await $("photo").decode().catch(async () => {
    // The browser cannot show HEIC or TIFF, but the server can draw it with nothing on it.
    const plain = { format: "jpeg", threshold: 1, explain: false };
    show($("photo"), await (await post(plan([state.files[0]]), plain, $("key").value, signal)).blob());
    await $("photo").decode();
  });
  signal.throwIfAborted();
  [$("stage").hidden, $("empty").hidden] = [false, true];
  render();
  say(`${reply.image.width} × ${reply.image.height}, ${Math.round(reply.timing_ms.total)} ms on ${model().device}`);
  if (reply.detections[0]?.score >= $("threshold").value) await choose(reply.detections[0]);
}

async function runClip(request, signal) {
  show($("clip"), state.files[0]);
  [$("stage").hidden, $("empty").hidden, $("seek").value] = [false, true, 0];
  for await (const line of jsonLines(await post(request, options(), $("key").value, signal))) {
    if (line.error) throw new Error(line.error);
    if (!line.done) $("seek").max = state.frames.push(line) - 1;
    say(`${state.frames.length} frames${line.done ? "" : " so far"}${line.warning ? `: ${line.warning}` : ""}`);
    if (state.frames.length === 1) render();
  }
}

async function open(files = state.files) {
  if (!files.length || !model()) return;
  state.running?.abort();
  Object.assign(state, { files, frames: [], chosen: null, running: new AbortController() });
  $("clip").pause();
  $("tile").disabled = showsClip() || files.length > 1;
  $("clip").hidden = $("transport").hidden = !showsClip();
  [$("photo").hidden, $("votes").hidden, $("hint").hidden] = [showsClip(), true, false];
  [$("stage").hidden, $("empty").hidden] = [true, false];
  render();
  say("Detecting…");
  await (showsClip() ? runClip : runPhoto)(plan(files), state.running.signal).catch(fail);
}

function followClip(_, { mediaTime }) {
  const video = $("clip");
  state.size = { width: video.videoWidth, height: video.videoHeight };
  $("seek").value = Math.max(state.frames.findLastIndex(({ time }) => time <= mediaTime + 0.001), 0);
  if (mediaTime > (state.frames.at(-1)?.time ?? 0)) video.pause(); // it has caught up with the server
  render();
  video.requestVideoFrameCallback(followClip);
}

function useModel() {
  for (const task of ["masks", "keypoints"]) $(task).disabled = !model().tasks.includes(task);
  $("threshold").value = model().threshold;
  render();
  open();
}

async function start() {
  try {
    state.models = await (await call("models")).json();
  } catch (error) {
    say(error.message, error.status !== 503);
    return setTimeout(start, 1000);
  }
  say("");
  $("model").replaceChildren(...state.models.map(({ name }) => new Option(name)));
  $("model").onchange = useModel;
  $("threshold").oninput = window.onresize = render;
  useModel();
}

function take(files) {
  state.files = [...files];
  open();
}

$("controls").onsubmit = document.ondragover = (event) => event.preventDefault();
$("files").onchange = ({ target }) => target.files.length && take(target.files);
document.onpaste = ({ clipboardData }) => clipboardData.files.length && take(clipboardData.files);
document.ondrop = (event) => {
  event.preventDefault();
  if (event.dataTransfer.files.length) take(event.dataTransfer.files);
};
for (const id of ["masks", "keypoints", "tile", "key"]) $(id).onchange = () => (render(), open());
$("play").onclick = () => ($("clip").paused ? $("clip").play() : $("clip").pause());
$("clip").onplay = $("clip").onpause = () => ($("play").textContent = $("clip").paused ? "Play" : "Pause");
$("clip").onerror = () => say("This browser cannot play the clip. The curl command still works.", true);
$("seek").oninput = () => ($("clip").currentTime = (state.frames[$("seek").value]?.time ?? 0) + 0.0005);
$("freeze").onclick = () => explainFrame();
$("copy").onclick = () => {
  getSelection().selectAllChildren($("curl")); // over plain HTTP there is no clipboard to write to
  navigator.clipboard?.writeText($("curl").textContent).then(() => say("Copied"));
};
$("clip").requestVideoFrameCallback(followClip);
start();
