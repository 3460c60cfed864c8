"""Shape and config lists, tuning over them, and Arm Compute Library's results."""

import json
from pathlib import Path

import pytest
from tuning_kernels import normal

import toolkit as tk
from toolkit.errors import BadFile, BadValue, MissingFile
from toolkit.files.shapes import read_configs
from toolkit.tuning import trials
from toolkit.tuning.timing import Sample

SHAPES = [(100, 4096, 50, 1), (1, 16, 8, 3)]


@pytest.fixture
def file(tmp_path):
    def write(text, name="list.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "text",
    [
        "100,4096,50,1\n1,16,8,3",
        "M,N,K,B\n# a, b, c, d\n\n 100 , 4096,50 ,1  # first\n1,16,8,3\n",
        "\ufeffM;N;K;B;;\r\n100;4.096;50,0;1;;\r\n;;;;;\r\n1;16;8;3;;\r\n",
        'Layers of ResNet 50,,,,\r\r,layer,K,"M",N,Batch\r'
        '0,"a, b",50,100,"4,096",\r1,c,8.0,1,16,3\r',
        "1.00E+02,4.096E+03,50,1E+00\n#### next\n1,16,8,3",
        "sep=;\n100;4 096;50\n1;16;8;3\n",
        "m\tn\tk\tb\n100\t4096\t50\t1\nm\tn\tk\tb\n1\t16\t8\t3\n",
        "Shapes\n100x4096x50\n1 x 16 x 8 x 3\n",
        "100 4096  50 1\n(1, 16, 8, 3),\n",
        b"# caf\xe9\n,100,4096,50,1\n,1,16,8,3\n",
    ],
)
def test_shapes_as_people_save_them(file, text):
    assert tk.read_shapes(file(text)) == SHAPES


@pytest.mark.parametrize(
    "text, message",
    [
        ("1,2,3,4\n1,2", "line 2: it has 2 cells"),
        ("1,2,3,4\n,2,3,4", "line 2: M: a cell is empty"),
        ("M,N,K,B\n1,4,096,50,1", "line 2: it has 5 cells"),
        ("1,4,096,50", "line 1: K: '096'"),
        ("1;1.000;3", "line 1: N: '1.000' may mean 1 or 1000"),
        ("l,2,3\n1,2,3", "line 1: M: 'l'"),
        ("1,2,3\n1,2.5,3", "line 2: N: '2.5'"),
        ("1,1.23E+05,3", "line 1: N"),
        ("1,2,3\n#REF!,2,3", "line 2: M: '#REF!'"),
        ("1,2,3, #N/A", "line 1: B"),
        ("1,0,3", "line 1: n cannot be 0"),
        ("1,-2,3", "line 1: N: '-2'"),
        ("rows,depth,columns\n1,2,3", "line 1: a header must name m, n, k"),
        ("M,N,K,N\n1,2,3,4", "line 1: two columns"),
        ("M,N,K,B\n", "lists no shapes"),
        ("1,2,3".encode("utf-16"), "save it as 'CSV UTF-8'"),
    ],
)
def test_faults_name_their_line(file, text, message):
    with pytest.raises(BadFile, match=message):
        tk.read_shapes(file(text))


def test_the_shipped_lists_are_read_whole():
    for path in (Path(__file__).parents[1] / "data/shapes").glob("*.csv"):
        lines = path.read_text().split()[1:]
        assert tk.read_shapes(path) == [tuple(map(int, line.split(","))) for line in lines]
    with pytest.raises(MissingFile):
        tk.read_shapes("absent.csv")


def test_a_configs_length_tells_its_strategy(file):
    text = "4,4,16\n4,8,4,0,1,False,0\n2,4,8,3,5,0,1,1\n"
    assert read_configs(file(text)) == [
        {"strategy": "native", "m0": 4, "n0": 4, "k0": 16},
        {"strategy": "reshaped_rhs_only", "m0": 4, "n0": 8, "k0": 4, "h0": 0}
        | {"interleave_rhs": 1, "transpose_rhs": 0, "export_to_cl_image_rhs": 0},
        {"strategy": "reshaped", "m0": 2, "n0": 4, "k0": 8, "v0": 3, "h0": 5}
        | {"interleave_lhs": 0, "interleave_rhs": 1, "transpose_rhs": 1},
    ]
    with pytest.raises(BadFile, match="line 1: transpose_rhs cannot be 2"):
        read_configs(file("4,4,4,1,1,2,0"))


@pytest.fixture
def costs(monkeypatch, tmp_path):
    """Milliseconds by M and config; a quarter of a reshaped product's time is packing."""
    monkeypatch.setenv("TOOLKIT_HOME", str(tmp_path))
    monkeypatch.setattr("toolkit.tuning.tune._LONGEST_FINAL", 0.01)
    monkeypatch.setattr("toolkit.tuning.sweep._FINAL_SECONDS", 0.001)

    def use(rule):
        def sample(timer):
            plan = timer.launched[0]
            seconds = rule(plan.problem.sizes[0], plan.config) / 1000
            pack = seconds / 4 * (plan.config.get("strategy") == "reshaped")
            return Sample(seconds, seconds, seconds - pack, pack, 0)

        monkeypatch.setattr(trials.Timer, "sample", sample)

    yield use
    tk.plans.forget()


def test_arm_compute_librarys_files_in_and_out(opencl, file, tmp_path, costs):
    times = {(8, 2): 1, (8, 1): 1.005, (8, 3): 4, (16, 2): 3, (16, 1): 2.5, (16, 3): 2}
    costs(lambda m, config: times.get((m, config["m0"]), 9))
    shapes = file("M,N,K,B\n8,8,16,1\n16,8,16,1\n", "shapes.csv")
    configs = [file("2,4,16\n1,4,4\n", "native.csv"), file("3,4,4,1,1,1,0,1,0\n", "reshaped.csv")]
    found = tk.tune_shapes(shapes, dtype="f32", device=opencl, configs=configs, isolate=False)
    assert [config["m0"] for config in found.near.config] == [2, 1, 3]
    assert list(found.best.strategy) == ["native", "reshaped"]
    assert found.overall == {"strategy": "native", "m0": 1, "n0": 4, "k0": 4}
    assert found.ranking.slowdown[0] == pytest.approx((1.005 * 1.25) ** 0.5)

    found.save_acl(tmp_path / "out")
    saved = {path.stem: json.loads(path.read_text()) for path in (tmp_path / "out").iterdir()}
    first, second = "8,8,16,1,f32", "16,8,16,1,f32"

    def entry(*values):
        names = "GEMMConfig", "OpenCL_Timer_ms_reshape", "OpenCL_Timer_ms_kernel"
        return dict(zip(names, values, strict=True))

    assert saved == {
        "gemm_type_selection": {first: "Native", second: "Reshaped"},
        "gemm_config_native": {
            first: [entry("2,4,16", "0", "1"), entry("1,4,4", "0", "1.005")],
            second: [entry("1,4,4", "0", "2.5")],
        },
        "gemm_config_reshapedonlyrhs": {},
        "gemm_config_reshaped": {
            first: [entry("3,4,4,1,1,True,False,True,False", "1", "3")],
            second: [entry("3,4,4,1,1,True,False,True,False", "0.5", "1.5")],
        },
    }


def test_a_model_file_gives_its_matrices_and_winners_meet_every_shape(tmp_path):
    weights = {"a": normal(32, 64), "b": normal(32, 64), "odd": normal(8, 40), "norm": normal(64)}
    tk.save(tmp_path / "model.safetensors", weights)
    found = tk.tune_shapes(tmp_path / "model.safetensors", format="q8_0", rows=[1, 2], seconds=0.2)
    assert found.best[["M", "N", "K"]].values.tolist() == [[1, 32, 64], [2, 32, 64]]
    assert (
        len(found.skipped) == 2 and "rows of 40" in repr(found) and "<table" in found._repr_html_()
    )
    assert found.ranking.shapes[0] == 2
    with pytest.raises(BadValue, match="device='opencl'"):
        found.save_acl(tmp_path)
    tk.forget_tuning()
