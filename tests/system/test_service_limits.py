"""A server of small encoders, with tight limits and a proxy in its environment. The last test restarts it."""

import contextlib
import http.client
import json
import select
import socket
import time

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect
from sentence_models import save_sentence_model
from sentence_transformers import SentenceTransformer
from service_callers import AUTHORISED, Server, browser_page, private_network, try_examples
from support import MINILM, ROOT, download, eventually, relative_error, run_python, save_seeded_t5

from testbed.servers import serve

REQUEST_SECONDS, CALLERS, WIDTH = 5, 20, 512
CONFIG = f"""
version = 1
limits = {{ queue = 2, request_seconds = {REQUEST_SECONDS} }}
models = [
    {{ source = "wide", devices = "cpu", threads = 1 }},
    {{ source = "sentences", devices = "cpu", threads = 1 }},
    {{ source = "minilm", devices = "cpu", threads = 1 }},
]
"""
LARGE_ANSWER = {"model": "wide", "input": [[3]] * 2, "pad_to": 8192, "zero_padding": True}
ANSWER_BYTES = 2 * 8192 * WIDTH * 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    save_seeded_t5(folder / "wide", d_model=WIDTH)
    (folder / "minilm").symlink_to(download(MINILM))
    (folder / "service.toml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="module")
def sentence_model(folder):
    """It has a prompt of its own, pools the last token, and has a dense layer and normalising."""
    model = save_sentence_model(folder / "sentences", prompts={"query": "find: "}, default_prompt_name="query")
    model.max_seq_length = 16
    model.save(str(folder / "sentences"), create_model_card=False)
    return model


@pytest.fixture(scope="module")
def proxy():
    """A port that nothing should connect to."""
    with private_network(), socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


def proxy_settings(proxy):
    names = ("http_proxy", "https_proxy", "all_proxy")
    settings = dict.fromkeys(names, f"http://127.0.0.1:{proxy.getsockname()[1]}") | {"no_proxy": ""}
    return settings | {name.upper(): value for name, value in settings.items()}


@pytest.fixture(scope="module")
def server(folder, sentence_model, proxy):
    with serve("--config", folder / "service.toml", META_BACKEND_API_KEY="", **proxy_settings(proxy)) as program:
        program.says("(ready) at")
        yield Server(program)


def test_loopback_traffic_does_not_go_to_the_proxy(server, proxy, monkeypatch):
    for name, value in proxy_settings(proxy).items():
        monkeypatch.setenv(name, value)
    assert server.connect("wide").encode(input_ids=[3, 1]).last_hidden_state.shape == (1, 2, WIDTH)
    assert run_python(ROOT / "docker/healthcheck.py", server.address[1]).returncode == 0
    assert not select.select([proxy], [], [], 0)[0], proxy.accept()[0].recv(200)


def test_embeddings_equal_sentence_transformers(server, sentence_model):
    prompts = ["a fox", "snow", "the old lighthouse keeper climbed the stairs at dusk " * 5]
    for dimensions in (None, 8):
        expected = sentence_model.encode(prompts, truncate_dim=dimensions, normalize_embeddings=True)
        answer = server.post(
            "/v1/embeddings", {"model": "sentences", "input": prompts, "dimensions": dimensions}
        ).json()
        assert relative_error(np.array([entry["embedding"] for entry in answer["data"]]), expected) < 1e-4
        assert answer["truncated"] == [2]


def test_minilm_equals_sentence_transformers(server, folder):
    prompts = ["A red fox in the snow.", "", "Café naïve, 雪 🦊", "the old lighthouse keeper climbed the stairs " * 40]
    expected = SentenceTransformer(str(folder / "minilm"), device="cpu").encode(prompts)
    answer = server.post("/v1/embeddings", {"model": "minilm", "input": prompts}).json()
    for entry, vector in zip(answer["data"], expected, strict=True):
        assert relative_error(np.array(entry["embedding"]), vector) < 1e-4
    assert answer["truncated"] == [3]


def test_the_clients_embed_equals_sentence_transformers(server, sentence_model):
    encoder, prompts = server.connect("sentences"), ["a fox", "red snow " * 20] * 100  # more than one batch
    with pytest.warns(UserWarning, match="100 of 200 prompts were truncated"):
        assert relative_error(encoder.embed(prompts), np.tile(sentence_model.encode(prompts[:2]), (100, 1))) < 1e-4
    tokens = sentence_model.tokenizer(["find: a fox", "find: a"], padding=True, return_tensors="np")
    found = encoder.embed(input_ids=tokens["input_ids"], attention_mask=tokens["attention_mask"])
    assert relative_error(found, sentence_model.encode(["a fox", "a"])) < 1e-4


def test_stalled_callers_hold_nothing_past_the_deadline(server, record_property):
    process = psutil.Process(server.program.process.pid)

    def held():
        """Ray's object store, which is shared and of a fixed size, does not count."""
        memory = process.memory_info()
        return memory.rss - memory.shared

    def connected():
        return ports & {each.raddr.port for each in process.net_connections("tcp") if each.raddr}

    assert len(server.post("/v1/encode", LARGE_ANSWER).data) > ANSWER_BYTES
    idle, peak, upload = held(), 0, bytes(7 << 20)
    with contextlib.ExitStack() as stack:
        callers = []
        for _ in range(CALLERS):
            callers.append(reader := stack.enter_context(server.begin("/v1/encode", LARGE_ANSWER)))
            assert reader.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 200"
            peak = max(peak, held())
        senders = [stack.enter_context(server.begin("/v1/encode", upload, withheld=1)) for _ in range(CALLERS)]
        peak = max(peak, held())
        # One stops inside its headers, one before them, and one in a body that has been refused.
        callers += [server.begin("/v1/encode", b"", withheld=10), socket.create_connection(server.address)]
        callers.append(server.begin("/v1/nowhere", b"{}", withheld=1))
        ports = {stack.enter_context(caller).getsockname()[1] for caller in callers + senders}
        last = time.monotonic()
        assert connected()
        assert server.post("/v1/encode", {"model": "wide", "input": [3]}).status == 200

        assert senders[-1].recv(12) == b"HTTP/1.1 503"
        eventually(lambda: held() - idle < ANSWER_BYTES / 4, 2)
        after = held()
        record_property("megabytes", {"peak": (peak - idle) / 1e6, "after": (after - idle) / 1e6})
        record_property("seconds", time.monotonic() - last)
        assert peak - idle > 4 * ANSWER_BYTES
        assert after - idle < ANSWER_BYTES
        assert eventually(lambda: not connected(), REQUEST_SECONDS)
        with pytest.raises(ConnectionResetError):  # what it has so far must not look whole
            while reader.recv(1 << 20):
                pass
    assert server.metric("buffer_bytes") == 0


def test_a_connection_is_kept_between_requests_but_endless_headers_are_refused(server):
    connection = http.client.HTTPConnection(*server.address, timeout=30)
    connection.request("GET", "/healthz")
    assert connection.getresponse().read()
    with pytest.raises(ConnectionError):
        connection.sock.sendall(b"GET /healthz HTTP/1.1\r\nX: " + b"x" * (64 << 20))
    connection.close()


def test_with_several_encoders_openais_name_is_refused_and_each_has_an_example(server):
    refused = server.post("/v1/embeddings", {"model": "text-embedding-3-small", "input": "fox"})
    assert (refused.status, "this `name` in the config" in refused.json()["error"]["message"]) == (404, True)
    statuses = try_examples(server.url, {}, AUTHORISED)
    assert set(statuses.values()) == {200}
    assert {("/v1/encode", "wide"), ("/v1/embeddings", "sentences")} <= statuses.keys()
    assert not [path for path, _ in statuses if "audio" in path]


def test_the_pages_follow_a_server_that_stops_and_restarts_with_other_models(server, folder):
    with browser_page(server.url) as page:
        page.goto(f"{server.url}/docs#/default/speech_v1_audio_speech_post")
        expect(page.locator(".opblock.is-open")).to_contain_text("no model here can answer it")
        expect(page.locator(".opblock.is-open .opblock-section-header").first).to_be_visible()
        expect(page.locator(".try-out__btn")).to_have_count(0)

        page.goto(server.url)
        cards, wide = page.locator("section"), page.locator("section").first
        expect(cards.locator(".badge")).to_have_text(["ready"] * 3)
        wide.get_by_role("button", name="Encode").click()  # it has no tokenizer
        expect(wide.locator("output")).to_contain_text(f"{WIDTH} dimensions")
        old_plan = wide.locator("img").get_attribute("src")

        server.program.process.terminate()
        expect(page.locator("#state")).to_have_text("unreachable")
        expect(cards.locator(".badge")).to_have_text(["unknown"] * 3)
        expect(wide.locator(".answered")).to_have_text("\u2013")
        expect(cards.locator("tbody tr")).to_have_count(0)
        expect(wide.get_by_role("button", name="Encode")).to_be_disabled()
        assert server.program.process.wait(60) == 0
        assert "Traceback" not in server.program.output

        save_seeded_t5(folder / "again" / "wide", d_model=64)
        modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}, {"path": "", "type": "my.Module"}]
        (folder / "again" / "wide" / "modules.json").write_text(json.dumps(modules))
        arguments = (folder / "again" / "wide", "--devices", "cpu", "--port", server.address[1])
        with serve(*arguments, META_BACKEND_API_KEY="") as again:
            again.says("(ready) at")
            expect(cards.locator(".badge")).to_have_text(["ready"])
            expect(wide.locator(".answered")).to_have_text("0")
            expect(wide.locator("output")).to_be_empty()
            wide.get_by_role("button", name="Encode").click()
            expect(wide.locator("output")).to_contain_text("64 dimensions")
            assert wide.locator("img").get_attribute("src") != old_plan

            # Its module is not supported, so the page has tried /v1/encode instead.
            refused = server.post("/v1/embeddings", {"input": [3]}).json()["error"]["message"]
            assert "my.Module" in refused
            assert str(folder) not in refused
