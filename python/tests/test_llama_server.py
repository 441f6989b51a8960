"""llama-server with the plug-in, on loopback. It needs `scripts/llama` and the openai package."""

import os
import re
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "build/llama/bin"
if not (TOOLS / "llama-server").exists():
    pytest.skip("scripts/llama has not been run", allow_module_level=True)
openai = pytest.importorskip("openai")

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}


@pytest.fixture(scope="module")
def model(smol, tmp_path_factory):
    from tilewright._tools.bench.model.to_gguf import write_gguf

    write_gguf(smol, path := tmp_path_factory.mktemp("server") / "model.gguf", "q8_0")
    return path


@contextmanager
def serving(model, *flags):
    """Yields a client and the server's process. The server's own store of prompts is off."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [TOOLS / "llama-server", "-m", model, "--chat-template", "chatml", "-c", "2048"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--cache-ram", "0", *flags]
    environment = os.environ | {"GGML_BACKEND_PATH": str(TOOLS / "libggml-tilewright.so")}
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with (
        model.with_suffix(".log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            for _ in range(600):
                try:
                    ask(client, "Hello", max_tokens=1)
                    break
                except openai.APIError:
                    assert server.poll() is None
                    time.sleep(0.1)
            assert "libggml-tilewright" in Path(f"/proc/{server.pid}/maps").read_text()
            yield client, server
        finally:
            server.terminate()


def stream(client, question, max_tokens):
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(
        model="any", messages=messages, max_tokens=max_tokens, temperature=0, stream=True
    )


def ask(client, question, max_tokens=12):
    chunks = stream(client, question, max_tokens)
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def check_answers(client):
    with ThreadPoolExecutor(len(CAPITALS)) as clients:
        questions = [f"What is the capital of {country}?" for country in CAPITALS] * 2
        answers = clients.map(lambda question: ask(client, question), questions)
        for answer, capital in zip(answers, [*CAPITALS.values()] * 2, strict=True):
            assert capital in answer


def test_clients_get_right_answers_while_others_cancel_and_memory_stays_level(model):
    def visit(number):
        if number % 8 > 0:
            return ask(client, "Count: " + "one " * (number % 5), max_tokens=1 + number % 2)
        with stream(client, "Write a long story.", 400) as chunks:
            return next(chunks)

    def resident_after(requests):
        with ThreadPoolExecutor(4) as clients:
            list(clients.map(visit, range(requests)))
        check_answers(client)
        status = Path(f"/proc/{server.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s*(\d+)", status)[1])

    with serving(model) as (client, server):
        warm = resident_after(300)
        assert resident_after(2000) < 1.05 * warm


def test_a_long_trained_context_is_cut_to_fit_the_memory(model):
    """The cache would take 45 GB, and 4 are left. The limit on addresses then stops the server."""
    available = int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1])
    command = ["prlimit", f"--as={2 << 30}", TOOLS / "llama-server", "-m", model, "-v", "-t", "2"]
    command += ["--host", model.with_suffix(".sock"), "--fit-target", str((available >> 10) - 4000)]
    command += ["--override-kv", "llama.context_length=int:2000000"]
    environment = os.environ | {"GGML_BACKEND_PATH": str(TOOLS / "libggml-tilewright.so")}
    done = subprocess.run(command, env=environment, capture_output=True, timeout=120, check=False)
    assert b"of free device memory" in done.stderr
    assert b"context size reduced from 2000000" in done.stderr


def test_a_draft_model_gives_right_answers(model):
    with serving(model, "--model-draft", model, "--spec-type", "draft-simple") as (client, _):
        check_answers(client)
    assert "draft acceptance" in model.with_suffix(".log").read_text()
