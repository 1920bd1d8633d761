"""Wildcard patterns, in which `*` matches any run of characters."""

import re


def translate_glob(glob: str) -> str:
    """Return the regular expression for `glob`. Compile it with re.DOTALL."""
    prefix, *literals = map(re.escape, glob.split("*"))
    if not literals:
        return prefix
    # Without atomic groups, each further `*` would multiply the backtracking on hostile input.
    middle = "".join(f"(?>.*?{literal})" for literal in literals[:-1])
    return f"{prefix}{middle}.*{literals[-1]}"


def translate_user_agent_glob(glob: str) -> str:
    """Like `translate_glob`, but a product such as GPTBot/1.2 also matches inside the header.

    One with a version must match the whole header if it comes first, since browsers all start
    with Mozilla/5.0.
    """
    product = glob.removesuffix("*")
    if not product or "*" in product:
        return translate_glob(glob)
    start = r".*[ (;]" if "/" in product else r"(?:.*[ (;])?"
    end = ".*" if glob.endswith("*") else r"(?:[ ;)/].*)?"
    return f"{translate_glob(glob)}|{start}{re.escape(product)}{end}"
