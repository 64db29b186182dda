// What the user can have done. Each request is dropped as soon as a newer one replaces it.

import { call, isClip, jsonLines, plan, post } from "./api.js";
import { iou, least, subject } from "./geometry.js";
import { currentFrame, options, shownDetections, state, update, updateClip } from "./state.js";

// A photo is detected once at this threshold, so that the slider needs no further request.
const FLOOR = 0.05;
let [detecting, explaining] = [new AbortController(), new AbortController()];

export const say = (text, isError = false) => update({ status: { text, isError } });

/** The text to show for a failed request. */
function cause(error) {
  if (error.status !== 401) return error instanceof TypeError ? "The server cannot be reached." : error.message;
  update({ needsKey: true });
  if (!state.key) return "This server needs its API key. Enter it here.";
  const odd = state.key.match(/[^ -~]/u);
  return `That key is wrong.${odd ? ` It holds “${odd[0]}”, which may have changed when it was copied.` : ""}`;
}

export async function loadModels() {
  try {
    const models = await (await call("models")).json();
    update({ models, status: { text: "", isError: false } });
    chooseModel(models[0].name);
  } catch (error) {
    say(cause(error), error.status !== 503);
    setTimeout(loadModels, 1000);
  }
}

export function chooseModel(name) {
  const model = state.models.find((served) => served.name === name);
  const knows = (label) => !label || model.classes.some((category) => category.name === label);
  const question = knows(state.question?.label) && knows(state.question?.against) ? state.question : null;
  detect({ model, question, threshold: Math.max(Number(model.threshold.toFixed(2)), FLOOR) });
}

export function open(files) {
  const clip = isClip(files[0]) ? { frame: 0, playing: false, playable: true } : null;
  detect({ files, clip, media: clip && { blob: files[0] }, question: null });
}

export async function openSample(name) {
  try {
    open([new File([await (await call(`page/${name}`)).blob()], name)]);
  } catch (error) {
    say(cause(error), true);
  }
}

/** Apply `changes`, and detect in the files again. The question stays. */
export async function detect(changes = {}) {
  detecting.abort();
  explaining.abort();
  const { signal } = (detecting = new AbortController());
  update({ ...changes, frames: [], answer: null, running: false });
  if (!state.files.length || !state.model) return;
  update({ running: true, status: { text: "Detecting…", isError: false } });
  try {
    await (state.clip ? detectClip : detectPhoto)(signal);
  } catch (error) {
    if (!signal.aborted) say(cause(error), true);
  }
  if (!signal.aborted) update({ running: false });
}

export function stop() {
  detecting.abort();
  update({ running: false });
  say(state.clip ? `Stopped after ${state.frames.length} frames` : "Stopped");
}

async function request(files, signal) {
  return (await post(plan(files), { ...options(), threshold: FLOOR }, state.key, signal)).json();
}

async function detectPhoto(signal) {
  const reply = await request(state.files, signal);
  const blob = await uprightPixels(reply, signal);
  const text = `${reply.image.width} × ${reply.image.height}, ${Math.round(reply.timing_ms.total)} ms on ${state.model.device}`;
  update({ frames: [reply], media: { blob, ...reply.image }, status: { text, isError: false } });
  const kept = state.question?.missed || subject(shownDetections(), state.question);
  if (kept) ask(state.question);
  else choose(shownDetections()[0]);
}

/** Browsers differ on EXIF, and cannot show HEIC or TIFF, so the server's own pixels are shown. */
async function uprightPixels(reply, signal) {
  const undrawn = { model: state.model.name, format: "jpeg", threshold: 1, explain: false };
  const response = await call(`votes/${reply.id}?view=photo`, state.key, { signal }).catch(() =>
    post(plan(state.files.slice(0, 1)), undrawn, state.key, signal), // it kept nothing
  );
  return response.blob();
}

async function detectClip(signal) {
  const frames = [];
  update({ frames, clip: { ...state.clip, threshold: state.threshold } });
  for await (const line of jsonLines(await post(plan(state.files), options(), state.key, signal))) {
    signal.throwIfAborted();
    if (line.error) throw new Error(`${line.error}. ${frames.length} frames were done.`);
    if (line.done) return say(`${frames.length} frames${line.warning ? `: ${line.warning}` : ""}`);
    frames.push(line);
    const total = Math.round((state.clip.seconds / line.time) * (frames.length - 1));
    say(`${frames.length}${Number.isFinite(total) && total ? ` of about ${total}` : ""} frames…`);
    if (state.question && frames.length === state.clip.frame + 1) ask(state.question);
  }
  throw new Error(`The connection was lost after ${frames.length} frames.`);
}

export function setThreshold(threshold) {
  update({ threshold });
  if (state.question && currentFrame() && !state.question.missed && !subject(shownDetections(), state.question)) ask(null);
}

/** Tracks depend on the threshold, so a clip's results hold none below it. */
export function settleThreshold() {
  if (state.threshold < state.clip?.threshold) detect();
}

export function showFrame(frame) {
  if (!state.clip || frame === state.clip.frame) return;
  if (state.question) ask(null);
  updateClip({ frame });
}

export function choose(detection, keypoint) {
  ask(detection ? { label: detection.label, box: detection.box, score: detection.score, keypoint } : null);
}

/** The label starts as that of the weak detection that fits best. */
export function askAboutMiss(box) {
  const near = (currentFrame()?.detections ?? []).filter((detection) => iou(detection.box, box) > 0.3);
  const guess = least(near, (detection) => -detection.score * iou(detection.box, box) ** 2)?.label;
  const earlier = state.question?.missed && state.question.label;
  ask({ label: guess || earlier || state.model.classes[0].name, box: box.map(Math.round), missed: true });
}

export async function ask(question) {
  explaining.abort();
  const { signal } = (explaining = new AbortController());
  update({ question, answer: question && { text: "Counting votes…" } });
  if (!question) return;
  try {
    const url = await answerPicture(question, signal);
    const { summary } = await (await call(`${url}&format=json`, state.key, { signal })).json();
    update({ answer: { ...state.answer, summary } });
  } catch (error) {
    if (!signal.aborted) update({ answer: { text: cause(error), isError: true } });
  }
}

/** Votes expire, and a clip keeps none: then the photo or the frame is detected again. */
async function answerPicture(question, signal) {
  const fetchFrom = async (reply) => {
    const url = votesUrl(reply, question);
    update({ answer: { picture: await (await call(url, state.key, { signal })).blob() } });
    return url;
  };
  if (state.clip) return fetchFrom(await request([await stillFrame()], signal));
  try {
    return await fetchFrom(currentFrame());
  } catch (error) {
    if (error.status !== 404) throw error;
    update({ frames: [await request(state.files, signal)] });
    return fetchFrom(currentFrame());
  }
}

function votesUrl(reply, question) {
  const { label, box, keypoint, against } = question;
  const detection = subject(reply.detections, question);
  if (detection && !detection.votes_url) throw new Error("There is no vote map: this model does not vote, or the server could not keep it.");
  const joint = detection?.keypoints && keypoint;
  const query = { ...(!detection && { label, box }), ...(joint ? { keypoint } : against && { against }) };
  return `votes/${(detection ?? reply).id}?${new URLSearchParams(query)}`;
}

async function stillFrame() {
  const video = document.querySelector("video");
  if (!state.clip.playable) throw new Error("This browser cannot play the clip, so it cannot explain a frame.");
  if (video.seeking) await new Promise((resolve) => video.addEventListener("seeked", resolve, { once: true }));
  const canvas = new OffscreenCanvas(video.videoWidth, video.videoHeight);
  canvas.getContext("2d").drawImage(video, 0, 0);
  return new File([await canvas.convertToBlob({ type: "image/jpeg", quality: 0.95 })], "frame.jpg");
}

function save(blob, suffix) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: state.files[0].name.replace(/\.[^.]*$/, "") + suffix }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** What is shown, a line for each frame. Ids and their addresses expire. */
export function saveJson() {
  const lines = state.frames.map(({ detections, ...frame }) => {
    const shown = detections.filter(({ score }) => score >= state.threshold).map(({ votes_url, ...rest }) => rest);
    return `${JSON.stringify({ ...frame, detections: shown })}\n`;
  });
  save(new Blob(lines), state.clip ? ".tracks.jsonl" : ".json");
}

export async function savePicture() {
  try {
    const drawn = { ...options(), format: "png", explain: false };
    save(await (await post(plan(state.files), drawn, state.key)).blob(), ".detections.png");
  } catch (error) {
    say(cause(error), true);
  }
}

export const saveMap = () => save(state.answer.picture, ".votes.png");
