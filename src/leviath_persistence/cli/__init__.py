"""The `lev-runs` command."""

import gc
import io
import signal
import sys
from importlib.util import find_spec


def main() -> None:
    if not (find_spec("click") and find_spec("rich")):
        print(
            "lev-runs needs the 'cli' extra of this package (leviath-persistence[cli]).\nIn "
            "its checkout, run: pip install '.[cli]'",
            file=sys.stderr,
        )
        sys.exit(2)
    # The command owns its process, so it may tune the garbage collector. A large listing allocates
    # millions of objects but no cycles, so collections would only cost time.
    gc.set_threshold(20_000_000)
    from leviath_persistence.cli.commands import lev_runs

    if sys.platform != "win32":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Exit silently on a closed pipe.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        lev_runs(prog_name="lev-runs")
    finally:
        gc.freeze()  # Skip the final collection at exit.
