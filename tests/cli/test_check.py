from lswm_kernels.cli import main
from lswm_kernels.recurrence.backends.cpu import backend as cpu_backend
from lswm_kernels.runtime import cpu


def test_check_passes(capsys):
    assert main(["check"]) == 0
    lines = capsys.readouterr().out.splitlines()[2:]
    assert all(line.endswith(" ok") or "not usable: " in line for line in lines)
    assert sum(line.endswith(" ok") for line in lines) >= 6


def test_check_fails_on_a_wrong_backend(monkeypatch, capsys):
    forward = cpu_backend.forward
    monkeypatch.setattr(
        cpu_backend, "forward", lambda call: forward(call._replace(x=call.x * 1.001))
    )
    assert main(["check"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_check_says_how_to_get_the_cpu_kernels(monkeypatch, capsys):
    monkeypatch.setattr(cpu, "instruction_set", lambda: "never_built")
    for name in ("library", "unavailable"):
        monkeypatch.setattr(cpu, name, getattr(cpu, name).__wrapped__)
    assert main(["check"]) == 0
    assert "install a C++17 compiler" in capsys.readouterr().out
