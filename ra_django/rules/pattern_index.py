"""An index of path patterns, whose lookup time does not depend on their number."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ra_django.rules.globs import translate_glob
from ra_django.rules.patterns import ANY_SEGMENT, Pattern


@dataclass(slots=True)
class _TrieNode[T]:
    children: dict[str, _TrieNode[T]] = field(default_factory=dict)
    exact_values: list[T] = field(default_factory=list)  # of patterns that end here
    prefix_values: list[T] = field(default_factory=list)  # of patterns that end here with /*
    glob_values: list[tuple[re.Pattern[str], T]] = field(default_factory=list)


class PatternIndex[T]:
    """Maps patterns to values, in a trie of path segments.

    Unless `exact` is set, lookups ignore letter case and repeated slashes.
    """

    def __init__(self, entries: Iterable[tuple[Pattern, T]], *, exact: bool = False) -> None:
        self._exact = exact
        self._root = _TrieNode[T]()
        self._values_by_url_name: dict[str, list[T]] = {}
        for pattern, value in entries:
            if pattern.url_name:
                self._values_by_url_name.setdefault(pattern.url_name.lower(), []).append(value)
            else:
                self._insert_path_pattern(pattern, value)

    @property
    def has_url_names(self) -> bool:
        return bool(self._values_by_url_name)

    def find_by_path(self, path: str) -> list[T]:
        if self._exact:
            segments = path.removesuffix("/").split("/")[1:]
        else:
            segments = [segment for segment in path.casefold().split("/") if segment]
        values: list[T] = []
        queue = [(self._root, 0)]
        for node, depth in queue:
            values += node.prefix_values
            if node.glob_values:
                remainder = "/".join(["", *segments[depth:], ""])
                values += [value for regex, value in node.glob_values if regex.fullmatch(remainder)]
            if depth == len(segments):
                values += node.exact_values
            elif children := node.children:
                segment = segments[depth]
                if segment in children:
                    queue.append((children[segment], depth + 1))
                if ANY_SEGMENT in children and segment != ANY_SEGMENT:
                    queue.append((children[ANY_SEGMENT], depth + 1))
        return values

    def find_by_url_name(self, url_name: str) -> Iterator[T]:
        """Yield the values for `url_name`, and for `namespace:*` of each enclosing namespace."""
        name = url_name.lower()
        yield from self._values_by_url_name.get(name, ())
        while name := name.rpartition(":")[0]:
            yield from self._values_by_url_name.get(f"{name}:*", ())

    def _insert_path_pattern(self, pattern: Pattern, value: T) -> None:
        segments = [segment if self._exact else segment.casefold() for segment in pattern.segments]
        node = self._root
        for index, segment in enumerate(segments):
            if segments[index:] == ["*"]:
                node.prefix_values.append(value)
                return
            if "*" in segment:
                is_anchored = not pattern.text.startswith("*")
                regex = _compile_remainder(segments[index:], is_anchored=is_anchored)
                node.glob_values.append((regex, value))
                return
            node = node.children.setdefault(segment, _TrieNode())
        node.exact_values.append(value)


def _compile_remainder(segments: Sequence[str], *, is_anchored: bool) -> re.Pattern[str]:
    """Compile a regex for the rest of a path, which has a slash before and after each segment."""
    glob = "/".join(segments)
    if is_anchored:
        glob = f"/{glob}"
    if not glob.endswith("*"):
        glob += "/"
    return re.compile(translate_glob(glob).replace(ANY_SEGMENT, "[^/]+"), re.DOTALL)
