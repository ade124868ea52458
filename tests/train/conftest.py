import shlex

import pytest
from training_runs import write_recipe

from hiar_core.train.__main__ import run


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    return write_recipe(tmp_path_factory.mktemp("recipe"))


@pytest.fixture
def train(recipe, tmp_path):
    """Runs a command line on the small recipe, and returns its output folder."""

    def train(line, *arguments, out="run"):
        command, *options = shlex.split(line)
        run(command, [str(recipe), *options, *map(str, arguments), "--out", str(tmp_path / out)])
        return tmp_path / out

    return train
