import os
import subprocess
import sys

PROGRAM = """
import jax
from medsearch_jax.model import runtime

runtime.configure()
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
print(jax.jit(lambda x: 2 * x)(21))
"""


def test_a_half_written_program_is_compiled_again_without_a_warning(tmp_path):
    def run():
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        return subprocess.run(
            [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=True
        )

    run()
    (entry,) = (tmp_path / "medsearch_jax").iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    again = run()
    assert again.stdout == "42\n"
    assert "Warning" not in again.stderr


def test_importing_the_package_changes_no_process_wide_setting():
    program = """
import os, jax
before = dict(os.environ), dict(jax.config.values)
import medsearch_jax.api.runs, medsearch_jax.api.prediction
environment, config = dict(os.environ), jax.config.values
assert environment == before[0], environment.items() ^ before[0].items()
assert all(config[name] == value for name, value in before[1].items())
assert not jax._src.xla_bridge.backends_are_initialized()
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
