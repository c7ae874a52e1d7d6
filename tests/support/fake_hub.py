"""A loopback server with the subset of the Hugging Face Hub API that the real client needs to push and download."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

VALID_TOKEN = "hf_right"
DEFAULT_COMMIT_SHA = "c0ffee" + "0" * 34
# The groups are the repository id, the action, the revision and the file path.
GET_PATH_PATTERN = r"/(?:api/(?:models|datasets)/|datasets/)?([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?"


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), FakeHubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # repository id: {"private": bool, "files": {path: bytes}}
        self.fail_commits = False
        self.error_response = None  # (status code, error code), returned for every GET and HEAD
        self.drop_connections = False
        self.hang_connections = False  # accept each GET and HEAD, and send no response until the server closes
        self.closing = threading.Event()
        self.requests = []  # (method, path) of each GET and HEAD

    def server_close(self):
        self.closing.set()
        super().server_close()

    def add_repository(self, repo_id, directory):
        """Create a public repository with the files of `directory`, and return its mutable dict of files."""
        files = read_files(directory)
        self.repos[repo_id] = {"private": False, "files": files}
        return files

    def add_revision(self, repo_id, revision, directory):
        """Add a branch or tag whose commit has the files of `directory`, and return the commit's hash."""
        commit_sha = compute_sha1(f"{revision}:{directory}".encode())
        commit = {"sha": commit_sha, "files": read_files(directory)}
        self.repos[repo_id].setdefault("revisions", {}).update({revision: commit, commit_sha: commit})
        return commit_sha


class FakeHubHandler(BaseHTTPRequestHandler):
    commit_sha = DEFAULT_COMMIT_SHA

    def log_message(self, *_):
        pass

    def do_POST(self):
        path = urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {VALID_TOKEN}":
            return self._send_content({"error": "Invalid credentials"}, 401)
        if "/paths-info/" in path:
            return self._send_content([])
        if path == "/api/validate-yaml":
            return self._send_content({})
        if path == "/api/repos/create":
            return self._create_repository(json.loads(body))
        repo_id, action = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)", path).groups()
        if action == "preupload":
            return self._send_upload_modes(json.loads(body))
        return self._create_commit(repo_id, body)

    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        if self.server.hang_connections:
            return self.server.closing.wait()
        if self.server.drop_connections:
            return None
        if self.server.error_response:
            status_code, error_code = self.server.error_response
            return self._send_content({}, status_code, X_Error_Code=error_code)
        match = re.fullmatch(GET_PATH_PATTERN, urlsplit(self.path).path)
        repo_id, action, revision, file_path = map(unquote, match.groups("")) if match else ("", "", "", "")
        repo = self.server.repos.get(repo_id)
        if not repo:
            return self._send_content({}, 404, X_Error_Code="RepoNotFound")

        is_main = revision in ("", "main", repo.get("sha", DEFAULT_COMMIT_SHA))
        commit = repo if is_main else repo.get("revisions", {}).get(revision)
        if not commit:
            return self._send_content({}, 404, X_Error_Code="RevisionNotFound")
        files = commit["files"]
        self.commit_sha = commit.get("sha", DEFAULT_COMMIT_SHA)
        if action in ("", "revision"):
            siblings = [{"rfilename": path} for path in files]
            repo_info = {"id": repo_id, "sha": self.commit_sha, "private": repo["private"], "siblings": siblings}
            return self._send_content(repo_info)
        if action == "tree" and (entries := list_tree_entries(files, file_path)):
            return self._send_content(entries)
        if file_path not in files:
            return self._send_content({}, 404, X_Error_Code="EntryNotFound")
        return self._send_content(files[file_path], ETag=f'"{compute_sha1(files[file_path])}"')

    do_HEAD = do_GET

    def _create_repository(self, request):
        repo_id = f"{request.get('organization') or 'user'}/{request['name']}"
        status_code = 409 if repo_id in self.server.repos else 200
        is_private = request.get("private", False) or request.get("visibility") == "private"
        self.server.repos.setdefault(repo_id, {"private": is_private, "files": {}})
        self._send_content({"url": f"{self.server.url}/{repo_id}"}, status_code)

    def _send_upload_modes(self, request):
        files = [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in request["files"]]
        self._send_content({"files": files})

    def _create_commit(self, repo_id, body):
        if self.server.fail_commits:
            self._send_content({"error": "Storage quota exceeded"}, 400)
            return
        repo = self.server.repos[repo_id]
        for operation in map(json.loads, body.splitlines()):
            if operation["key"] == "file":
                repo["files"][operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
            elif operation["key"] == "deletedFile":
                del repo["files"][operation["value"]["path"]]
        repo["sha"] = compute_sha1(body)
        self._send_content({"commitUrl": f"{self.server.url}/{repo_id}/commit/{repo['sha']}", "commitOid": repo["sha"]})

    def _send_content(self, content, status_code=200, **headers):
        """Send bytes as they are, and anything else as JSON. Underscores in header names become hyphens."""
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status_code)
        for name, value in {"Content_Length": len(body), "X_Repo_Commit": self.commit_sha, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def read_files(directory):
    """Return the content of each file under `directory`, by relative POSIX path."""
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def list_tree_entries(files, directory):
    """List the files under `directory` and their parent directories, in the format of the tree endpoint."""
    paths = [path for path in files if not directory or path.startswith(f"{directory}/")]
    subdirectories = {path.rpartition("/")[0] for path in paths} - {"", directory}
    entries = [
        {"type": "file", "path": path, "size": len(files[path]), "oid": compute_sha1(files[path])} for path in paths
    ]
    return entries + [{"type": "directory", "path": path, "oid": DEFAULT_COMMIT_SHA} for path in subdirectories]


def compute_sha1(content):
    return hashlib.sha1(content).hexdigest()
