"""`transformers serve` with accelerated models, on loopback."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

import tilewright as tw

pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.27")
for package in ("fastapi", "uvicorn", "openai"):
    pytest.importorskip(package)

QUESTIONS = ["Is the tide in?", "Where does the old road go, and who keeps it?"]


def answers(model, tokenizer):
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0]
        yield tokenizer.decode(tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_the_server_batches_requests_on_an_accelerated_model(tmp_path):
    from tiny_models import save_folder

    stock = save_folder(tmp_path, " ".join(QUESTIONS), "llama", hidden_size=96)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = list(answers(tw.hf.from_pretrained(tmp_path, "fp8_e5m2"), tokenizer))
    assert expected != list(answers(stock, tokenizer))  # So only our model can give them.

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "tilewright.hf",
        "serve",
        "--weights=fp8_e5m2",
        "--host=127.0.0.1",
    ]
    command += [
        f"--port={port}",
        "--continuous-batching",
        "--cb-num-blocks=16",
        "--cb-max-batch-tokens=64",
    ]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(question):
        body = {"model": str(tmp_path), "max_tokens": 12, "temperature": 0}
        body["messages"] = [{"role": "user", "content": question}]
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/chat/completions",
            json.dumps(body).encode(),
            {"content-type": "application/json"},
        )
        with direct.open(request, timeout=300) as response:
            return json.load(response)["choices"][0]["message"]["content"]

    with subprocess.Popen(command) as server:
        try:
            for _ in range(3000):
                assert server.poll() is None
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            with ThreadPoolExecutor() as pool:
                assert list(pool.map(ask, QUESTIONS)) == expected
        finally:
            server.terminate()
