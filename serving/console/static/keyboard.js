// Shortcuts. None writes anything: a stray key must not act as a real user.

import { $ } from "./dom.js";

const focused = () => document.activeElement.closest(".post");

const SHORTCUTS = new Map([
  ["j", () => (focused() ? focused().nextElementSibling : $("posts").firstElementChild)?.focus()],
  ["k", () => focused()?.previousElementSibling?.focus()],
  ["e", () => focused()?.querySelector("summary")?.click()],
  ["/", () => $("viewer").select()],
]);

addEventListener("keydown", (event) => {
  const shortcut = SHORTCUTS.get(event.key);
  if (!shortcut || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input")) return;
  event.preventDefault();
  shortcut();
});
