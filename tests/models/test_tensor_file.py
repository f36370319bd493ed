import json
import math
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from gemmexp.models.tensor_file import data_name
from gemmexp.planning.plan import plan
from gemmexp.spec.errors import InputError


def _safetensors(fill=1, dtype="BF16", **shapes):
    header, size = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [size, size := size + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes([fill]) * size


def test_a_case_names_its_data_by_path_and_its_id_follows_the_tensors_alone(compose, tmp_path, monkeypatch):
    def planned(name, content):
        return plan(compose(f"data={name}", files={name: content}))[0]

    monkeypatch.chdir(tmp_path)
    first = planned("a (1).safetensors", _safetensors(x=[2, 4], w=[3, 4]))
    assert re.fullmatch(rf"{re.escape(str(tmp_path))}/a \(1\)\.safetensors#[0-9a-f]{{12}}", first.case.data)
    assert planned("moved", _safetensors(other=[9], w=[3, 4], x=[2, 4])).case_id == first.case_id
    assert planned("b.safetensors", _safetensors(fill=2, x=[2, 4], w=[3, 4])).case_id != first.case_id


def test_the_hash_is_that_of_the_release_wherever_the_tensors_lie(tmp_path):
    x, w = np.arange(8, dtype=np.float16).reshape(2, 4), np.arange(12, dtype=np.float32).reshape(3, 4)
    save_file({"x": x, "w": w, "mask": np.ones(3, dtype=bool), "ids": np.arange(5)}, tmp_path / "a")
    assert data_name(tmp_path / "a").endswith("#271a507066f6")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "not a safetensors file"),
        (b"PK\3\4" * 9, "not a safetensors file"),
        (_safetensors(x=[2, 4], weight=[3, 4]), "choose from x, weight"),
        (_safetensors(x=[1, 2, 4], w=[3, 4]), "x is [1, 2, 4]"),
        (_safetensors(x=[0, 4], w=[3, 4]), "x is [0, 4]"),
        (_safetensors(x=[2, 4], w=[4, 3]), "with one K"),
        (_safetensors(dtype="I16", x=[2, 4], w=[3, 4]), "x is 'I16'"),
        (_safetensors(dtype="F32", x=[2, 4], w=[3, 4]), "not a safetensors file"),
        (_safetensors(x=[2, 4], w=[3, 4])[:-1], "was not copied whole"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(compose, tmp_path, content, message):
    with pytest.raises(InputError, match=rf"a\.safetensors.*{re.escape(message)}"):
        compose(f"data={tmp_path}/a.safetensors", files={} if content is None else {"a.safetensors": content})
