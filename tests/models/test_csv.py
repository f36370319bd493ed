"""model=csv on files as people save them."""

import re
import shlex

import pytest

from gemmexp.models.csv_model import read_csv
from gemmexp.planning.command import rerun_command
from gemmexp.planning.plan import plan
from gemmexp.spec.errors import InputError

PLAIN = "name,N,K\ncafé,4096,512\ndown,32000,11008\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_csv(tmp_path / "a.csv", None).layers

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("cp1252"),
        PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        PLAIN.replace("\n", "\r"),
        "sep=;\nname;N;K\ncafé;4.096;512\ndown;32.000;11.008",
        "name;N;K\ncafé;4096,0;512,00\ndown;32\N{NO-BREAK SPACE}000;11'008",
        'Our N and K,,\n,,\n k , n , Layer,notes\n512,"4,096",café,x\n,,\n11008.0,"32,000.00",down\n\nfrom a talk,,',
        "| name | N (out) | K (in) |\n|---|--:|--:|\n| café | 4096 | 512 |\n| down | 32000 | 11008 |\n",
        "# name N K\ncafé  4096   512\n# up 1 2\ndown 3.2000e+04 11008\nTotal 36096 11520",
        "name,N,K\ncafé,4096,512\nK,N,name\n11008,32000,down\n",
    ],
)
def test_other_ways_to_save_a_list_mean_the_same(read, content):
    assert [(name, layer.n, layer.k) for name, layer in read(content).items()] == [
        ("café", 4096, 512),
        ("down", 32000, 11008),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header with the columns N and K"),
        ("4096,512\n", "no header with the columns N and K"),
        ("N,K\n", "no shapes below its header"),
        ("N,K,n\n1,2,3", "line 1: two columns are called N"),
        ("N,K\n1,2\n4,096,512", "line 3: there are more numbers than the header has columns"),
        ("N,K,count\n4,096,512", "line 2: K: '096' is ambiguous"),
        ("name,N,K,count\nqkv,6,144,4096", "line 2: 6,144 may be one number; write 6144, or 6.0,144"),
        ("name,N,K,count\ndown,4096,14,336", "line 2: 14,336 may be one number"),
        ("N,K\n4.096,512", "line 2: N: '4.096' is ambiguous"),
        ("N;K\n32,000;512", "line 2: N: '32,000' is ambiguous"),
        ("N\tK\n512,000\t4096,000", "line 2: N: '512,000' is ambiguous"),
        ("N,K\n4.10E+03,512", "may have rounded it"),
        ("title\n\nN,K\n\n12.5,512", "line 5: N: '12.5' is not a whole number"),
        ("N,K\n0,512", "line 2: N: '0' is not a whole number of at least 1"),
        ("N,K\n1,2147483648", "below 2^31"),
        ("name,N,K\na,1,2\nb,,\n", "line 3: N is empty"),
        ("name,N,K\na,1,2\nb;3;4\n", "line 3: N is empty"),
        ('N,K,name\n1,2,"a\n3,4,b\n', "line 2: a quote is never closed"),
        ("name,N,K\n\x1b[2J,1,2", "line 2: the name"),
        (b"PK\3\4", "is a workbook"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(read, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(content)


def test_small_sizes_side_by_side_are_two_numbers(read):
    layers = read("name,N,K,count\nrouter,64,512,4\ngate,1,128,4\nmeant,6.0,144,4\nlast,8,192")
    assert [(layer.n, layer.k) for layer in layers.values()] == [(64, 512), (1, 128), (6, 144), (8, 192)]


def test_no_row_is_lost_to_a_repeated_name(read):
    layers = read("name,N,K,M,count\na,1,2,8,3\na,1,2,16,3\na,5,6,8\na #2,7,8\n,1,2\n,1,2\n")
    assert {name: (layer.n, layer.m, layer.count) for name, layer in layers.items()} == {
        "a": (1, (8, 16), 3),
        "a #3": (5, (8,), 1),
        "a #2": (7, None, 1),
        "1x2": (1, None, 1),
        "1x2 #2": (1, None, 1),
    }


def test_a_rows_m_holds_unless_m_is_typed(compose, tmp_path):
    def sizes(*overrides):
        job = compose("model=csv", f"model.path={tmp_path}/a.csv", *overrides, files={"a.csv": "M,N,K\n8,1,2\n,3,4"})
        return [(planned.case.m, planned.case.n) for planned in plan(job)]

    assert sizes() == [(8, 1), (4096, 3)]
    assert sizes("m=5") == [(5, 1), (5, 3)]


@pytest.mark.parametrize("name", ["${oc.env:HOME}", "a\\${m}", "???", "[bold]x", "=1+1", "it's 1,2", "no", "007"])
def test_names_stay_text(compose, tmp_path, name):
    job = compose("model=csv", f"model.path={tmp_path}/a.csv", files={"a.csv": f'name,N,K\n"{name}",16,32\nb,1,2'})
    planned = plan(job)[0]
    assert planned.labels[0].shard.layer == name
    assert plan(compose(*shlex.split(rerun_command(job, planned, planned.labels[0], "torch"))[5:])) == [planned]
