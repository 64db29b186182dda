// Makes the page show the state. Elements are kept where they can be, so focus and clicks survive.

import { curl, plan } from "./api.js";
import { subject } from "./geometry.js";
import { caption, drawMasks, drawShapes } from "./overlay.js";
import { canTile, currentFrame, options, shownDetections, state } from "./state.js";

export const $ = (id) => document.getElementById(id);
const shownBlobs = new Map();
let shownMasks = [];

const tint = (number) => `hsl(${(number * 222.5 + 35) % 360} 95% 66%)`;

export function render() {
  const detections = shownDetections();
  const chosen = subject(detections, state.question);
  const tints = new Map(detections.map((detection, i) => [detection, tint(detection.track_id ?? i)]));
  renderStatus();
  renderStage(detections, chosen, tints);
  renderChips(detections, chosen, tints);
  renderAnswer(chosen);
  if (state.model) renderOptions();
}

function showMessage(element, { text = "", isError = false }) {
  if (element.textContent !== text) element.textContent = text;
  element.classList.toggle("error", isError);
}

function showBlob(element, blob) {
  element.hidden = !blob;
  if (shownBlobs.get(element) === blob) return;
  shownBlobs.set(element, blob);
  URL.revokeObjectURL(element.src);
  if (blob) element.src = URL.createObjectURL(blob);
  else element.removeAttribute("src");
}

/** With `none`, an option of that text comes first, whose value is empty. */
function showChoices(select, names, value, none) {
  const values = none ? ["", ...names] : names;
  if (JSON.stringify(values) !== JSON.stringify([...select.options].map((option) => option.value))) {
    select.replaceChildren(...values.map((name) => new Option(name || none, name)));
  }
  if (select.value !== (value ?? "")) select.value = value ?? "";
}

function renderStatus() {
  const { status, clip } = state;
  const unplayable = `This browser cannot play the clip, so only its tracks can be saved. ${status.text}`;
  showMessage($("status"), clip?.playable === false && !status.isError ? { text: unplayable, isError: true } : status);
  $("stop").hidden = !(state.running && clip);
  $("key").hidden = !state.needsKey;
}

function renderStage(detections, chosen, tints) {
  const { media, clip, question } = state;
  showBlob($("photo"), clip ? undefined : media?.blob);
  showBlob($("clip"), clip ? media.blob : undefined);
  $("stage").hidden = !media?.width;
  $("empty").hidden = Boolean(media?.width) || state.running;
  $("transport").hidden = !(clip && media.width);
  if (!media?.width) return;

  $("stage").style.setProperty("--aspect", media.width / media.height);
  const masked = detections.filter(({ mask }) => mask);
  if (masked.length !== shownMasks.length || masked.some((detection, i) => detection !== shownMasks[i])) {
    drawMasks($("mask-layer"), media, (shownMasks = masked), tints);
  }
  const asked = state.dragged ?? (question?.missed && question.box);
  const limbs = state.model?.skeleton?.limbs ?? [];
  drawShapes($("shapes"), media, detections, { tints, limbs, chosen, keypoint: question?.keypoint, asked });
  if (clip) {
    Object.assign($("seek"), { max: Math.max(state.frames.length - 1, 0), value: clip.frame });
    $("position").value = `${clip.frame + 1} / ${state.frames.length}`;
    showMessage($("play"), { text: clip.playing ? "Pause" : "Play" });
  }
}

/** A track keeps its chip from frame to frame. */
function renderChips(detections, chosen, tints) {
  const chips = new Map([...$("found").children].map((chip) => [chip.dataset.key, chip]));
  const ordered = state.clip?.playable === false ? [] : detections.toSorted((a, b) => a.track_id - b.track_id || 0);
  const keys = ordered.map((detection, i) => String(detection.track_id ?? i));
  for (const [key, chip] of chips) if (!keys.includes(key)) chip.remove();
  ordered.forEach((detection, i) => {
    const chip = chips.get(keys[i]) ?? $("found").insertBefore(document.createElement("button"), $("found").children[i]);
    Object.assign(chip, { detection, ariaPressed: detection === chosen });
    showMessage(chip, { text: caption(detection) });
    chip.dataset.key = keys[i];
    chip.style.setProperty("--tint", tints.get(detection));
  });
  $("nothing").hidden = !currentFrame() || detections.length > 0;
  $("nothing").textContent = `Nothing was found at a threshold of ${state.threshold.toFixed(2)}. Lower it, or drag a box around what you expected.`;
}

function renderAnswer(chosen) {
  const { question, answer } = state;
  showBlob($("votes"), answer?.picture);
  $("votes").alt = answer?.summary ?? "Vote map";
  showMessage($("map-status"), answer ?? {});
  $("miss").disabled = !(currentFrame() && state.media?.width);
  $("clip-hint").hidden = !state.clip;
  $("question").hidden = !(question && currentFrame());
  if ($("question").hidden) return;

  const labels = state.model.classes.map(({ name }) => name).toSorted();
  const joints = (chosen?.keypoints ?? []).map(({ name }) => name);
  $("label-field").hidden = $("box-field").hidden = !question.missed;
  $("joint-field").hidden = !joints.length;
  $("against").disabled = joints.includes(question.keypoint);
  showChoices($("label"), labels, question.label);
  showChoices($("joint"), joints, question.keypoint, "none");
  showChoices($("against"), labels.filter((label) => label !== question.label), question.against, "…");
  if ($("box").defaultValue !== String(question.box)) $("box").value = $("box").defaultValue = question.box;
}

function renderOptions() {
  const { model, files, clip } = state;
  showChoices($("model"), state.models.map(({ name }) => name), model.name);
  for (const id of ["masks", "keypoints", "tile"]) {
    $(id).disabled = id === "tile" ? !canTile() : !model.tasks.includes(id);
    $(id).checked = state[id] && !$(id).disabled;
  }
  $("threshold").value = state.threshold;
  $("threshold-value").value = state.threshold.toFixed(2);
  $("save-picture").hidden = $("save-json").hidden = Boolean(clip);
  $("save-tracks").hidden = !clip;
  for (const id of ["save-picture", "save-json", "save-tracks"]) $(id).disabled = !state.frames.length;
  $("save-map").disabled = !state.answer?.picture;
  const command = curl(plan(files.length ? files : [new File([], "photo.jpg")]), options(), state.needsKey);
  showMessage($("curl"), { text: command });
}
