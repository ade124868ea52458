"""The makers' real frontend in headless Chromium, kept to loopback."""

import re
import shutil
from contextlib import contextmanager

from comfy_host import ROOT

WORKFLOWS = sorted((ROOT / "workflows").glob("*.json"))
SETTINGS = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False}
OUTSIDE = re.compile(r"^(https?|wss?)://(?!127\.0\.0\.1[:/])")


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)


@contextmanager
def launched():
    from playwright.sync_api import sync_playwright

    # The browser's own background requests pass by the routes, so it can resolve no name either.
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=find_chromium(), args=[*flags, "--disable-gpu"]
        )
        try:
            yield browser
        finally:
            browser.close()


class Frontend:
    def __init__(self, browser, **options):
        self.context = browser.new_context(**{"viewport": {"width": 1600, "height": 900}} | options)
        self.context.route(OUTSIDE, lambda route: route.abort())
        self.context.route_web_socket(OUTSIDE, lambda socket: socket.close())
        self.context.set_default_timeout(120_000)
        self.page, self.errors = self.context.new_page(), []
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))

    def visit(self, url):
        self.page.goto(url)
        self.page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        return self

    def load(self, path):
        """Through the file dialog, as a user opens one. A second copy may get a new id."""
        self.page.set_input_files("#comfy-file-input", path)
        self.page.wait_for_function(
            "name => app.extensionManager.workflow.activeWorkflow.filename.startsWith(name)",
            arg=path.stem,
        )

    def set(self, kind, **values):
        """Give every node of a type these widget values."""
        self.page.evaluate(
            """([kind, values]) => {
                for (const node of app.rootGraph.findNodesByType(kind))
                    for (const [name, value] of Object.entries(values))
                        node.widgets.find((widget) => widget.name === name).value = value;
            }""",
            [kind, values],
        )

    def queue(self):
        """Press Run. Returns the request's body and the server's reply."""
        with self.page.expect_response(
            lambda reply: reply.url.endswith("/prompt") and reply.request.method == "POST"
        ) as caught:
            self.page.get_by_test_id("queue-button").click()
        return caught.value.request.post_data_json, caught.value.json()

    def screen(self, index=0):
        """The RGB at the centre of a live view, once it shows something."""
        return self.page.wait_for_function(
            """(index) => {
                const screen = document.querySelectorAll(".hiar-screen")[index];
                const pen = screen.getContext("2d");
                const { data } = pen.getImageData(screen.width / 2, screen.height / 2, 1, 1);
                return data[3] && [...data.slice(0, 3)];
            }""",
            arg=index,
        ).json_value()
