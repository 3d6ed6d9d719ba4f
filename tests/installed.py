"""Installs keras_reg outside the checkout, with one backend alone, and runs the quickstart."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

from offline import RANDOM_DATA

ROOT = Path(__file__).resolve().parent.parent
BACKENDS = ("tensorflow", "jax", "torch")


def wheel(folder):
    """Built from the source archive, so that a file which that lacks is missed here."""
    subprocess.run([sys.executable, "-m", "build", "--quiet", "-o", folder, ROOT], check=True)
    (path,) = folder.glob("*.whl")
    files = {name for name in zipfile.ZipFile(path).namelist() if ".dist-info/" not in name}
    sources = {source.relative_to(ROOT).as_posix() for source in ROOT.glob("keras_reg/**/*.py")}
    assert files == {*sources, "keras_reg/py.typed"}, files ^ sources
    return path.as_uri()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=BACKENDS)
    parser.add_argument("--git", action="store_true", help="install the last commit, not a wheel")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # The pip that comes with Python 3.11 refuses a git URL without a host.
        git = ROOT.as_uri().replace("file://", "git+file://localhost")
        url = git if args.git else wheel(folder)
        venv.create(folder / "env", with_pip=True)
        env = {**os.environ, "KERAS_BACKEND": args.backend, "PYTHONPATH": ""}

        def python(*arguments):
            subprocess.run([folder / "env/bin/python", *arguments], cwd=folder, env=env, check=True)

        python(
            "-m", "pip", "install", "--quiet", "--no-compile", f"keras-reg[{args.backend}] @ {url}"
        )
        absent = [*(set(BACKENDS) - {args.backend}), "matplotlib", "optuna"]
        python("-c", f"import importlib.util as u; assert not any(map(u.find_spec, {absent}))")
        page = (ROOT / "docs/index.md").read_text("utf-8").replace("epochs=100", "epochs=2")
        python("-c", RANDOM_DATA + "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
        assert (folder / "model.keras").exists()


if __name__ == "__main__":
    main()
