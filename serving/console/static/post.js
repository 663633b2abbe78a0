// One post's card.

import { h, id } from "./dom.js";
import { age, count, moment, whole, words } from "./format.js";
import { SOURCES } from "./glossary.js";
import { icon } from "./icons.js";
import { link } from "./place.js";
import { scoreDetails } from "./score.js";

export const sourceChips = (sources) =>
  sources.map((source) =>
    h("span.chip", { "data-source": source, title: SOURCES.get(source) }, words(source)),
  );

export function postCard(item, position, mark, context) {
  const { viewer, standing } = context;
  const deeds = deedsOn(item, context);
  const other = viewer && viewer !== item.author_id;
  const links = [
    ["Reposted by ", item.reposted_by],
    ["Replies to ", item.reply_to],
    ["Quotes ", item.quote_of],
  ].filter(([, target]) => target !== null);
  return h(
    "li.post.card",
    { "data-item": item.item_id, tabindex: -1 },
    h("div.margin", {}, avatar(item.author_id), h("span.rank", {}, `#${position + 1}`), mark),
    h(
      "article.stack",
      {},
      h(
        "div.row",
        {},
        h(
          "a.author",
          { href: link({ viewer: item.author_id }), title: "View as this user" },
          id(item.author_id),
        ),
        h(
          "time.hint",
          { datetime: item.created_at, title: moment(item.created_at) },
          age(item.created_at, standing.now),
        ),
        h("span.hint.post-id", { title: "The post's id" }, id(item.post_id)),
        other && deeds.follow,
        h("span.row.grow.end.sources", {}, sourceChips(item.sources)),
      ),
      links.map(([how, target]) => h("p.hint", {}, how, id(target))),
      item.text && h("p.text", { dir: "auto" }, item.text),
      item.media_ids.length > 0 && h("p.hint", {}, count(item.media_ids.length, "attachment")),
      h(
        "div.row.deeds",
        {},
        deeds.like,
        tally("reply", "Replies", item.counts.reply),
        tally("repost", "Reposts", item.counts.repost),
        other && h("span.row.grow.end", {}, deeds.reject, deeds.block),
      ),
      item.score !== null && scoreDetails(item, context),
    ),
  );
}

function avatar(author) {
  const letters = [...author];
  const hue = letters.reduce((hash, letter) => (hash * 31 + letter.codePointAt(0) * 137) % 359, 0);
  const initials = author.match(/\d\d?$/)?.[0] ?? letters[0].toUpperCase(); // numbered ids all start alike
  return h("span.avatar", { "--hue": hue, "aria-hidden": true }, initials);
}

const tally = (name, label, number) =>
  h(
    "span.tally",
    { role: "img", "aria-label": `${label}: ${number}`, title: label },
    icon(name),
    whole(number),
  );

function deedsOn({ post_id, author_id, counts }, { viewer: user_id, standing, act }) {
  // Each gives an event and its opposite.
  const action = (action) => ["action", "undo_action"].map((type) => ({ type, user_id, post_id, action }));
  const relation = (name) => [name, `un${name}`].map((type) => ({ type, user_id, target_id: author_id }));
  const button = (deed, said, events, properties, ...label) => {
    // A double click's second half would land on whichever post had slid into this place.
    const onclick = (click) => click.detail < 2 && act(said, ...events);
    return h("button.quiet", { "data-deed": deed, onclick, ...properties }, label);
  };

  const liked = standing.liked.includes(post_id);
  const followed = standing.followed.includes(author_id);
  return {
    like: button(
      "like",
      [liked ? "Unliked " : "Liked ", id(post_id)],
      liked ? action("like").reverse() : action("like"),
      { "aria-label": `Like: ${counts.like}`, "aria-pressed": liked, disabled: user_id ? null : "" },
      icon("like"),
      whole(counts.like),
    ),
    follow: button(
      "follow",
      [followed ? "Unfollowed " : "Followed ", id(author_id)],
      followed ? relation("follow").reverse() : relation("follow"),
      { "data-followed": followed },
      followed ? "Unfollow" : "Follow",
    ),
    reject: button(
      "reject",
      ["Not interested in ", id(post_id)],
      action("not_interested"),
      {},
      icon("reject"),
      h("span.label", {}, "Not interested"),
    ),
    block: button(
      "block",
      ["Blocked ", id(author_id)],
      relation("block"),
      {},
      icon("block"),
      h("span.label", {}, "Block"),
    ),
  };
}
