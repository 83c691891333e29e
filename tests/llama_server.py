import socket
import subprocess
import time
from contextlib import contextmanager

import httpx2


@contextmanager
def llama_server(path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "-m", path, "--port", str(port), "--alias", "tuned", "-t", "1", "-c", "2048"]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            with httpx2.Client(base_url=url, timeout=60, transport=httpx2.HTTPTransport(retries=8)) as client:
                while client.get("/health").status_code != 200:
                    time.sleep(0.05)
                yield client
        finally:
            process.terminate()
