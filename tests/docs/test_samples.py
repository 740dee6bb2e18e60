"""The output that the pages on tuning and the kubelet show is what their commands print."""

import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("name", "command"), [("kubelet", "admit"), ("tune", "tune"), ("tune", "plan")]
)
def test_a_command_prints_what_its_page_shows(joiner, tmp_path, monkeypatch, name, command):
    page = (ROOT / f"docs/{name}.md").read_text().replace("\\\n", "")
    for file, content in re.findall(r"```yaml\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / file).write_text(content)
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path)
    [(flags, shown)] = re.findall(rf"\$ joiner {command} (.*?)\n(.*?)```", page, re.DOTALL)

    printed = re.sub(r" +\n", "\n", joiner(command, *shlex.split(flags)).out)

    assert shown.strip()
    assert [part for part in shown.split("…\n") if part not in printed] == []
