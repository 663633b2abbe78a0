// The server's routes. Paths are relative, so the console also works under a proxy's prefix.

const KEY = "feedloom.key";

export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value.trim()),
  forget: () => sessionStorage.removeItem(KEY),
};

function refuse(message) {
  dispatchEvent(new CustomEvent("refused", { detail: message }));
  return new Error(message);
}

async function call(path, query = {}, body = undefined) {
  // A header holds only ASCII, and `fetch` would report anything else like a lost connection.
  if (!/^flk_[!-~]+$/.test(key.get())) throw refuse("That is not a server key: those start with flk_.");
  const given = Object.entries(query).filter(([, value]) => value);
  const response = await fetch(`${path}?${new URLSearchParams(given)}`, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${key.get()}` },
    body: JSON.stringify(body),
    signal: AbortSignal.timeout(30_000),
  }).catch(() => {
    throw new Error("The server is not answering.");
  });
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({})); // a proxy's errors are not JSON
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  throw [401, 403].includes(response.status) ? refuse(message) : new Error(message);
}

export const status = () => call("api/status");

export const explain = (viewer, post_id) => call("api/explain", { viewer, post_id });

/** Always a preview, so that looking logs nothing. */
export const page = (query) => call("api/feed", { ...query, preview: true, trace: true });

export async function pageWithStanding(query) {
  const found = await page(query);
  const post_ids = found.items.map((item) => item.post_id);
  return { ...found, standing: await call("api/console/standing", { viewer: query.viewer }, { post_ids }) };
}

/** Resolves once every feed reflects the event. */
export async function send(event) {
  const { rejected } = await call("api/events", { wait: true }, { events: [event] });
  if (rejected.length) throw new Error(rejected[0].message);
}
