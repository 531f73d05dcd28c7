import subprocess
import sys
import types

from training_code.machine import peak_memory_mib


def test_a_process_does_not_report_its_parents_peak_memory():
    held = b"x" * 2**28
    code = (
        "import types; "
        "from training_code.machine import peak_memory_mib; "
        "print(peak_memory_mib(types.SimpleNamespace(type='cpu')))"
    )
    assert peak_memory_mib(types.SimpleNamespace(type="cpu")) > len(held) / 2**20
    assert 1 < float(subprocess.check_output([sys.executable, "-c", code])) < 200
