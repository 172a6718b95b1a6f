"""Hands out numbered pages or state slots, and remembers what the released ones still hold."""

from collections import OrderedDict

SPARE = 0  # never handed out: padding writes here


class Pool:
    """Items 1 to `size`. An item with a key keeps its contents after release, until nothing else is left to take."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._empty = list(range(size, SPARE, -1))  # a stack, so that memory once touched is used first
        self._idle: OrderedDict[int, None] = OrderedDict()  # keyed and unheld, the longest unused first
        self._holders: dict[int, int] = {}
        self._items: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def __contains__(self, key: bytes) -> bool:
        return key in self._items

    def __getitem__(self, key: bytes) -> int:
        return self._items[key]

    def take(self) -> int:
        item = self._empty.pop() if self._empty else self._idle.popitem(last=False)[0]
        self.forget(item)
        self._holders[item] = 1
        return item

    def share(self, key: bytes) -> int:
        item = self._items[key]
        self._idle.pop(item, None)
        self._holders[item] = self._holders.get(item, 0) + 1
        return item

    def release(self, item: int) -> None:
        self._holders[item] -= 1
        if self._holders[item]:
            return
        del self._holders[item]
        if item in self._keys:
            self._idle[item] = None
        else:
            self._empty.append(item)
        assert self.available + len(self._holders) == self.size

    def publish(self, item: int, key: bytes) -> None:
        """Offers a held item to whoever asks for `key`. What that names in it must not change again."""
        if key not in self._items:
            self._items[key], self._keys[item] = item, key

    def withdraw(self, key: bytes) -> None:
        """Ends the offer under a key, if there is one."""
        if key in self._items:
            self.forget(item := self.share(key))
            self.release(item)

    def forget(self, item: int) -> None:
        """Withdraws the offer of a held item."""
        if item in self._keys:
            del self._items[self._keys.pop(item)]
