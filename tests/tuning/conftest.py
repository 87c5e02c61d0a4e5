import runpy
import shutil
from pathlib import Path

import pytest

from gemmforge import scaffold
from gemmforge.runtime import winners

HERE = Path(__file__).parent
cli = runpy.run_path(str(HERE.parent / "library" / "conftest.py"))["cli"]


@pytest.fixture
def file(tmp_path, monkeypatch):
    """The default tuning file, which does not exist yet."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.delenv(winners.VARIABLE, raising=False)
    monkeypatch.chdir(tmp_path)
    winners.path().parent.mkdir()
    return winners.path()


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder in which the plugins `tunechip` and `rigged` are installed."""
    folder = tmp_path_factory.mktemp("plugins")
    scaffold.write(folder, "tunechip", None)
    shutil.copy(HERE / "rigged.py", folder / "tunechip")
    (about := folder / "tunechip" / "tunechip-1.dist-info").mkdir()
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: tunechip\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[gemmforge]\ntunechip = gemmforge_tunechip\nrigged = rigged\n")
    return folder / "tunechip"
