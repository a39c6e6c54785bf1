"""A real PostgreSQL on loopback, set up from its pod's variables as the image would."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.waiting import wait_for


@contextmanager
def postgres(variables, port):
    user, password = variables["POSTGRES_USER"], variables["POSTGRES_PASSWORD"]
    environment = {"PATH": os.environ["PATH"], "PGUSER": user, "PGPASSWORD": password}
    environment |= {"PGHOST": "127.0.0.1", "PGPORT": str(port), "LC_ALL": "C"}
    # It refuses to run as root, and no other user may enter pytest's folder.
    with tempfile.TemporaryDirectory(prefix="xtrain-postgres-") as folder:
        options = {"cwd": folder, "env": environment}
        if os.getuid() == 0:
            shutil.chown(folder, "nobody")
            options["user"] = "nobody"
        Path(folder, "password").write_text(password)
        setup = ["initdb", "-D", "data", "-U", user, "--pwfile=password", "-A", "scram-sha-256"]
        subprocess.run([*setup, "-E", "UTF8", "--no-sync"], check=True, **options)
        command = ["postgres", "-D", "data", "-h", "127.0.0.1", "-k", "", "-F"]
        with subprocess.Popen(command, **options) as server:
            try:
                wait_for(lambda: not subprocess.run(["pg_isready", "-q"], **options).returncode)
                subprocess.run(["createdb", variables["POSTGRES_DB"]], check=True, **options)
                yield
            finally:
                server.send_signal(signal.SIGINT)
