"""Lists the routes of a URLconf."""

from collections.abc import Iterator
from dataclasses import dataclass

from django.urls import URLPattern, URLResolver


@dataclass(frozen=True, slots=True, kw_only=True)
class Route:
    """A URL pattern, with what the enclosing `include()` calls add to it."""

    url_pattern: URLPattern
    namespace_prefix: str  # such as "admin:"
    argument_names: tuple[str, ...]
    template: str  # such as "orders/<int:pk>/"


def iter_routes(
    resolver: URLResolver,
    *,
    namespace_prefix: str = "",
    argument_names: tuple[str, ...] = (),
    template_prefix: str = "",
) -> Iterator[Route]:
    """Yield every route under `resolver`. The keyword arguments describe its parents."""
    for entry in resolver.url_patterns:
        all_argument_names = (*argument_names, *entry.pattern.regex.groupindex)
        template = template_prefix + str(entry.pattern).removeprefix("^")
        if isinstance(entry, URLResolver):
            namespace = f"{entry.namespace}:" if entry.namespace else ""
            yield from iter_routes(
                entry,
                namespace_prefix=namespace_prefix + namespace,
                argument_names=all_argument_names,
                template_prefix=template,
            )
        else:
            yield Route(
                url_pattern=entry,
                namespace_prefix=namespace_prefix,
                argument_names=all_argument_names,
                template=template,
            )
