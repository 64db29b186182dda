// All that the page knows. It changes only through `update`, and the page is drawn from it alone.

export const state = {
  models: [],
  model: null,
  masks: true,
  keypoints: true,
  tile: false,
  threshold: 0.5,
  key: "",
  needsKey: false,
  status: { text: "", isError: false },

  /** One photo, a reference and its auxiliary frames, or one clip. */
  files: [],
  running: false,
  /** What is on the stage: `{ blob, width, height }`. A clip has no size until the browser has read it. */
  media: null,
  /** A photo's reply, or each line of a clip's. */
  frames: [],
  /** For a clip: `{ frame, playing, playable, seconds, threshold }`. */
  clip: null,

  /** What the user asks about: `{ label, box, score, missed, keypoint, against }`. It outlives a reply. */
  question: null,
  /** `{ picture, summary }` or `{ text, isError }`. It is of `question`, and of no earlier one. */
  answer: null,
  /** The box that is being dragged. */
  dragged: null,
};

let listener = () => {};

export function subscribe(render) {
  listener = render;
  update({});
}

export function update(changes) {
  Object.assign(state, changes);
  listener();
}

export const updateClip = (changes) => state.clip && update({ clip: { ...state.clip, ...changes } });

export const currentFrame = () => state.frames[state.clip?.frame ?? 0];

export const shownDetections = () => (currentFrame()?.detections ?? []).filter(({ score }) => score >= state.threshold);

export const canTile = () => !state.clip && state.files.length < 2;

export function options() {
  const tasks = ["boxes", ...["masks", "keypoints"].filter((task) => state[task] && state.model.tasks.includes(task))];
  return { model: state.model.name, tasks, threshold: state.threshold, ...(state.tile && canTile() && { tile: true }) };
}
