"""The rules of visibility and Following, stated plainly over a list of events. Shares no code with Feedloom.

Events are dicts that the API took, in that order, each with a numeric `at` in milliseconds (10^11 or more).
Give posts different times: the order within one instant is Feedloom's own choice.
"""

import unicodedata
from collections import defaultdict
from itertools import groupby

QUOTE_DEPTH = 4
REPOST_WINDOW = 48 * 3600 * 1000
UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


class Reference:
    def __init__(self, events, now=None):
        self.now = now or max((event["at"] for event in events), default=0)
        self.erased = {event["user_id"] for event in events if event["type"] == "erase_user"}
        self.deleted = {event["post_id"] for event in events if event["type"] == "delete_post"}
        self.posts = {}
        for event in events:
            if event["type"] == "post":
                self.posts.setdefault(event["post_id"], event)
            elif event["type"] == "erase_user":
                self._erase(event["user_id"])
        self.fields = defaultdict(dict)  # of ("post", id) and ("user", id)
        self.relations = {}  # (kind, user, target or word): until when
        for event in sorted(events, key=_precedence):
            kind = event["type"]
            if kind in ("post", "edit_post"):
                self.fields["post", event["post_id"]] |= event
            elif kind == "user":
                self.fields["user", event["user_id"]] |= event
            elif kind.removeprefix("un") in ("follow", "block", "mute", "mute_word"):
                other = event.get("target_id") or _fold(event["word"])
                until = 0 if kind.startswith("un") else event.get("until") or float("inf")
                if self.erased.isdisjoint({event["user_id"], event.get("target_id")}):
                    self.relations[kind.removeprefix("un"), event["user_id"], other] = until
        self.words = defaultdict(list)
        for kind, user, word in self.relations:
            if kind == "mute_word" and self.stands(kind, user, word):
                self.words[user].append(word)

    def stands(self, kind, user, other):
        return self.relations.get((kind, user, other), 0) > self.now

    def original(self, post_id):
        """The stored post at the end of a chain of reposts, if there is one."""
        for _ in range(len(self.posts) + 1):
            post = self.posts.get(post_id)
            if not post or not post.get("repost_of"):
                return post
            post_id = post["repost_of"]
        return None

    def visible(self, viewer, post_id):
        post, original = self.posts.get(post_id), self.original(post_id)
        return bool(original) and self._allows(viewer, post) and self._allows(viewer, original)

    def following(self, viewer):
        """The item ids of the whole feed."""

        def in_network(post):
            return post["author_id"] == viewer or self.stands("follow", viewer, post["author_id"])

        posts = [post for id, post in self.posts.items() if in_network(post) and self.visible(viewer, id)]
        feed = []
        for post in sorted(posts, key=lambda post: -post["at"]):
            if post.get("reply_to") and post["author_id"] != viewer:
                parent = self.posts.get(post["reply_to"])
                if not parent or not (in_network(parent) or parent["author_id"] == post["author_id"]):
                    continue
            if post.get("repost_of") and any(
                0 < post["at"] - other["at"] <= REPOST_WINDOW
                and self.original(other["post_id"]) is self.original(post["post_id"])
                for other in posts
            ):
                continue
            feed.append(post["post_id"])
        return feed

    def _erase(self, user):
        """Their posts go. A repost of one of their reposts stays a repost of what that one named."""

        def skipping_theirs(post):
            for _ in self.posts:
                middle = self.posts.get(post.get("repost_of"), {})
                if middle.get("author_id") == user and middle.get("repost_of"):
                    post = post | {"repost_of": middle["repost_of"]}
                else:
                    break
            return post

        self.posts = {
            id: skipping_theirs(post) for id, post in self.posts.items() if post["author_id"] != user
        }

    def _allows(self, viewer, post):
        author, content = post["author_id"], self.fields["post", post["post_id"]]
        profile = self.fields["user", author]
        if post["post_id"] in self.deleted:
            return False
        if author == viewer:
            return True
        if content.get("hidden") or profile.get("status") == "suspended":
            return False
        restricted = content.get("visibility") == "followers" or profile.get("private")
        if restricted and not self.stands("follow", viewer, author):
            return False
        chain, link = [post], post
        for _ in range(QUOTE_DEPTH):
            chain += self._linked(link.get("quote_of"))
            link = self.original(link.get("quote_of")) or {}
        for other in {each["author_id"] for each in chain + self._linked(post.get("reply_to"))}:
            if any(self.stands(*tie) for tie in _silencing(viewer, other)):
                return False
        texts = [self.fields["post", each["post_id"]].get("text") or "" for each in chain]
        return not any(_holds(text, word) for text in texts for word in self.words[viewer])

    def _linked(self, post_id):
        """A link to a repost is a link to its original too."""
        return [post for post in (self.posts.get(post_id), self.original(post_id)) if post]


def _silencing(viewer, other):
    return ("block", viewer, other), ("block", other, viewer), ("mute", viewer, other)


def _precedence(event):
    wins_ties = event["type"] in ("unfollow", "block", "mute", "mute_word", "edit_post")
    return event["at"], wins_ties, event.get("until") or float("inf")


def _fold(text):
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _tokens(text):
    """A run of a spaced script's letters is one token; any other character is its own."""

    def is_spaced_letter(character):
        name = unicodedata.name(character, "")
        is_letter = unicodedata.category(character)[0] in "LMN" or character == "_"
        return is_letter and not name.startswith((*UNSPACED, "VARIATION"))

    runs = groupby(_fold(text), is_spaced_letter)
    return [token for spaced, run in runs for token in (["".join(run)] if spaced else run)]


def _holds(text, word):
    text, word = _tokens(text), _tokens(word)
    return any(text[start : start + len(word)] == word for start in range(len(text)))
