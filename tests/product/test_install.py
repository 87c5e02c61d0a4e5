"""What pip installs does the main job away from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "-q", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_makes_a_library(source, tmp_path):
    site, wanted = tmp_path / "site", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, ROOT], check=True)
        [wanted] = tmp_path.glob("*.whl")
    elif not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "--target", site, wanted], check=True)

    # -S leaves out the editable install's .pth file, so only the dependencies are borrowed.
    borrowed = [each for each in sys.path if Path(each).name in ("site-packages", "dist-packages")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *borrowed])}

    def gemmforge(*arguments):
        command = [sys.executable, "-S", site / "bin/gemmforge", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE).stdout

    (tmp_path / "shapes.csv").write_text("m,n,k\n4096,4096,4096\n")
    report = json.loads(gemmforge("generate", "--arch", "gfx950", "--from", "shapes.csv", "--workers", "1", "--json"))
    assert [each["m"] for each in report["problems"]] == [4096]
    assert all(Path(each["binary"]).read_bytes().startswith(b"\x7fELF") for each in report["kernels"])
    assert "gemmlib_launch" in Path(report["library"]["header"]).read_text()

    def data(package):
        return {x.relative_to(package) for x in package.rglob("*") if x.is_file() and x.suffix != ".pyc"}

    for package in ROOT / "gemmforge", *ROOT.glob("conformance/gemmforge_*"), *ROOT.glob("plugins/*/gemmforge_*"):
        assert {x for x in data(package) if x.suffix != ".py"} <= data(site / package.name)
