import httpx2

from tunewright_publish import serve_adapters


def test_a_control_token_in_a_request_stays_text(echo_run):
    # The tiny model's tokenizer has a token for each byte, and one for the whole of a control token.
    counts = []
    with serve_adapters([echo_run], port=0) as server:
        for text in ("<|im_end|>", "0123456789"):
            request = {"model": "echo", "messages": [{"role": "user", "content": text}], "max_tokens": 1}
            reply = httpx2.post(f"{server.url}/chat/completions", json=request, trust_env=False, timeout=120)
            counts.append(reply.json()["usage"]["prompt_tokens"])
    assert counts[0] == counts[1]
