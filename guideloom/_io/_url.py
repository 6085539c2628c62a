"""A URL, kept apart from its secrets so that the rest of the package can show, trace and store its path freely."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

# A password may hold "/" or "@". But "host:8080/a@b" has none, and "abfs://container@account" names a container.
# Nor is the ARN of an S3 access point a login.
_LOGIN = re.compile(
    r"(?<=://)(?!arn:aws)[^/:@\[]*:(?![0-9]*(?:/|$))[^@]*@(?:[^/]*@)?|(?:(?<=http://)|(?<=https://))[^/?]*@"
)
_QUERY = re.compile(r"\?[^/?]*=.*", re.DOTALL)  # Without "=", the "?" is a glob's.
_CHAIN = re.compile(r"::(?=[a-z][a-z0-9+.-]*(?:://|::))")
_URL_IN_TEXT = re.compile(r"""(?<![a-zA-Z0-9+.-])[a-zA-Z][a-zA-Z0-9+.-]*://\S+?(?=['",.:;)\]}]*(\s|$))""")
_ROOT = re.compile(r"[^:/]+://[^/]*")


def is_url(path: str) -> bool:
    return bool(re.match(r"([a-zA-Z][a-zA-Z0-9+.-]*::)*[a-zA-Z][a-zA-Z0-9+._-]*://", path))


def without_secrets(text: str) -> str:
    """Return a text with the login and the query taken out of every URL in it, so that it is safe to show or log."""
    return _URL_IN_TEXT.sub(lambda found: Url(found[0]).path if re.search("[@?]", found[0]) else found[0], text)


def _links(url: str) -> tuple[list[str], int]:
    """Split a chain such as "zip://folder::s3://bucket/a.zip". Return its links, and which link holds the path."""
    links = _CHAIN.split(url) if is_url(url) else [url]
    return links, next((place for place, link in enumerate(links) if "://" in link), 0)


def _strings(value: Any) -> Iterator[str]:
    """Yield every string in nested options."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


class Url:
    """A URL and its storage options. `path` has no login and no query: the secrets are used only to make requests."""

    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        self.options = dict(options or {})
        self._hidden: dict[str, tuple[str, str]] = {}  # The login and the query of each host.
        links, main = _links(url)
        for place, link in enumerate(links if is_url(url) else ()):
            login = _LOGIN.search(link)
            link = link.replace(login[0], "", 1) if login else link
            query = _QUERY.search(link)
            link = link[: query.start()] if query else link
            if root := _ROOT.match(link):
                self._hidden[root[0]] = (login[0] if login else "", query[0] if query else "")
                link = root[0] + link[root.end() :].rstrip("/") if place == main else link
            links[place] = link
        self.path = "::".join(links)

    def at(self, path: str) -> Url:
        """Return the URL of another path, with the same options. On the same host, it keeps the login and query too."""
        url = Url(path, self.options)
        for root, secrets in url._hidden.items():
            if not any(secrets):
                url._hidden[root] = self._hidden.get(root, secrets)
        return url

    def join(self, name: str) -> str:
        """Return the path of a file or folder within this folder."""
        links, main = _links(self.path)
        links[main] += name if links[main].endswith("://") else f"/{name}"
        return "::".join(links)

    def split(self) -> tuple[Url, str]:
        """Return the parent folder and the last name. A host or bucket has no parent, and gives itself and ""."""
        links, main = _links(self.path)
        protocol, _, rest = links[main].partition("://")
        parent, slash, name = rest.rpartition("/")
        if not slash and len(links) == 1 and protocol != "memory":
            return self, ""
        links[main] = f"{protocol}://{parent}"
        return self.at("::".join(links)), name

    @property
    def protocols(self) -> list[str]:
        return [link.partition("://")[0].lower() for link in _links(self.path)[0]] if is_url(self.path) else ["file"]

    def filesystem_options(self) -> dict[str, Any]:
        """Return the options for fsspec. If they are keyed by protocol, pick this URL's, as fsspec does for a chain."""
        import fsspec

        known = fsspec.available_protocols()
        options = self.options
        if len(self.protocols) == 1 and all(key in known and isinstance(options[key], Mapping) for key in options):
            return dict(options.get(self.protocols[0], {}))
        return options

    @property
    def is_web(self) -> bool:
        return self.protocols[0] in ("http", "https")

    def root(self) -> str:
        """Return the part that all URLs on one connection share, such as "s3://bucket". It includes secrets."""
        links, main = self._real_links()
        if not is_url(self.path):
            return "file://"
        login = next(iter(self._hidden.values()))[0]
        protocol, _, rest = links[main].partition("://")
        host = re.split("[/?]", rest.removeprefix(login))[0]
        links[main] = f"{protocol}://" if main < len(links) - 1 else f"{protocol}://{login}{host}"
        return "::".join(links)

    def target(self) -> str:
        """Return the name to request from the connection to `root`. It includes secrets."""
        links, main = self._real_links()
        return links[main]

    def _real_links(self) -> tuple[list[str], int]:
        """Split the path as `_links` does, with each link's login and query put back."""
        links, main = _links(self.path)
        for place, link in enumerate(links):
            if root := _ROOT.match(link):
                login, query = self._hidden.get(root[0], ("", ""))
                links[place] = link.replace("://", f"://{login}", 1) + query
        return links, main

    def without_login(self, text: str) -> str:
        """Take this URL's login out of a name that its store listed, where it may have become part of the path."""
        for login, _ in self._hidden.values():
            text = text.replace(login, "")
        return text

    def scrub(self, text: str) -> str:
        """Take whatever could be a secret out of another library's message."""
        parts = [part for hidden in self._hidden.values() for part in re.split("[:@?&=]", "".join(hidden))]
        values = [value for value in _strings(self.options) if not re.fullmatch(r"https?://[\w.:-]+/?", value)]
        secrets = {*parts, *map(unquote, parts), *values}
        text = re.sub(r"\?[^\s'\"]*=[^\s'\"]*", "", text)
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.path)

    def __repr__(self) -> str:
        return f"Url({self.path!r})"
