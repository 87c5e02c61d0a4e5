"""A user who works in an empty folder, and installs plugins where no other test sees them."""

import json
import os
import shlex
import subprocess
import sys

import pytest


class User:
    def __init__(self, folder):
        self.folder, self.site = folder / "home", folder / "site"
        self.folder.mkdir()
        self.path = [self.site]

    def python(self, *arguments, status=0):
        path = os.pathsep.join([*map(str, self.path), *filter(None, [os.environ.get("PYTHONPATH")])])
        environment = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=self.folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def install(self, project, editable=False):
        options = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
        self.python("-m", "pip", "install", *options, "--target", str(self.site), str(project))
        if editable:
            self.path.insert(0, self.folder / project)

    def type(self, line, status=0):
        program, *arguments = shlex.split(line)
        if program == "pip":
            return self.install(arguments[-1], "-e" in arguments)
        return self.python("-m", program, *arguments, status=status)

    def json(self, line):
        return json.loads(self.type(f"{line} --json").stdout)


@pytest.fixture
def user(tmp_path):
    return User(tmp_path)
