"""A Tinker server on loopback. The real SDK talks to it, and it really trains and samples."""

import json
import re
import threading
import time
import uuid
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from tests.backends.tinker.engine import Model

KEY = "tml-made-up-for-tests"


class TinkerServer(ThreadingHTTPServer):
    """`trouble(route, count)` may return a status for a request, or "stall" or "fail" for its result."""

    request_queue_size = 128

    def __init__(self, *models, context_length=8192):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.offered, self.context_length = models, context_length
        self.abilities = {}
        self.trouble = lambda route, count: None
        self.calls, self.tokens = Counter(), Counter()
        self.models, self.samplers, self.stored, self.lifetimes, self.results = {}, {}, {}, {}, {}
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def answer(self, path, body, key):
        """A status, and JSON, a protobuf message or bytes."""
        if file := re.fullmatch(r"/files/(.+)/([^/]+)", path):
            trouble = self.trouble("files", 0)
            return (trouble, {}) if trouble else (200, self.stored[f"tinker://{file[1]}"][file[2]])
        if key != KEY:
            return 401, {"detail": "unknown key"}
        route = path.rpartition("/")[2]
        if route == "retrieve_future":
            if (result := self.results[json.loads(body)["request_id"]]) is None:
                time.sleep(0.2)
                return 408, {"queue_state": "active"}
            return 200, result
        with self.lock:
            self.calls[route] += 1
            trouble = self.trouble(route, self.calls[route])
            if isinstance(trouble, int):
                return trouble, {"detail": f"trouble with {route}"}
            if work := getattr(self, f"later_{route}", None):
                return 200, self._promise(work, body, trouble)
            if stored := re.fullmatch(r"/api/v1/training_runs/(.+)/checkpoints/(.+)/\w+", path):
                return 200, getattr(self, f"now_{route}")(f"tinker://{stored[1]}/{stored[2]}", body)
            if work := getattr(self, f"now_{route}", None):
                return 200, work(body)
        return (200, {}) if route in ("config", "dynamic_config", "finish") else (404, {"detail": path})

    def _promise(self, work, body, trouble):
        number = uuid.uuid4().hex
        try:
            if trouble == "fail":
                raise ValueError("the worker died")
            self.results[number] = None if trouble == "stall" else work(body)
        except (ValueError, KeyError) as error:
            self.results[number] = {"error": repr(error), "category": "user"}
        return {"request_id": number, "sample_sequence_ids": [number]}

    def now_get_server_capabilities(self, _):
        entries = [{"model_name": name, "max_context_length": self.context_length} for name in self.offered]
        entries = [entry | self.abilities for entry in entries]
        return {"supported_models": entries}

    def now_create_session(self, _):
        return {"type": "create_session", "session_id": uuid.uuid4().hex}

    def now_session_heartbeat(self, _):
        return {"type": "session_heartbeat"}

    def now_get_info(self, body):
        number = types.GetInfoRequest.model_validate_json(body).model_id
        return {"model_id": number, "model_data": {"model_name": self.models[number].name}}

    def now_create_sampling_session(self, body):
        request = types.CreateSamplingSessionRequest.model_validate_json(body)
        return {"type": "create_sampling_session", **self._sampler(Model(request.base_model))}

    def now_external_weights_urls(self, path, _):
        folder = f"{self.url}/files/{path.removeprefix('tinker://')}"
        urls = {name: f"{folder}/{name}" for name in self.stored[path]}
        return {"urls": urls, "expires": "2100-01-01T00:00:00Z"}

    def now_ttl(self, path, body):
        self.lifetimes[path] = json.loads(body)["ttl_seconds"]
        return {}

    def later_create_model(self, body):
        request = types.CreateModelRequest.model_validate_json(body)
        return self._add(request, Model(request.base_model, request.lora_config))

    def later_load_weights(self, body):
        request = types.LoadWeightsRequest.model_validate_json(body)
        model = self.stored[request.path].copy()
        if not request.optimizer:
            model.reset_optimizer()
        return self._add(request, model)

    def later_forward_backward(self, body):
        request = proto.ForwardBackwardRequest.FromString(body)
        if request.loss_fn != "cross_entropy":
            raise ValueError(f"no loss {request.loss_fn}")
        model, results = self.models[request.model_id], []
        for datum in request.data:
            inputs = np.frombuffer(b"".join(c.encoded_text.tokens for c in datum.model_input), np.int32)
            targets = np.frombuffer(datum.loss_fn_inputs["target_tokens"].dense, np.int64)
            weights = np.frombuffer(datum.loss_fn_inputs["weights"].dense, np.float32)
            arrays = (values.tolist() for values in (inputs, targets, weights))
            results.append(model.cross_entropy(*arrays, backward=not request.forward_only))
            self.tokens["train"] += len(inputs)
        logprobs, losses = zip(*results, strict=True)
        offsets = np.cumsum([0, *(values.nbytes for values in logprobs)], dtype=np.int64)
        field = proto.BatchedTensor(
            data=np.concatenate(logprobs).tobytes(), offsets=offsets.tobytes(), dtype=proto.DTYPE_FLOAT32
        )
        record = proto.ArrayRecord(fields={"logprobs": field}, num_datums=len(logprobs))
        return proto.ForwardBackwardOutput(loss_fn_outputs=[record], metrics={"loss:sum": sum(losses)})

    def later_optim_step(self, body):
        request = types.OptimStepRequest.model_validate_json(body)
        norm = self.models[request.model_id].update(request.optim_params)
        return {"metrics": {"unclipped_grad_l2:mean": norm}}

    def later_save_weights(self, body):
        request = types.SaveWeightsRequest.model_validate_json(body)
        return self._store(request, "weights", self.models[request.model_id].copy())

    def later_save_weights_external(self, body):
        request = types.SaveWeightsExternalRequest.model_validate_json(body)
        return self._store(request, "external_weights", self.models[request.model_id].export())

    def later_save_weights_for_sampler(self, body):
        request = types.SaveWeightsForSamplerRequest.model_validate_json(body)
        return self._sampler(self.models[request.model_id].copy())

    def later_asample(self, body):
        request = types.SampleRequest.model_validate_json(body)
        model, prompt = self.samplers[request.sampling_session_id], request.prompt.to_ints()
        params = request.sampling_params
        if len(prompt) + params.max_tokens > self.context_length:
            raise ValueError("the prompt and max_tokens exceed the context")
        tokens, logprobs = model.sample(prompt, params)
        self.tokens.update(prefill=len(prompt), sample=len(tokens))
        reply = proto.SampledSequence(
            stop_reason=proto.STOP_REASON_STOP
            if tokens[-1] in (params.stop or ())
            else proto.STOP_REASON_LENGTH,
            tokens=np.array(tokens, np.int32).tobytes(),
            logprobs=np.array(logprobs, np.float32).tobytes(),
        )
        response = proto.SampleResponse(sequences=[reply])
        if request.prompt_logprobs:
            with torch.no_grad():
                scores = model.logprobs(prompt[:-1], prompt[1:]).tolist()
            response.prompt_logprobs = np.array([np.nan, *scores], np.float32).tobytes()
        return response

    def _add(self, request, model):
        self.models[number := f"{request.session_id}:train:{request.model_seq_id}"] = model
        return {"model_id": number}

    def _sampler(self, model):
        self.samplers[number := uuid.uuid4().hex] = model
        return {"sampling_session_id": number}

    def _store(self, request, kind, value):
        if (path := f"tinker://{request.model_id}/{kind}/{request.path}") in self.stored:
            raise ValueError(f"{path} exists")
        self.stored[path], self.lifetimes[path] = value, request.ttl_seconds
        return {"path": path}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.answer(self.path, body, self.headers.get("X-API-Key"))
        if isinstance(answer, dict):
            kind, content = "application/json", json.dumps(answer).encode()
        elif isinstance(answer, bytes):
            kind, content = "application/octet-stream", answer
        else:
            kind, content = "application/x-protobuf", answer.SerializeToString()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST

    def handle(self):
        with suppress(ConnectionError):  # a client that gave up, or was killed
            super().handle()

    def log_message(self, *_):
        pass
