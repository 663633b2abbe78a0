"""A scripted history with every event type and field.

It keeps to cases with one right answer: threads are one reply deep, no reply is reposted, nobody engages with
their own post, the suspended user engages with nothing, and a muted word is spelt as in the posts it hides.
"""

from .homes import YEAR_2100
from support.api import action, follow, group, member, post

SETTINGS = """
[actions]
long_view = 0.5

[rules]
promoted_positions = []

[text]
dimension = 4
"""
MINUTE = 60_000
DAY = 24 * 60 * MINUTE
ODD_ID = "zoë/7"
ERASED_USER, ERASED_POST = "eve", "eve-1"
USERS = ["ann", "bob", "cat", "dan", "fay", "gus", "hal", "sam", ODD_ID, "42"]
MUTED_WORDS = {"Café": "cafe-post", "SPOILERS": "spoiler-post", "ÉCOLE": "school-post", "猫": "cat-post"}
"""Each word that ann mutes for good, and the post of bob's that it hides."""
FILTERED = {
    "ann": [
        "deleted-post",
        "hidden-post",
        "sam-1",
        "cafe-post",
        "dan-1",
        "ann-1",
        "old-post",
        "bob-1",
        "spam",
    ],
    "cat": ["followers-post", "fay-1", "unlisted-post", "gus-1", "advert", "repost-2"],
    "hal": ["bob-1"],
    "42": ["german-post"],
}
"""Posts that a rule keeps out of a viewer's For You: between them, every rule that explanations name."""


def _user(user_id, **fields):
    return {"type": "user", "user_id": user_id, **fields}


def _word(word, type="mute_word", **fields):
    return {"type": type, "user_id": "ann", "word": word, **fields}


def _edit(post_id, **fields):
    return {"type": "edit_post", "post_id": post_id, **fields}


def history(now):
    """Events a minute apart from a day before `now`, but for those with an `at` of their own."""
    start = now - DAY
    actions = "seen click like bookmark share comment follow_author profile_click long_view"
    events = [
        _user("ann", langs=["en"], interests=["birds"], attributes={"plan": "pro", "age": 31, "staff": True}),
        _user("cat", langs=["en"], interests=["boats"]),
        _user("cat", interests=None),
        _user(42, langs=["en"]),
        _user("fay", private=True),
        _user("gus", discoverable=False),
        _user("dan", status="suspended"),
        _user("dan", status="active"),
        *(follow("ann", user) for user in ["bob", "cat", "dan", "eve", "fay", "sam", "gus", ODD_ID, 42]),
        *(follow(user, "ann") for user in ["bob", "cat", "dan", "eve", "hal"]),
        *(follow(user, "bob") for user in ["dan", "hal", "gus", ODD_ID]),
        follow("bob", "cat"),
        follow("bob", "dan"),
        follow("ann", "gus", "unfollow"),
        post("old-post", "bob", text="From long ago", at=now - 400 * DAY),
        post("ann-1", "ann", text="A heron on the weir", tags=["birds", "river"], lang="en"),
        post(
            "bob-1",
            "bob",
            text='Two lines,\nwith "quotes", a \\ and 🦉',
            media_ids=["m1", 2],
            tags=["owls"],
            lang="en",
            labels=["staff"],
            visibility="public",
            hidden=False,
            attributes={"price": 9.5, "kind": "photo", "sold": False},
            embedding=[0.5, -0.25, 0.0, 1.0],
        ),
        post("cat-1", "cat", text="First draft", media_ids=["m3"], tags=["boats"]),
        _edit("cat-1", text="Second draft", media_ids=None),
        _edit("cat-1", text="An edit that came late, and lost", at=start),
        *(post(f"{user}-1", user, text=f"Greetings from {user}") for user in ["dan", "fay", "gus", "sam"]),
        post(ERASED_POST, ERASED_USER, text="Forget this sentence"),
        post("naïve/post?1", ODD_ID, text="An id that needs escaping"),
        post(7, 42, text="Ids sent as integers"),
        post("followers-post", "bob", text="For my followers", visibility="followers"),
        post("unlisted-post", "bob", text="Not listed", visibility="unlisted"),
        post("hidden-post", "bob", text="Taken down"),
        _edit("hidden-post", hidden=True),
        post("restored-post", "bob", text="Taken down, then put back", hidden=True),
        _edit("restored-post", hidden=False),
        post("deleted-post", "bob", text="Thought better of it"),
        {"type": "delete_post", "post_id": "deleted-post"},
        post("spam", "bob", text="Cheap watches", labels=["spam"]),
        post("weak-post", "bob", text="Meh", labels=["low_quality"]),
        post("advert", "hal", text="Visit our shop", labels=["promoted"]),
        post("german-post", "hal", text="Guten Morgen", lang="de"),
        post("cafe-post", "bob", text="Meet me at the CAFÉ"),
        post("spoiler-post", "bob", text="No spoilers, please"),
        post("school-post", "bob", text="Une école neuve"),
        post("cat-post", "bob", text="うちの猫です"),
        post("football-post", "bob", text="The football is on"),
        post("tennis-post", "bob", text="Rain stopped the tennis"),
        post("golf-post", "bob", text="A round of golf"),
        post("reply-1", "bob", text="Lovely bird", reply_to="ann-1"),
        post("reply-2", "cat", text="Hello back", reply_to="gus-1"),
        post("reply-3", "cat", text="Withdrawn", reply_to="ann-1"),
        {"type": "delete_post", "post_id": "reply-3"},
        post("quote-1", "cat", text="Look at this", quote_of="bob-1"),
        post("quote-2", "bob", text="Well said", quote_of="dan-1"),
        post("repost-1", "cat", repost_of="german-post"),
        post("repost-2", "dan", repost_of="restored-post"),
        *(action("ann", "bob-1", name) for name in actions.split()),
        action("ann", "bob-1", "dwell", value=12.5, surface="home", request_id="from-the-app", position=3),
        *(action(user, "ann-1") for user in ["bob", "cat", "dan", ERASED_USER]),
        action("dan", "ann-1", type="undo_action"),
        action("ann", "repost-1"),
        action("gus", "weak-post", "not_interested"),
        action("gus", "spam", "report"),
        action("cat", "late-post"),
        post("late-post", "bob", text="Liked before it arrived"),
        action("cat", "awaited-post"),
        *(_word(word) for word in MUTED_WORDS),
        _word("football", until=YEAR_2100),
        _word("tennis", until=now - 60 * MINUTE),
        _word("golf"),
        _word("GOLF", "unmute_word"),
        follow("ann", "dan", "mute", until=YEAR_2100),
        follow("ann", "cat", "mute", until=now - 60 * MINUTE),
        follow("bob", "cat", "mute"),
        follow("bob", "cat", "unmute"),
        follow("bob", "hal", "block"),
        follow("dan", "bob", "block"),
        follow("dan", "bob", "unblock"),
        group("club", private=True),
        group("park", private=False),
        *(member(user, "club") for user in ["ann", "hal", "cat"]),
        member("cat", "club", "leave"),
        member("dan", "park"),
        post("club-post", "hal", text="For members", group_id="club"),
        post("park-post", "hal", text="Open to all", group_id="park"),
        *({"type": "follow_tag", "user_id": "cat", "tag": tag} for tag in ["Kites", "owls"]),
        {"type": "unfollow_tag", "user_id": "cat", "tag": "owls"},
        post("kite-post", "hal", text="A windy day", tags=["kites"], pinned=True, expires_at=YEAR_2100),
        post("story", "bob", text="Gone within the hour", expires_at=now - 60 * MINUTE),
        *({"type": "mute_thread", "user_id": user, "post_id": "ann-1"} for user in ["dan", "hal"]),
        {"type": "unmute_thread", "user_id": "hal", "post_id": "reply-1"},
        *(follow("bob", user, "mute_reposts") for user in ["cat", "dan"]),
        follow("bob", "dan", "unmute_reposts"),
        _user("sam", status="suspended"),
        {"type": "erase_user", "user_id": ERASED_USER},
        post("future-post", "cat", text="Dated a year ahead", at=now + 365 * DAY),
    ]
    return [{"at": start + index * MINUTE, **event} for index, event in enumerate(events)]
