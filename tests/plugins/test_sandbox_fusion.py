import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.programs import need
from tunewright import Context, InputError, Limits, Program, ProgramResult, Settings, Ungraded


def finished(status="Success", **step):
    return {"status": status, "message": "", "run_result": {"status": "Finished", "return_code": 0} | step}


@pytest.fixture
def fusion():
    """`fusion(*replies)` runs a program against a server that gives those replies, the last one for ever."""
    replies, requests = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            reply = replies.pop(0) if len(replies) > 1 else replies[0]
            reply = reply(requests[-1][1]) if callable(reply) else reply
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    options = {"sandbox.url": f"http://127.0.0.1:{server.server_port}/", "sandbox.retries": 1}

    def run(*scripted, program=None):
        replies[:] = scripted
        with Context(Settings(options=options)) as context:
            limits = Limits(seconds=2, output_bytes=10)
            return context.wait(
                context.sandbox("sandbox-fusion").run(program or Program("javascript", "1", "in"), limits)
            )

    run.requests = requests
    yield run
    server.shutdown()
    server.server_close()


def test_the_request_is_in_the_servers_terms(fusion):
    assert fusion(finished(stdout="hi", execution_time=0.5)) == ProgramResult("exited", 0, "hi", "", 0.5)
    sent = {"code": "1", "language": "nodejs", "stdin": "in", "run_timeout": 2}
    assert fusion.requests == [("/run_code", sent)]
    fusion(finished(), program=Program("python", "1"))
    assert fusion.requests[1][1]["memory_limit_MB"] == 1024


@pytest.mark.skipif(sys.platform != "linux", reason="the server runs on Linux")
@pytest.mark.parametrize(
    "program",
    [
        Program("python", "print(input())", "in"),
        Program("javascript", "console.log(require('fs').readFileSync(0, 'utf8'))", "in"),
        Program("julia", "println(readline())", "in"),
    ],
    ids=lambda program: program.language,
)
def test_each_language_starts_under_the_limits_as_the_server_sets_them(fusion, program, tmp_path):
    interpreter = {"python": sys.executable, "javascript": "node", "julia": "julia"}[program.language]
    need(interpreter)

    def run_as_the_server(request):
        """It gives the address space, the data and the stack one and the same soft limit."""
        kilobytes = request.get("memory_limit_MB", -1) << 10
        limits = f"ulimit -c 0 -S -v {kilobytes} -d {kilobytes} -s {kilobytes} && " * (kilobytes > 0)
        (tmp_path / "main").write_text(request["code"])
        command = ["bash", "-c", f'{limits}exec "$0" main', interpreter]
        done = subprocess.run(
            command, cwd=tmp_path, input=request["stdin"], capture_output=True, text=True, timeout=25
        )
        return finished(return_code=done.returncode, stdout=done.stdout)

    result = fusion(run_as_the_server, program=program)
    assert (result.exit_code, result.stdout) == (0, "in\n")


@pytest.mark.parametrize(
    ("reply", "result"),
    [
        (finished("Failed", return_code=1, stderr="oh"), ProgramResult("exited", 1, "", "oh")),
        ({"status": "Failed", "run_result": {"status": "TimeLimitExceeded"}}, ProgramResult("timeout")),
        (finished(stdout="x" * 11), ProgramResult("output", None, "x" * 10)),
    ],
)
def test_a_failing_program_is_a_result(fusion, reply, result):
    assert fusion(reply) == result


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (503, "HTTP 503"),
        (307, "HTTP 307"),
        ({"status": "SandboxError", "message": "disk full"}, "disk full"),
        (["other"], "not SandboxFusion's"),
    ],
)
def test_a_failing_server_is_tried_again_and_then_ungraded(fusion, reply, cause):
    with pytest.raises(Ungraded, match=cause):
        fusion(reply)
    assert [path for path, _ in fusion.requests] == ["/run_code"] * 2


def test_a_passing_failure_is_not_seen(fusion):
    assert fusion(500, finished()).ok


@pytest.mark.parametrize("url", ["http://sandbox.invalid", "http://localhost@sandbox.invalid"])
def test_another_machine_needs_consent(url):
    """Making the client opens no connection."""
    with Context(Settings(options={"sandbox.url": url})) as context:
        with pytest.raises(InputError, match="allow_remote"):
            context.sandbox("sandbox-fusion")
        allowed = context.build("sandbox", "sandbox-fusion", {"url": url, "allow_remote": True})
        assert allowed.host == "sandbox.invalid"
