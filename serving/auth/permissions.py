"""What a user's own token may write, through the REST routes or /api/events."""

from collections.abc import Collection, Iterable

from ...data.actions import IMPLIED
from ...data.errors import FeedloomError
from ...data.event_types import BY_NAME, Target
from ...data.events import Action, AuthoredPost, DeletePost, Event, Membership, Relation
from ...data.store.permission_queries import joined_groups, private_users, public_groups
from ...rankers.visibility.loader import ViewerContext

_SERVER_ONLY_FIELDS = ("labels", "hidden", "pinned", "attributes", "embedding")


class WritePermissions:
    """Authorizes a batch of events. It loads what they name once, so that the rules make no query."""

    def __init__(self, viewer: ViewerContext, user_id: str | None, events: Collection[Event]) -> None:
        """With no `user_id`, it is the app itself that acts, and every post is its own."""
        self._user_id = user_id
        posts = viewer.named({id for event in events for id in _posts_named(event)})
        visible = set(viewer.visible_ids(post.id for post in posts.values()))
        self._visible_posts = {id for id, post in posts.items() if post.id in visible}
        self._own_posts = {
            id
            for id, post in posts.items()
            if post.author and (user_id is None or post.author == viewer.internal_id)
        }
        followees = [
            event.target_id for event in events if isinstance(event, Relation) and event.type == "follow"
        ]
        self._private_followees = private_users(viewer.connection, followees)
        self._reply_groups = {
            id: _group_of_replies(viewer, post.id) for id, post in posts.items() if post.id in visible
        }
        memberships = {event.group_id for event in events if isinstance(event, Membership)}
        named = {event.group_id for event in events if isinstance(event, AuthoredPost) and event.reply_to}
        asked = memberships | named | set(self._reply_groups.values() if any(named) else ())
        self._public_groups = public_groups(viewer.connection, {group for group in asked if group})
        posted_in = {
            group for event in events if isinstance(event, AuthoredPost) and (group := self._group(event))
        }
        self._joined_groups = joined_groups(viewer.connection, viewer.internal_id, posted_in)

    def check_posts(self, event: Event) -> None:
        """Raise unless the user can see each post that the event names, and deletes only their own."""
        if isinstance(event, DeletePost) and event.post_id in self._own_posts:
            return
        if not self._visible_posts.issuperset(_posts_named(event)):
            raise no_such_post()
        if isinstance(event, DeletePost):
            raise _forbidden("only its author may delete a post")

    def authorize(self, event: Event, allowed: Collection[str]) -> Event:
        """Raise if the token may not send the event, or return the event as it may be stored.

        The server, not the user, chooses its time, a new post's id and a reply's group. `allowed` is
        `auth.user_writes`. A batch's events must come in order, since a join counts for the posts after it.
        """
        permission = BY_NAME[event.type].permission
        if permission is None:
            raise _forbidden(f"a user's token cannot send {event.type}; use a server key")
        if permission not in allowed and not (isinstance(event, Action) and event.action in allowed):
            raise _forbidden("auth.user_writes does not let a user's token send this; use a server key")
        fields = vars(event)
        if fields.get("user_id", fields.get("author_id", self._user_id)) != self._user_id:
            raise _forbidden("a user's token acts only as its subject")
        for name in _SERVER_ONLY_FIELDS:
            if fields.get(name) is not None:
                raise _forbidden(f"a user's token cannot set {name}; use a server key")
        if event.type == "follow" and fields["target_id"] in self._private_followees:
            raise _forbidden("the account is private; the app's server must approve and send this follow")
        self.check_posts(event)
        if isinstance(event, Membership):
            self._change_membership(event)
        if not isinstance(event, AuthoredPost):
            return event.model_copy(update={"at": None})
        if (group := self._group(event)) and group not in self._joined_groups:
            raise _forbidden("a user's token posts and replies only in groups that its user has joined")
        if self._is_private(event.group_id) and not self._is_private(group):
            raise _forbidden(
                "a reply takes its parent's group, so this one would be public; leave out group_id"
            )
        return event.model_copy(update={"at": None, "post_id": None, "group_id": group})

    def _is_private(self, group: str | None) -> bool:
        """For a reply's groups. Any other post's group counts as private, and is kept."""
        return group is not None and group not in self._public_groups

    def _change_membership(self, event: Membership) -> None:
        if event.type == "leave":
            self._joined_groups.discard(event.group_id)
        elif event.group_id in self._public_groups:
            self._joined_groups.add(event.group_id)
        else:  # the same for a private group and an unknown one
            raise _forbidden("the group is not public; the app's server must approve and send this join")

    def _group(self, post: AuthoredPost) -> str | None:
        return self._reply_groups.get(post.reply_to) if post.reply_to else post.group_id


def no_such_post() -> FeedloomError:
    """The same error for a missing post and a hidden one, so that it does not reveal which."""
    return FeedloomError("there is no such post, or the viewer cannot see it", "not_found")


def _group_of_replies(viewer: ViewerContext, parent: int) -> str | None:
    """A visible post's group. If it has none, that of its original, or of its thread's root."""
    post = viewer.posts[parent]
    shown = viewer.posts[post.original or post.id]
    return post.group_id or shown.group_id or viewer.posts[shown.root or shown.id].group_id


def _posts_named(event: Event) -> Iterable[str]:
    if isinstance(event, AuthoredPost):
        return [id for link in IMPLIED if (id := getattr(event, link))]
    if event.type == "unmute_thread":  # the user may have lost sight of it since
        return []
    return [vars(event)["post_id"]] if BY_NAME[event.type].target is Target.POST else []


def _forbidden(message: str) -> FeedloomError:
    return FeedloomError(message, "forbidden")
