import pytest

from gemmexp.config.compose import Composer
from gemmexp.planning.plan import checked


@pytest.fixture
def compose(tmp_path):
    """The one validated job of these overrides, with `files` saved in the user's config folder."""

    def compose(*overrides, files=None):
        for name, content in (files or {}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        (job,) = checked(Composer(tmp_path).jobs(overrides))
        return job

    return compose
