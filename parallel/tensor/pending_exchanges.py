"""Notice a weight that the mesh cut, but whose ranks' results nothing joined. That would be silently wrong."""

from collections import defaultdict
from collections.abc import Iterable

from ...functional import InputError

EXPERTS = "sent tokens to the other ranks' experts"
EXPERT_COLUMNS = "added up the ranks' columns of these experts"


class Joins:
    """The exchanges that one micro-batch's cut weights call for. A projection's own exchange is named by its path."""

    def __init__(self) -> None:
        self._due: dict[str, set[str]] = defaultdict(set)
        self._made: set[tuple[str, str]] = set()

    def expect(self, exchange: str, path: str) -> None:
        if (exchange, path) not in self._made:
            self._due[exchange].add(path)

    def note(self, exchange: str) -> None:
        self._made.update((exchange, path) for path in self._due.pop(exchange, ()))

    def check(self, used: Iterable[str]) -> None:
        """Raise if one of the `used` leaves still lacks its exchange."""
        for path in used if self._due else ():
            if path in self._due.get(path, ()):
                raise InputError(
                    f"the mesh cuts {path!r}, and only F.linear joins the ranks' results, but it was not called. Apply "
                    "this projection with F.linear in every call, or name its heads or mlp axis None to keep it whole."
                )
            for exchange in EXPERTS, EXPERT_COLUMNS:
                if path in self._due.get(exchange, ()):
                    raise InputError(
                        f"the mesh cuts {path!r}, but nothing {exchange}. Use models.MOE, or name its experts and mlp "
                        "axes None to keep it whole."
                    )
