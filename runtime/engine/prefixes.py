"""Who holds each page and slot of the cache: a request, a cached prefix, or nobody. It holds no tensors.

Keys and values can be cut anywhere, but a recurrent state cannot. So a tree of whole pages is shared between requests,
and a *snapshot* hangs from it wherever a prefill has stopped: a copy of the slot, and of the page that it had begun.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


@dataclass(eq=False)
class Node:
    """A whole page, or a snapshot, that follows its parent's tokens."""

    parent: "Node | None" = None
    tokens: bytes = b""
    page: int | None = None
    slot: int | None = None  # a snapshot's
    length: int = 0  # of the prefix that ends with it
    users: int = 0
    children: dict[bytes, "Node"] = field(default_factory=dict)
    snapshots: dict[bytes, "Node"] = field(default_factory=dict)


class Key(NamedTuple):
    """All that decides what a prompt leaves in the cache, apart from the weights."""

    scope: Hashable  # the adapter, and the request's salt
    tokens: np.ndarray  # int64. An item's placeholders are replaced by a hash of its values

    def shared_with(self, other: "Key") -> int:
        count = min(len(self.tokens), len(other.tokens)) if self.scope == other.scope else 0
        differs = self.tokens[:count] != other.tokens[:count]
        return int(differs.argmax()) if differs.any() else count


class Hit(NamedTuple):
    length: int = 0  # the tokens that need not be computed
    pages: tuple[Node, ...] = ()
    snapshot: Node | None = None
    matched: int = 0  # the tokens of all pages that match, even where no snapshot follows them


class Copy(NamedTuple):
    """Each is a source and a target. Copies are made in order, before anything else is written."""

    slots: tuple[int, int]
    pages: tuple[int, int] | None


class Prefixes:
    """What no request uses is evicted when its room is needed, oldest first.

    With drafts, the MTP head's entry for a token depends on the next one too, so `lookahead` more tokens must match.
    """

    def __init__(self, slots: int, pages: int, page_size: int, lookahead: int, has_states: bool) -> None:
        self.free_slots = list(range(slots))
        self.free_pages = list(range(pages))
        self.lookahead = lookahead
        self.has_states = has_states
        self._page_size = page_size
        self._roots: dict[Hashable, Node] = {}
        self._idle: OrderedDict[Node, None] = OrderedDict()  # unused and with a page. Children come before parents
        self._snapshots: OrderedDict[Node, None] = OrderedDict()  # least recently used first

    @property
    def available_pages(self) -> int:
        return len(self.free_pages) + len(self._idle)

    def take_page(self) -> int:
        if not self.free_pages:
            self._evict(next(iter(self._idle)))
        return self.free_pages.pop()

    def take_slot(self) -> int:
        if not self.free_slots:
            self._evict(next(iter(self._snapshots)))
        return self.free_slots.pop()

    def find(self, key: Key) -> Hit:
        """The longest prefix that can be continued. It leaves at least one token to compute."""
        node, size, longest = self._roots.get(key.scope), self._page_size, len(key.tokens) - 1
        path: list[Node] = []
        length, snapshot = 0, None
        while node is not None:
            if not self.has_states and node.length > length:
                length, snapshot = node.length, None
            ahead = self._key_bytes(key, node.length, node.length + size)
            for tokens, candidate in node.snapshots.items():
                if length < candidate.length <= longest and ahead.startswith(tokens):
                    length, snapshot = candidate.length, candidate
            node = node.children.get(ahead) if node.length + size <= longest else None
            path += [node] if node else []
        return Hit(length, tuple(path[: length // size]), snapshot, len(path) * size)

    def hold(self, nodes: tuple[Node, ...]) -> None:
        for node in nodes:
            node.users += 1
            self._idle.pop(node, None)

    def touch(self, snapshot: Node) -> None:
        self._snapshots.move_to_end(snapshot)
        if snapshot.page is not None:
            self._idle.move_to_end(snapshot)

    def release(self, nodes: list[Node]) -> None:
        for node in reversed(nodes):
            node.users -= 1
            if not node.users:
                self._idle[node] = None

    def share(self, key: Key, held: list[Node], page: int) -> Node:
        """The node of the prompt's next page after those `held`. If there is one already, `page` is freed."""
        parent = held[-1] if held else self._root(key)
        tokens = self._key_bytes(key, parent.length, parent.length + self._page_size)
        node = parent.children.setdefault(tokens, Node(parent, tokens, page, length=parent.length + self._page_size))
        if node.page != page:
            self.free_pages.append(page)
        self.hold((node,))
        return node

    def snapshot(self, key: Key, held: list[Node], length: int, slot: int, pages: list[int]) -> Copy | None:
        """Keep the prompt's first `length` tokens, if there is room. `held` are all the whole pages among them."""
        start = len(held) * self._page_size
        if not (self.free_slots or self._snapshots) or (length > start and not self.available_pages):
            return None
        tokens, known = self._key_bytes(key, start, length), held[-1] if held else self._roots.get(key.scope)
        if known and tokens in known.snapshots:
            return None
        page, its_slot = self.take_page() if length > start else None, self.take_slot()
        parent = held[-1] if held else self._root(key)
        node = parent.snapshots[tokens] = Node(parent, tokens, page, its_slot, length)
        self._snapshots[node] = None
        if page is not None:
            self._idle[node] = None
        return Copy((slot, its_slot), None if page is None else (pages[len(held)], page))

    def clear(self) -> None:
        """Forget every prefix. No request may hold one."""
        for root in list(self._roots.values()):
            for snapshot in list(root.snapshots.values()):
                self._evict(snapshot)
        while self._idle:
            self._evict(next(iter(self._idle)))

    def _root(self, key: Key) -> Node:
        return self._roots.setdefault(key.scope, _Root(scope=key.scope))

    def _key_bytes(self, key: Key, start: int, stop: int) -> bytes:
        """All tokens on which the cache's entries from `start` to `stop` depend, beyond the earlier ones."""
        return key.tokens[start : stop + self.lookahead].tobytes()

    def _evict(self, node: Node) -> None:
        for snapshot in list(node.snapshots.values()):
            self._evict(snapshot)
        assert node.parent is not None and not node.children
        del (node.parent.children if node.slot is None else node.parent.snapshots)[node.tokens]
        if node.page is not None:
            del self._idle[node]
            self.free_pages.append(node.page)
        if node.slot is not None:
            del self._snapshots[node]
            self.free_slots.append(node.slot)
        if isinstance(node.parent, _Root) and not (node.parent.children or node.parent.snapshots):
            del self._roots[node.parent.scope]


@dataclass(eq=False)
class _Root(Node):
    scope: Hashable = None
