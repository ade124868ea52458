"""Just enough of a backend for the real frontend: files, recorded node definitions, a queue."""

import json
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from urllib.parse import urlsplit

from comfy_browser import SETTINGS
from comfy_host import ROOT

RECORDING = Path(__file__).with_name("object_info.json")
_SCRIPTS = "/extensions/ComfyUI-HiAR/"


def _replies():
    return {
        "/object_info": json.loads(RECORDING.read_text(encoding="utf-8")),
        "/extensions": [_SCRIPTS + path.name for path in (ROOT / "js").glob("*.js")],
        "/users": {"storage": "server", "migrated": True},
        "/settings": SETTINGS,
        "/system_stats": {"system": {"os": "posix", "argv": []}, "devices": []},
        "/prompt": {"prompt_id": "queued", "number": 0, "node_errors": {}},
        "/jobs": {
            "jobs": [],
            "pagination": {"offset": 0, "limit": 0, "total": 0, "has_more": False},
        },
        "/userdata": [],
        "/i18n": {},
        "/global_subgraphs": {},
    }


@contextmanager
def stand_in():
    """Yields its address."""
    replies, static = _replies(), files("comfyui_frontend_package") / "static"

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=static)

        def do_GET(self):
            route = urlsplit(self.path).path.removeprefix("/api")
            if route in replies:
                return self.reply(replies[route])
            if route.startswith(_SCRIPTS):
                self.directory, self.path = str(ROOT / "js"), route.removeprefix(_SCRIPTS)
            return super().do_GET()

        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.reply(replies.get(self.path.removeprefix("/api"), {}))

        def reply(self, value):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
