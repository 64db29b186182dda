// Joins the page's events to the actions.

import * as actions from "./actions.js";
import { hit } from "./geometry.js";
import { currentFrame, shownDetections, state, subscribe, update, updateClip } from "./state.js";
import { $, render } from "./view.js";

// In screen pixels.
const DRAG = 8;
const JOINT_REACH = { mouse: 8, touch: 14 };
const video = $("clip");

function listenForFiles() {
  const take = (files) => files.length && actions.open([...files]);
  $("files").onchange = ({ target }) => {
    take(target.files);
    target.value = ""; // or the same file could not be chosen again
  };
  document.onpaste = ({ clipboardData }) => take(clipboardData.files);
  document.ondragover = (event) => event.preventDefault();
  document.ondrop = (event) => {
    event.preventDefault();
    take(event.dataTransfer.files);
  };
  for (const sample of $("samples").children) sample.onclick = () => actions.openSample(sample.value);
}

function listenToOptions() {
  $("model").onchange = ({ target }) => actions.chooseModel(target.value);
  for (const id of ["masks", "keypoints", "tile"]) $(id).onchange = ({ target }) => actions.detect({ [id]: target.checked });
  $("key").onchange = ({ target }) => actions.detect({ key: target.value.trim() });
  $("threshold").oninput = ({ target }) => actions.setThreshold(target.valueAsNumber);
  $("threshold").onchange = actions.settleThreshold;
  $("stop").onclick = actions.stop;
  $("save-picture").onclick = actions.savePicture;
  $("save-json").onclick = $("save-tracks").onclick = actions.saveJson;
  $("save-map").onclick = actions.saveMap;
  $("copy").onclick = () => {
    getSelection().selectAllChildren($("curl")); // over plain HTTP there is no clipboard to write to
    navigator.clipboard?.writeText($("curl").textContent);
  };
}

function listenToQuestion() {
  const change = (changes) => actions.ask({ ...state.question, ...changes });
  $("label").onchange = ({ target }) => change({ label: target.value, against: "" });
  $("box").onchange = ({ target }) => change({ box: target.value.split(",").map(Number) });
  $("joint").onchange = ({ target }) => change({ keypoint: target.value });
  $("against").onchange = ({ target }) => change({ against: target.value });
  $("miss").onclick = () => {
    const { width, height } = state.media;
    video.pause();
    actions.askAboutMiss([width / 4, height / 4, (3 * width) / 4, (3 * height) / 4]);
    $("label").focus();
  };
  let revealed = null; // a new question's map is scrolled to, but not the same one's after a change of options
  $("votes").onload = () => {
    if (revealed !== state.question) $("votes").scrollIntoView({ block: "nearest" });
    revealed = state.question;
  };
  $("found").onpointerdown = () => video.pause();
  $("found").onclick = ({ target }) => {
    video.pause();
    if (target.detection) actions.choose(target.detection);
  };
}

/** A click chooses a detection or a joint, and a drag asks about a miss. */
function listenToStage() {
  const stage = $("stage");
  let start = null;
  const scale = () => state.media.width / stage.clientWidth;
  const place = ({ clientX, clientY }) => {
    const { left, top, width, height } = stage.getBoundingClientRect();
    const share = (part) => Math.min(Math.max(part, 0), 1);
    return [share((clientX - left) / width) * state.media.width, share((clientY - top) / height) * state.media.height];
  };
  const release = () => {
    start = null;
    update({ dragged: null });
  };
  stage.onpointerdown = (event) => {
    if (event.button || !event.isPrimary || !currentFrame()) return;
    video.pause();
    stage.setPointerCapture(event.pointerId);
    start = place(event);
  };
  stage.onpointermove = (event) => {
    if (!start) return;
    const [[x1, y1], [x2, y2]] = [start, place(event)];
    const box = [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];
    update({ dragged: Math.min(box[2] - box[0], box[3] - box[1]) > DRAG * scale() ? box : null });
  };
  stage.onpointerup = ({ pointerType }) => {
    if (!start) return;
    const reach = (JOINT_REACH[pointerType] ?? JOINT_REACH.touch) * scale();
    const { detection, joint } = hit(shownDetections(), start, reach);
    if (state.dragged) actions.askAboutMiss(state.dragged);
    else if (detection) actions.choose(detection, joint?.name);
    release();
  };
  stage.onpointercancel = release;
  new ResizeObserver(render).observe(stage);
}

function listenToClip() {
  const seek = (frame) => (video.currentTime = (state.frames[frame]?.time ?? 0) + 0.0005);
  const follow = (_, { mediaTime }) => {
    video.requestVideoFrameCallback(follow);
    if (!state.clip || !state.frames.length) return;
    const last = state.frames.length - 1;
    if (!video.paused && mediaTime > state.frames[last].time + 0.001) {
      video.pause(); // it has passed the last frame that was detected
      seek(last);
    } else if (!video.paused || !state.question) {
      actions.showFrame(Math.max(state.frames.findLastIndex(({ time }) => time <= mediaTime + 0.001), 0));
    }
  };
  video.requestVideoFrameCallback(follow);
  video.onloadeddata = () => {
    if (!video.videoWidth) return video.onerror(); // it has only the sound
    update({ media: { ...state.media, width: video.videoWidth, height: video.videoHeight } });
    updateClip({ seconds: video.duration });
  };
  video.onerror = () => updateClip({ playable: false });
  video.onplay = video.onpause = () => updateClip({ playing: !video.paused });
  $("play").onclick = () => (video.paused ? video.play().catch(() => {}) : video.pause());
  $("seek").oninput = ({ target: { valueAsNumber: frame } }) => {
    seek(frame);
    actions.showFrame(frame);
  };
}

listenForFiles();
listenToOptions();
listenToQuestion();
listenToStage();
listenToClip();
subscribe(render);
actions.loadModels();
