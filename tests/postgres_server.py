"""A private PostgreSQL server on a Unix socket in a temporary directory."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

INSTALL_HINT = (
    "PostgreSQL is not installed. Run `apt-get install postgresql` or "
    "`micromamba install -c conda-forge postgresql`, and put `initdb` on PATH if it is not found."
)


def find_binary_directory():
    initdb = shutil.which("initdb")
    debian_paths = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    candidates = [Path(initdb).resolve()] if initdb else debian_paths
    return max((path.parent for path in candidates), default=None)


class PostgresServer:
    def __init__(self):
        self.binary_directory = find_binary_directory()
        if self.binary_directory is None:
            raise SystemExit(INSTALL_HINT)
        # PostgreSQL does not run as root.
        self.user = "nobody" if os.geteuid() == 0 else None

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="lp-pg-"))
        self.data_directory = self.directory / "data"
        self.url = f"postgresql:///postgres?host={self.directory}&user=postgres"
        if self.user:
            shutil.chown(self.directory, self.user)
        self._run("initdb", "-U", "postgres", "--auth=trust", "-E", "UTF8", "--locale=C", "-N")
        with (self.data_directory / "postgresql.conf").open("a") as settings:
            settings.write(f"listen_addresses = ''\nunix_socket_directories = '{self.directory}'\n")
        self.start()
        return self

    def __exit__(self, *_exception):
        try:
            self.stop()
        finally:
            shutil.rmtree(self.directory)

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log", self.directory / "log")

    def stop(self):
        """Stop without a checkpoint, like a crash."""
        self._run("pg_ctl", "stop", "--wait", "-m", "immediate")

    def restart(self):
        self.stop()
        self.start()

    def _run(self, program, *arguments):
        command = [self.binary_directory / program, "-D", self.data_directory, *arguments]
        result = subprocess.run(
            command, user=self.user, cwd=self.directory, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr


if __name__ == "__main__":
    PostgresServer()
