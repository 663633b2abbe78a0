// Where the user is, kept in the address's fragment: links can be shared, and Back works.

const fragment = () => new URLSearchParams(location.hash.slice(1));
const oneOf = (choices, value) => (choices.includes(value) ? value : choices[0]);

export const VIEWS = ["feed", "weights", "experiments"];

/** A `viewer` of "" is logged out, and one of null has yet to be chosen. */
export function place() {
  const given = fragment();
  return {
    view: oneOf(VIEWS, given.get("view")),
    feed: oneOf(["for_you", "following"], given.get("feed")),
    viewer: given.get("viewer"),
  };
}

export function link(changes) {
  const parts = Object.entries({ ...place(), ...changes }).filter(([, value]) => value !== null);
  return `#${new URLSearchParams(parts)}`;
}

export const settle = (changes) => history.replaceState(null, "", link(changes));

/** A sign-in link's key, which leaves the address bar at once. */
export function takeKey() {
  const key = fragment().get("key");
  if (key !== null) settle({});
  return key;
}
