"""Ways to call a running server in the service's tests: over HTTP, on a bare socket, and from a browser."""

import contextlib
import json
import shutil
import socket
from urllib.parse import quote, urlsplit

import pytest
import urllib3
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

import meta_backend as mb
from testbed.servers import loopback_only

KEY = "a-key-that-no-log-may-hold"
AUTHORISED = {"Authorization": f"Bearer {KEY}"}


@contextlib.contextmanager
def private_network():
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(loopback_only())
        except PermissionError as error:
            pytest.skip(f"needs root: {error}")
        yield


class Server:
    def __init__(self, program):
        self.program, self.url = program, program.says(r"loading .* for (\S+)")
        self.address = urlsplit(self.url).hostname, urlsplit(self.url).port
        self.pool = urllib3.PoolManager(maxsize=64, retries=False, timeout=120, headers=AUTHORISED)

    def post(self, path, body, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body)
        headers = AUTHORISED | {"Content-Type": "application/json"} | headers
        return self.pool.request("POST", self.url + path, body=data, headers=headers)

    def connect(self, model, **options):
        return mb.connect(self.url, model, api_key=KEY, **options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.pool.request("GET", f"{self.url}/metrics").data.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == f"meta_backend_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def begin(self, path, body, withheld=0):
        """A caller who reads nothing, and leaves when the socket is closed. It keeps back its last `withheld` bytes."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        host = f"Host: localhost\r\nAuthorization: Bearer {KEY}"
        head = f"POST {path} HTTP/1.1\r\n{host}\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        request = f"{head}\r\n\r\n".encode() + data
        caller = socket.create_connection(self.address, 60)
        caller.sendall(request[: len(request) - withheld])
        return caller


def try_examples(url, headers_for_document, headers):
    """Send each example of the OpenAPI document unchanged. Returns the status by (path, the example's name)."""
    pool = urllib3.PoolManager(retries=False, timeout=120)
    document = pool.request("GET", f"{url}/openapi.json", headers=headers_for_document).json()
    origin = f"http://{urlsplit(url).netloc}"
    base = origin + document.get("servers", [{"url": ""}])[0]["url"]
    statuses = {}
    for path, operations in document["paths"].items():
        ((method, operation),) = operations.items()
        targets = {None: path} if "{" not in path else {}
        for parameter in operation.get("parameters", ()):
            form = path if parameter["in"] == "path" else path + "?model={model}"
            named = parameter.get("examples", {})
            targets = {name: form.format(model=quote(each["value"], "")) for name, each in named.items()} or targets
        bodies = {} if "requestBody" in operation else {None: (None, {})}
        for kind, content in operation.get("requestBody", {}).get("content", {}).items():
            for name, example in content.get("examples", {}).items():
                if "value" in example:
                    data = json.dumps(example["value"])
                else:
                    data = pool.request("GET", origin + example["externalValue"]).data
                bodies[name] = data, {"Content-Type": kind}
        for target_name, target in targets.items():
            for body_name, (data, kind) in bodies.items():
                answer = pool.request(method, base + target, body=data, headers=headers | kind)
                statuses[path, target_name or body_name] = answer.status
    return statuses


@contextlib.contextmanager
def browser_page(url):
    """A page in Chromium. It must raise no error, and fetch nothing from outside `url`."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "install Chromium"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page, fetched, errors = browser.new_page(reduced_motion="reduce"), [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors
    assert all(each.removeprefix("blob:").startswith((url, "data:")) for each in fetched)


def seconds_of(audio):
    """The length of what an <audio> element can play."""
    expect(audio).to_have_js_property("readyState", 4)
    return audio.evaluate("audio => audio.duration")


def execute(page, path, file=None):
    """Press Try it out and Execute on /docs. Returns the answer's row of the page."""
    operation = page.locator(f'.opblock:has([data-path="{path}"])')
    # Each open route makes the page slower, and so does a pointer, for which Playwright waits for every animation.
    for shown in page.locator(".opblock.is-open .opblock-summary-control").all():
        shown.dispatch_event("click")
    operation.locator(".opblock-summary-control").dispatch_event("click")
    operation.locator(".try-out__btn").dispatch_event("click")
    if file:
        operation.locator("input[type=file]").set_input_files(file)
    operation.locator(".execute").click()
    answer = operation.locator(".live-responses-table tbody")
    expect(answer.locator(".response-col_status")).to_have_text("200")
    return answer
