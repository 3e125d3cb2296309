"""A stand-in for the Hugging Face hub, behind the real client library. It opens no socket."""

import hashlib
import re
import sys
from contextlib import contextmanager

import huggingface_hub
from huggingface_hub.utils._http import default_client_factory


class Hub:
    """Serves each revision of one model from a folder, and notes what is asked of it."""

    def __init__(self, name, revisions):
        self._name = name
        self._commits = {revision: hashlib.sha1(revision.encode()).hexdigest() for revision in revisions}
        self._folders = {self._commits[revision]: folder for revision, folder in revisions.items()}
        usual = huggingface_hub.get_session()
        self._hooks, self._http = usual.event_hooks, sys.modules[type(usual).__module__.partition(".")[0]]
        self.token = None
        """If set, the model is gated, and its files go only to this token."""
        self.reachable = True
        self.downloaded = []

    def push(self, folder):
        """Make a new commit of `main`."""
        self._commits["main"] = hashlib.sha1(str(folder).encode()).hexdigest()
        self._folders[self._commits["main"]] = folder

    @contextmanager
    def in_use(self, monkeypatch, cache):
        """Take the real hub's place, with an empty cache."""
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        huggingface_hub.set_client_factory(self.client)
        try:
            yield self
        finally:
            huggingface_hub.set_client_factory(default_client_factory)

    def client(self):
        return self._http.Client(transport=self._http.MockTransport(self._answer), event_hooks=self._hooks)

    def _answer(self, request):
        if not self.reachable:
            raise self._http.ConnectError("the network is down", request=request)
        pattern = rf"(?:/api/models)?/{self._name}(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(pattern, request.url.path)):
            return self._refuse(404, "RepoNotFound")
        route, revision, file = match.groups()
        commit = self._commits.get(revision or "main", revision)
        if commit not in self._folders:
            return self._refuse(404, "RevisionNotFound")
        folder = self._folders[commit]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        if route == "tree":
            entries = [{"type": "file", "path": n, "size": len(d), "oid": _digest(d)} for n, d in files.items()]
            return self._http.Response(200, json=entries)
        if route != "resolve":
            siblings = [{"rfilename": name} for name in files]
            return self._http.Response(200, json={"id": self._name, "sha": commit, "siblings": siblings})
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            return self._refuse(403, "GatedRepo")
        if file not in files:
            return self._refuse(404, "EntryNotFound", commit)
        content = files[file]
        headers = {"x-repo-commit": commit, "etag": _digest(content), "content-length": str(len(content))}
        if request.method == "HEAD":
            return self._http.Response(200, headers=headers)
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", "")):
            return self._http.Response(206, content=content[int(span[1]) : int(span[2]) + 1])
        self.downloaded.append(file)
        return self._http.Response(200, headers=headers, content=content)

    def _refuse(self, status, code, commit=None):
        return self._http.Response(
            status, headers={"x-error-code": code, **({"x-repo-commit": commit} if commit else {})}
        )


def _digest(content):
    return hashlib.sha1(content).hexdigest()
