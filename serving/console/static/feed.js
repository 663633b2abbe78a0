// A viewer's feed: reading it, acting on it, and showing what moved.

import * as api from "./api.js";
import { difference, ids, movement } from "./changes.js";
import { $, fill, h, id, loader, problem } from "./dom.js";
import { showFunnel } from "./funnel.js";
import { place } from "./place.js";
import { postCard } from "./post.js";
import { toast } from "./toast.js";
import { clearAnswer } from "./why.js";

const PAGE = 20;
const LONGEST_PAGE = 100;

let items = [];
let cursor = null;

// Far down a feed, a note at its top would go unseen.
const run = loader($("posts"), (error) =>
  items.length ? toast(error.message) : fill($("feed-note"), problem(error)),
);

function read(query) {
  const { viewer, feed } = place();
  return api.pageWithStanding({ viewer, feed, limit: PAGE, ...query });
}

export function showFeed() {
  items = [];
  for (const part of ["posts", "feed-note", "page-facts", "steps", "funnel-time"]) fill($(part));
  $("more").hidden = true;
  refresh();
}

/** Reads as far as was shown. `then` is told what changed. */
function refresh(then) {
  const limit = Math.min(Math.max(items.length, PAGE), LONGEST_PAGE);
  return run(
    () => read({ limit }),
    (page) => {
      const [before, after] = [ids(items), ids(page.items)];
      const stayed = before.filter((item) => after.includes(item));
      const mark = (item, position) => before.length > 0 && movement(stayed.indexOf(item), position);
      items = [];
      keepingPlace(() => fill($("posts"), take(page, mark)));
      describe(page);
      showFunnel(page);
      then?.(difference(before, after));
    },
  );
}

function showMore() {
  run(
    () => read({ cursor }),
    (page) => {
      const cards = take(page);
      $("posts").append(...cards);
      cards[0]?.focus();
    },
  );
}

/** Adds a page to `items`, and returns its cards. */
function take(page, mark) {
  const start = items.length;
  items.push(...page.items);
  cursor = page.next_cursor;
  $("more").hidden = cursor === null;
  const context = { viewer: place().viewer, standing: page.standing, ranker: page.model?.ranker, act };
  return page.items.map((item, index) => postCard(item, start + index, mark?.(item.item_id, index), context));
}

function describe(page) {
  fill(
    $("page-facts"),
    page.variant
      ?.split(" ")
      .map((variant) => h("span.chip", { title: "The viewer's experiment and variant" }, variant)),
    page.degraded.map((part) => h("span.chip", { "data-tone": "warn" }, `degraded: ${part}`)),
  );
  const { viewer, feed } = place();
  const empty =
    feed === "following"
      ? "Nothing here: neither the viewer nor anyone they follow has posted."
      : "Nothing here: no visible, unseen post is within for_you.max_age_days.";
  const notes = [
    !viewer && "This is what a logged-out visitor gets. Name a user to act as them.",
    viewer && !page.standing.known && ["No event names ", id(viewer), ", who is read as a new user."],
    !page.items.length && page.next_cursor === null && empty,
  ];
  fill(
    $("feed-note"),
    notes.map((note) => note && h("p.note", {}, note)),
  );
}

/** Slides each card from where it stood, and hands the focus to the same post or the one now in its place. */
function keepingPlace(redraw) {
  const old = [...$("posts").children];
  const tops = new Map(old.map((card) => [card.dataset.item, card.offsetTop]));
  const active = document.activeElement;
  const index = old.indexOf(active.closest(".post"));
  redraw();
  const cards = [...$("posts").children];
  if (index >= 0) {
    const same = cards.find((card) => card.dataset.item === old[index].dataset.item);
    const target = same?.querySelector(`[data-deed="${active.dataset.deed}"]`) ?? same ?? cards[index];
    (target ?? $("posts")).focus({ preventScroll: true });
  }
  if (!old.length || matchMedia("(prefers-reduced-motion: reduce)").matches) return;
  for (const card of cards) {
    const top = tops.get(card.dataset.item);
    const from = top === undefined ? { opacity: 0 } : { translate: `0 ${top - card.offsetTop}px` };
    card.animate([from, {}], { duration: 450, easing: "ease" });
  }
}

async function act(said, event, opposite) {
  try {
    await api.send(event);
  } catch (error) {
    return toast(error.message);
  }
  const undo = opposite && (() => act("Undone", opposite));
  toast([said, "."], undo);
  clearAnswer();
  await refresh((changed) => toast([said, `: ${changed}.`], undo));
}

$("refresh").addEventListener("click", () => refresh());
$("more").addEventListener("click", showMore);
