// Requests to the server, and the same requests as curl commands.

/** Rejects with the problem's `detail`, and its `status`. */
export async function call(path, key, init = {}) {
  // A header holds bytes, and fetch refuses a character that is not one.
  const headers = key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  const response = await fetch(path, { ...init, headers });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ detail: response.statusText }));
  throw Object.assign(new Error(problem.detail), { status: response.status });
}

export const isClip = (file) => file.type.startsWith("video/") || /\.(mkv|avi|flv|m?ts)$/i.test(file.name);

/** The route that suits these files, and the field that each goes in. */
export function plan(files) {
  if (isClip(files[0])) return { route: "video/clip", parts: [["video", files[0]]] };
  if (files.length === 1) return { route: "detect", parts: [["image", files[0]]] };
  return { route: "video", parts: files.map((file, i) => [i ? "auxiliary" : "reference", file]) };
}

export function post({ route, parts }, options, key, signal) {
  const body = new FormData();
  for (const [name, file] of parts) body.append(name, file);
  return call(`${route}?${new URLSearchParams(options)}`, key, { method: "POST", body, signal });
}

export async function* jsonLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

const forShell = (text) => `'${text.replaceAll("'", `'\\''`)}'`;
const forCurl = (name) => (/^[\w.-]+$/.test(name) && name !== "-" ? name : `"./${name.replace(/["\\]/g, "\\$&")}"`);

export function curl({ route, parts }, options, needsKey) {
  const query = String(new URLSearchParams(options)).replaceAll("%2C", ",");
  return [
    `curl ${forShell(new URL(`${route}?${query}`, location.href).href)}`,
    ...(needsKey ? ['-H "Authorization: Bearer $HOUGHNET_API_KEY"'] : []),
    ...parts.map(([field, file]) => `-F ${forShell(`${field}=@${forCurl(file.name)}`)}`),
  ].join(" \\\n  ");
}
