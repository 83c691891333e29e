import json

import pytest

from tunewright.operations import doctor


@pytest.mark.parametrize(
    ("system", "machine", "macos", "words"),
    [
        ("Linux", "aarch64", "", "ready"),
        ("Darwin", "arm64", "14.1", "ready"),
        ("Darwin", "arm64", "13.6", "need macOS 14"),
        ("Darwin", "x86_64", "15.0", "Intel Macs"),
        ("Windows", "AMD64", "", "Windows lacks"),
    ],
)
def test_doctor_names_the_platforms_and_the_memory_that_it_may_use(
    cli, monkeypatch, system, machine, macos, words
):
    for name, value in {"system": system, "machine": machine, "mac_ver": (macos,)}.items():
        monkeypatch.setattr(doctor.platform, name, lambda value=value: value)
    monkeypatch.setattr(doctor, "_backend", lambda name, registry: {"name": name, "problem": None})
    monkeypatch.setattr(doctor, "available_memory", lambda: 1.2e9)
    out = cli("doctor").out
    assert "Linux, WSL, or Apple Silicon with macOS 14 or later" in out and " 1.2 of " in out
    assert words in next(line for line in out.splitlines() if line.strip().startswith("platform"))


def test_doctor_names_the_path_that_a_model_takes(cli, tiny_model):
    # Its check of the memory may fail, as the peak is that of the whole test process.
    checks = json.loads(cli("doctor", "--model", tiny_model, "--backend", "torch", "--json").out)[
        "model_checks"
    ]
    assert any("takes the fast path, without its kernels" in check["detail"] for check in checks)
